"""One fault is one incident, in the report and in alerts."""

import time

import pytest

from infersan.cli import main
from infersan.dashboards.metrics.series import sample
from infersan.trace.follower import Follower
from infersan.trace.incidents import QUIET_SECONDS, group
from tests.unit.receivers import PATIENCE, Announcer, Log, announce
from tests.unit.receivers import only_events_pass_time as only_events_pass_time
from tests.unit.receivers import receiver as receiver
from tests.unit.traces import record_run, start, violation

LATER = (QUIET_SECONDS + 1) * 10**9
NAN = {"invariant": "device.finite"}
WEIGHTS = {"invariant": "weights.content", "step": 90, "requests": ["x", "low"]}
ELSE = {"step": 8, "requests": ["other"]}
STUCK = {"invariant": "step.progress", "severity": "stall"}
HUNG = {"invariant": "collective.stall", "severity": "stall", "ranks": [1], "step": 9}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, NAN | {"step": 9}, ["ab"]),
        ({}, NAN | {"requests": ["other"]}, ["ab"]),
        ({}, ELSE, ["ab"]),
        (NAN, WEIGHTS, ["ba"]),
        ({"invariant": "output.text", "step": 0}, NAN, ["ba"]),
        (STUCK, HUNG, ["ba"]),
        ({"invariant": "collective.sequence"}, HUNG, ["ab"]),
        (HUNG, {"invariant": "collective.sequence"}, ["ba"]),
        (HUNG, {"invariant": "collective.sequence", "time": 5 * 10**9}, ["a", "b"]),
        ({}, NAN | ELSE, ["a", "b"]),
        ({}, ELSE | {"ranks": [1]}, ["a", "b"]),
        ({}, {"time": LATER}, ["a", "b"]),
        ({}, {"run": "another"}, ["a", "b"]),
        ({"severity": "hazard"}, NAN, ["a", "b"]),
        ({}, STUCK | {"step": 9}, ["a", "b"]),
    ],
)
def test_what_belongs_together_and_what_comes_first(first, second, expected):
    found = group([violation("b", **{"time": 2} | second), violation("a", **first)])
    assert ["".join(v.id for v in each.violations) for each in found] == expected
    assert found[0].id == "a"


def test_the_report_gives_one_incident_with_its_time_and_its_cause_first(tmp_path, capsys):
    when = 1772410200 * 10**9
    record_run(tmp_path, violation("a", **NAN, time=when), violation("b", **WEIGHTS, time=when + 1))
    main(["report", str(tmp_path)])
    [title] = [line for line in capsys.readouterr().out.splitlines() if "Incident" in line]
    assert title == (
        "Incident a, at 2026-03-02T00:10:00Z: 2 violations of weights.content, device.finite"
    )


def test_the_metrics_give_each_rule_its_cause_and_take_back_one_that_is_superseded(tmp_path):
    def causes():
        samples = sample(follower)["infersan_cause"]
        return {(its["rule"], its["cause"]): value for its, value in samples}

    follower, writer = Follower(tmp_path), start(tmp_path)
    nan, weights = NAN["invariant"], WEIGHTS["invariant"]
    assert causes() == {}
    writer.keep(violation("a", **NAN))
    assert causes() == {(nan, nan): 1}
    writer.keep(violation("b", **WEIGHTS, time=2))
    settled = {(nan, weights): 1, (weights, weights): 1, (nan, nan): 0, (weights, nan): 0}
    assert causes() == settled
    writer.keep(violation("c", **NAN | ELSE, engine=1, time=3))  # another fault
    assert causes() == settled | {(nan, nan): 1}
    writer.keep(violation("d", **NAN, time=2 * LATER))
    assert causes() == settled | {(nan, nan): 1, (nan, weights): 0}


def in_turn(url, form, *changes):
    announcer = Announcer(url, Log(), format=form)
    for name, own in zip("abc", changes, strict=False):
        announcer.announce(violation(name, **own, time=time.time_ns()))
        announcer.flush(PATIENCE)


def test_alertmanager_keeps_one_alert_and_learns_the_cause(receiver):
    in_turn(receiver.url, "alertmanager", NAN, WEIGHTS)
    first, update = (body[0] for _, _, body in receiver.requests)
    assert update["labels"] == first["labels"]
    said = update["annotations"]["description"].splitlines()
    assert said[0] == "Incident a: weights.content caused device.finite."
    assert said[1].startswith("weights.content: ")


@pytest.mark.parametrize(
    ("changes", "messages"),
    [(({}, NAN), 1), ((NAN, WEIGHTS), 2), (({"action": "recomputed"}, NAN), 2)],
    ids=["an effect", "a late cause", "more urgent"],
)
def test_slack_hears_again_only_what_changes_the_picture(receiver, changes, messages):
    in_turn(receiver.url, "slack", *changes)
    assert len(receiver.requests) == messages


def test_another_rule_that_goes_on_firing_gets_an_alert_after_all(receiver):
    announcer = Announcer(receiver.url, Log(), format="slack")
    for name, seconds, changes in ("a", 0, {}), ("b", 1, NAN), ("c", 240, NAN | ELSE):
        announcer.announce(violation(name, **changes, time=1 + seconds * 10**9))
    announcer.flush(PATIENCE)
    assert ["device.finite" in body["text"] for _, _, body in receiver.requests] == [False, True]


def test_a_program_gets_each_violation_with_its_incident(receiver):
    announce(receiver.url, violation("a"), violation("b", **NAN))
    said = [(b["id"], b["incident"], b["cause"]) for _, _, b in receiver.requests]
    assert said == [("a", "a", "kv.written"), ("b", "a", "kv.written")]


def test_a_stall_that_follows_another_processs_alert_sends_no_message(receiver):
    announcer = Announcer(receiver.url, log := Log(), format="slack")
    announcer.overhear([violation("a", **HUNG)])
    announcer.announce(violation("b", **STUCK, time=2))
    announcer.flush(PATIENCE)
    assert receiver.requests == []
    assert "Incident a: collective.stall caused step.progress." in log.all()[0]
