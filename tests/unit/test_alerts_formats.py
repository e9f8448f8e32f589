import json
import re
import time
from datetime import datetime

import pytest

from infersan.dashboards.alerts import alertmanager, poster, receivers, slack
from infersan.dashboards.alerts.announcer import Announcer
from infersan.dashboards.alerts.notice import Notice, Origin
from tests.unit import receivers as local
from tests.unit.receivers import PATIENCE, Log, announce, distinct
from tests.unit.traces import violation

receiver, only_events_pass_time = local.receiver, local.only_events_pass_time


HOSTILE = "<!channel> <@U1> <https://x.example|y> @here *b* ``` :x: &lt; \x1b[2J\u202e\ud800\nNext:"
ORIGIN = Origin(None, "https://wiki.example/a|b>?x=1&y=2", "gpu-7")


def naming(request):
    return violation(
        requests=[request, *(f"{n}{request}" for n in range(50))],
        message=f'request "{request}" is wrong',
        details=[request] * 30,
        expected=request,
        action="failed",
        action_detail=f'failed "{request}"',
        ranks=[1, 3],
    )


@pytest.mark.parametrize(
    ("url", "forced", "name", "path"),
    [
        ("http://am:9093/api/v2/alerts", None, "alertmanager", None),
        ("http://am/x/api/v2/alerts/?k=1", None, "alertmanager", "http://am/x/api/v2/alerts?k=1"),
        ("http://am:9093", "alertmanager", "alertmanager", "http://am:9093/api/v2/alerts"),
        ("https://HOOKS.slack.com/services/T/B/x", None, "slack", None),
        ("https://hooks.slack-gov.com/services/T/B/x", None, "slack", None),
        ("https://hooks.slack.com/triggers/T/1/x", None, "json", None),
        ("https://hooks.slack.com.example/x?to=/api/v2/alerts", None, "json", None),
        ("http://am/api/v2/alerts", "json", "json", None),
    ],
)
def test_the_url_tells_the_format_unless_one_is_forced(url, forced, name, path):
    assert receivers.choose(url, forced) == (path or url, receivers.FORMATS[name])


@pytest.mark.parametrize("request_id", [HOSTILE, "&" * 9000, "\U0001f600" * 9000], ids=range(3))
def test_slack_gets_request_ids_only_as_plain_text_within_its_limits(request_id):
    body = slack.body(Notice(naming(request_id), ORIGIN))
    *texts, link = (block["text"] for block in body["blocks"])
    assert link == {
        "type": "mrkdwn",
        "text": "<https://wiki.example/a%7Cb%3E?x=1&amp;y=2#kv.written|Open the runbook>",
        "verbatim": True,
    }
    assert body["text"] == "infersan: kv.written corruption on gpu-7 (failed)"
    for text in texts:
        assert (text["type"], text["emoji"]) == ("plain_text", False)
        assert 0 < len(text["text"].encode("utf-16-le")) // 2 <= 3000
        assert not re.search("[<>\x1b\u202e]|&(?!amp;|lt;|gt;)", text["text"])
    said = "\n".join(text["text"] for text in texts)
    assert "action: failed" in said
    assert "host gpu-7, run run, step 7, ranks 1, 3" in said
    assert re.findall("^Next:.*", said, re.MULTILINE) == ["Next: infersan view -o infersan.html"]


def test_slack_cuts_a_long_header_and_names_the_runbook_command_without_a_page():
    header, *_, last = slack.body(Notice(violation(), Origin(host="h" * 400)))["blocks"]
    assert (header["type"], len(header["text"]["text"])) == ("header", 150)
    assert last["text"]["text"] == "Runbook: infersan runbook kv.written"


def test_slack_hears_of_a_cause_once_and_then_gets_a_count(receiver):
    announce(receiver.url, *distinct(500), format="slack", origin=ORIGIN)
    assert [body["text"] for *_, body in receiver.requests] == [
        "infersan: kv.written corruption on gpu-7 (reported)",
        "infersan: kv.written corruption on gpu-7, 499 times (reported)",
    ]


def test_slack_messages_are_spaced(receiver, monkeypatch):
    assert receivers.SLACK.spacing_seconds == 1
    slow = receivers.Format("slack", slack.body, 300, spacing_seconds=1e4)
    monkeypatch.setitem(receivers.FORMATS, "slack", slow)
    announcer = Announcer(receiver.url, Log(), format="slack")
    for rank in range(2):
        announcer.announce(violation(f"v{rank}", ranks=[rank]))
    receiver.bodies.get(timeout=PATIENCE)
    announcer.flush(0.1)
    assert len(receiver.requests) == 1


def test_alertmanager_labels_hold_nothing_of_a_request_or_a_step():
    (first,), (second,) = (
        alertmanager.body(Notice(each, ORIGIN))
        for each in (naming(HOSTILE), violation("v2", step=9, action="failed"))
    )
    assert first["labels"] == second["labels"]
    assert "channel" not in json.dumps([first["labels"], first["annotations"]["summary"]])
    assert not re.search("[<\x1b]", first["annotations"]["description"])
    assert first["annotations"]["runbook_url"].endswith("#kv.written")


@pytest.mark.parametrize(
    ("changes", "urgency"),
    [
        ({}, "critical"),
        ({"action": "recomputed"}, "warning"),
        ({"action": "failed", "tokens_escaped": 1}, "critical"),
        ({"severity": "stall", "action": "failed"}, "critical"),
        ({"severity": "hazard"}, "info"),
    ],
)
def test_only_uncontained_harm_and_stalls_are_critical(changes, urgency):
    (alert,) = alertmanager.body(Notice(violation(**changes), ORIGIN))
    assert alert["labels"]["severity"] == urgency


def test_an_alertmanager_alert_ends_after_it_starts_though_a_clock_is_ahead():
    (alert,) = alertmanager.body(Notice(violation(time=4 * 10**18), ORIGIN))
    start, end = (datetime.fromisoformat(alert[key][:-1]) for key in ("startsAt", "endsAt"))
    assert (end - start).total_seconds() == alertmanager.FIRING_SECONDS


def test_alertmanager_is_sent_an_alert_again_until_well_after_its_end(receiver, monkeypatch):
    monkeypatch.setattr(poster, "RESEND_SECONDS", 0.01)
    older, newer = violation("older", tokens_escaped=1), violation("newer")  # with equal labels
    announce(f"http://{receiver.host}/api/v2/alerts", older, newer)
    bodies = iter(lambda: receiver.bodies.get(timeout=PATIENCE), None)
    first = next(body for body in bodies if body[0]["annotations"]["violation"] == "newer")
    second, third = next(bodies), next(bodies)
    monkeypatch.setattr(poster, "RESEND_SECONDS", 1e4)
    time.sleep(0.1)  # for the last round, so that the thread does not outlive its receiver awake
    assert first == second == third
    assert receivers.ALERTMANAGER.resend_for_seconds > alertmanager.FIRING_SECONDS
