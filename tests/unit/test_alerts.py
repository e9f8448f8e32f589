import base64
import dataclasses
import email.utils
import logging
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import urllib3

from infersan.cli import main
from infersan.dashboards import runbook
from infersan.dashboards.alerts import announcer as alerts
from infersan.dashboards.alerts import poster, receivers, webhook
from infersan.dashboards.alerts.announcer import Announcer
from infersan.dashboards.text import as_json, describe
from infersan.settings import SettingsError
from tests.unit import receivers as local
from tests.unit.receivers import PATIENCE, Log, announce, distinct
from tests.unit.traces import violation

ADDED = (
    *("host", "incident", "cause", "held_back", "test"),
    *("view_command", "runbook", "runbook_url", "runbook_command"),
)
receiver, only_events_pass_time = local.receiver, local.only_events_pass_time


def posted(found):
    return as_json(found) | dict.fromkeys(ADDED, ANY)


def test_a_violation_is_logged_once_and_posted_once(receiver):
    found = violation(message="100%s wrong")
    assert announce(receiver.url, found) == [describe(found)]
    ((path, headers, body),) = receiver.requests
    assert (path, headers["Content-Type"], body) == ("/hook", "application/json", posted(found))


def test_no_thread_starts_until_there_is_something_to_say():
    before = set(threading.enumerate())
    assert announce(None) == []
    assert set(threading.enumerate()) <= before


def test_credentials_in_the_url_become_basic_auth(receiver):
    announce(f"http://ada:p%40ss@{receiver.host}/hé?token=a%2Fb", violation())
    ((path, headers, _),) = receiver.requests
    assert path == "/h%C3%A9?token=a%2Fb"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"ada:p@ss").decode()


@pytest.mark.parametrize(
    ("statuses", "attempts", "failure"),
    [([503, 429], 3, None), ([500] * 9, 3, 500), ([404], 1, 404), ([302], 1, 302)],
)
def test_only_passing_failures_are_retried(receiver, statuses, attempts, failure):
    receiver.statuses += statuses
    assert webhook.post(receiver.url, {}) == (failure and f"HTTP {failure}")
    assert len(receiver.requests) == attempts


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, time=time.time)
    monkeypatch.setattr(urllib3.util.retry, "time", clock)
    monkeypatch.setattr(webhook, "PAUSE_SECONDS", 1)
    return slept


@pytest.mark.parametrize(("header", "pause"), [("7", 7), ("0", 1), ("soon", 1), ("-3", 1)])
def test_a_retry_waits_as_long_as_the_receiver_asks(receiver, pauses, header, pause):
    receiver.statuses, receiver.retry_after = [429], header
    assert webhook.post(receiver.url, {}) is None
    assert pauses == [pause]


@pytest.mark.parametrize("header", ["9" * 400, email.utils.formatdate(4e9, usegmt=True)])
def test_a_long_retry_after_holds_back_every_later_alert(receiver, header):
    receiver.statuses, receiver.retry_after = [429], header
    log = Log()
    announcer = Announcer(receiver.url, log)
    for each in distinct(2):
        announcer.announce(each)
    while "HTTP 429" not in log.lines.get(timeout=PATIENCE):
        pass
    announcer.flush(0.1)
    assert len(receiver.requests) == 1
    assert "2 alerts not yet posted" in log.all()[-1]


def test_an_alert_outlasts_an_outage(receiver, monkeypatch):
    monkeypatch.setattr(poster, "LATER_SECONDS", 0.01)
    receiver.statuses += [503] * 7
    announcer = Announcer(receiver.url, Log())
    announcer.announce(violation())
    assert [receiver.bodies.get(timeout=PATIENCE) for _ in range(8)][-1] == posted(violation())
    announcer.flush(PATIENCE)
    assert len(receiver.requests) == 8


def test_a_dead_receiver_is_reported_briefly_and_without_secrets():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://ada:s3cret@127.0.0.1:{deaf.getsockname()[1]}/s3cret?key=s3cret"
        lines = announce(url, *distinct(10))
    first, *rest = (line for line in lines if "could not" in line)
    assert "ConnectionRefusedError" in first
    # A flush sums up before it waits for the posts, by when some may have failed, and after.
    assert sum(int(line.split()[3]) for line in rest) == 9 and len(rest) <= 2
    assert "s3cret" not in "".join(lines)


def test_the_http_librarys_own_log_lines_go_nowhere(receiver, monkeypatch):
    root, handler = logging.getLogger(), logging.Handler()
    handler.emit = (records := []).append
    monkeypatch.setattr(root, "handlers", [handler])
    logging.getLogger("urllib3").setLevel(logging.DEBUG)
    receiver.statuses += [503]
    try:
        assert webhook.post(f"{receiver.url}/s3cret", {}) is None
    finally:
        logging.getLogger("urllib3").setLevel(logging.NOTSET)
    assert records == []


def test_the_http_library_is_not_imported_without_a_url():
    program = "import sys, infersan.checker.monitor, infersan.cli; print('urllib3' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("loopback", "no_proxy", "is_proxied"),
    [((), "", True), ((), "127.0.0.1", False), (webhook._LOOPBACK, "", False)],
)
def test_a_proxy_is_used_except_for_loopback_and_no_proxy(
    receiver, monkeypatch, loopback, no_proxy, is_proxied
):
    monkeypatch.setattr(webhook, "_LOOPBACK", loopback)  # the receiver is also the proxy
    monkeypatch.setenv("http_proxy", f"bob:pw@{receiver.host}")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert webhook.post(f"http://ada:pw@{receiver.host}/hook", {}) is None
    ((path, headers, _),) = receiver.requests
    assert path == (receiver.url if is_proxied else "/hook")
    assert headers["Proxy-Authorization"] == ("Basic Ym9iOnB3" if is_proxied else None)
    assert headers["Authorization"] == "Basic YWRhOnB3"


def test_a_failed_handshake_is_named(receiver):
    assert webhook.post(f"https://{receiver.host}/hook", {}).startswith("SSL")


def test_a_silent_receiver_times_out(receiver, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.05)
    receiver.responsive.clear()
    assert "timeout" in "".join(announce(receiver.url, violation())).lower()


def test_a_stuck_receiver_holds_up_neither_the_caller_nor_the_log(receiver, monkeypatch):
    monkeypatch.setattr(alerts, "QUEUE_LENGTH", 3)
    receiver.responsive.clear()
    log = Log()
    announcer = Announcer(receiver.url, log)
    for number, each in enumerate(distinct(20)):
        announcer.announce(each)
        assert f"(step {number}," in log.lines.get(timeout=PATIENCE)
    announcer.flush(0)
    assert "not yet posted" in log.lines.get_nowait()

    receiver.responsive.set()
    announcer.flush(PATIENCE)
    assert len(receiver.requests) <= 6
    assert sum(1 + body.get("held_back", 0) for *_, body in receiver.requests) == 20


def test_a_flood_is_held_back_and_counted_and_hides_no_other_rule(receiver):
    other = violation("other", invariant="step.inputs", step=9999)
    *logged, summary = announce(receiver.url, *distinct(alerts.BURST + 900), other)
    assert len(logged) == len(receiver.requests) - 1 == alerts.BURST + 1
    assert logged[-1] == describe(other)
    assert "held back 900 more violations" in summary
    *_, last, summed = (body for *_, body in receiver.requests)
    assert last == posted(other)
    assert (summed["step"], summed["held_back"]) == (alerts.BURST + 899, 899)


def test_what_was_held_back_is_summed_up_without_a_flush(monkeypatch):
    monkeypatch.setattr(alerts, "BURST", 0)
    monkeypatch.setattr(alerts, "SUMMARY_SECONDS", 0.01)
    log = Log()
    Announcer(None, log).announce(violation())
    assert "held back 1 more violation " in log.lines.get(timeout=PATIENCE)


def test_a_violation_is_posted_again_only_if_the_action_changed(receiver):
    revisions = violation(), violation(revision=1), violation(revision=2, action="failed")
    announce(receiver.url, *revisions, violation(run="another"))
    sent = [(body["run"], body["revision"]) for *_, body in receiver.requests]
    assert sent == [("run", 0), ("run", 2), ("another", 0)]


def test_repeats_reach_the_receiver_as_a_count_without_a_flush(receiver, monkeypatch):
    monkeypatch.setattr(receivers, "JSON", dataclasses.replace(receivers.JSON, quiet_seconds=0.2))
    announcer = Announcer(receiver.url, Log())
    for number in range(100):
        announcer.announce(violation(f"v{number}"))
    told = 0
    while told < 100:
        told += 1 + receiver.bodies.get(timeout=PATIENCE).get("held_back", 0)
    assert told == 100 > len(receiver.requests)


def test_the_environment_adds_the_place_and_the_runbook(receiver, monkeypatch, tmp_path):
    folder = tmp_path / "my traces"
    (folder / "run").mkdir(parents=True)
    monkeypatch.setenv("INFERSAN_ALERT_URL", receiver.url)
    monkeypatch.setenv("INFERSAN_RUNBOOK_URL", "https://wiki.example/runbook#top")
    Announcer.from_environment(Log(), folder).announce(violation(), host="gpu-7")
    assert runbook.entry("kv.written")
    assert receiver.bodies.get(timeout=PATIENCE) == as_json(violation()) | {
        "host": "gpu-7",
        "incident": "v1",
        "cause": "kv.written",
        "held_back": 0,
        "test": False,
        "view_command": f"infersan view '{folder}/run' -o infersan.html",
        "runbook": runbook.entry("kv.written"),
        "runbook_url": "https://wiki.example/runbook#kv.written",
        "runbook_command": "infersan runbook kv.written",
    }


def test_a_wrong_variable_is_refused_though_infersan_is_off(monkeypatch, tmp_path):
    monkeypatch.setenv("INFERSAN_ALERT_FORMAT", "slak")
    with pytest.raises(SettingsError, match="did you mean slack"):
        Announcer.from_environment(Log(), tmp_path)


def command(capsys, *words):
    code = main(["alert", *words])
    said = "".join(capsys.readouterr())
    assert "s3cret" not in said
    assert "127.0.0.1" not in said
    return code, said


@pytest.mark.parametrize("form", ["json", "Alertmanager", "slack"])
def test_the_command_sends_one_marked_alert_by_the_variables(receiver, monkeypatch, capsys, form):
    monkeypatch.setenv("INFERSAN_ALERT_URL", f"'{receiver.url}/s3cret' ")
    monkeypatch.setenv("INFERSAN_ALERT_FORMAT", form)
    code, said = command(capsys)
    assert (code, f"accepted it as {form.lower()}" in said) == (0, True)
    ((*_, body),) = receiver.requests
    assert "TEST alert" in str(body)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(b"no_service", "HTTP 404 (no_service)."), (b"s3cret", "HTTP 404. Check")],
)
def test_the_command_says_why_an_alert_was_refused(receiver, capsys, answer, reason):
    receiver.statuses, receiver.answer = [404], answer
    code, said = command(capsys, f"{receiver.url}/s3cret", "--format", "slack")
    assert (code, reason in said) == (1, True)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "no receiver"),
        (["127.0.0.1/s3cret"], "Use http://"),
        (["URL", "URL"], "one URL"),
        (["URL", "--format", "URL"], "Use json, alertmanager or slack"),
    ],
)
def test_bad_usage_sends_nothing_and_quotes_no_url(receiver, capsys, words, reason):
    code, said = command(capsys, *(w.replace("URL", f"{receiver.url}/s3cret") for w in words))
    assert (code, reason in said, receiver.requests) == (2, True, [])


@pytest.mark.parametrize(("form", "posts"), [("json", 2), ("alertmanager", 2), ("slack", 1)])
def test_the_final_count_follows_once_and_pages_nobody(receiver, form, posts):
    log, now = Log(), time.time_ns()
    announcer = Announcer(receiver.url, log, format=form)
    announcer.announce(violation(time=now, counting=True))
    announcer.flush(PATIENCE)
    for _ in range(2):
        announcer.conclude(violation(time=now, revision=2, tokens_escaped=29))
    announcer.flush(PATIENCE)
    bodies = [body for _, _, body in receiver.requests]
    assert len(bodies) == posts
    assert ["not known yet" in log.all()[0], "29 suspect" in log.all()[1]] == [True, True]
    if form == "json":
        assert [(b["tokens_escaped"], b.get("update")) for b in bodies] == [
            (None, None),
            (29, True),
        ]
    elif form == "alertmanager":
        assert bodies[0][0]["labels"] == bodies[1][0]["labels"]
        assert "29 suspect tokens" in bodies[1][0]["annotations"]["description"]


def test_an_alert_that_had_its_count_gets_no_update(receiver):
    announcer = Announcer(receiver.url, log := Log())
    announcer.announce(violation(action="failed"))
    announcer.conclude(violation(action="failed", revision=2))
    announcer.flush(PATIENCE)
    assert len(receiver.requests) == len(log.all()) == 1
