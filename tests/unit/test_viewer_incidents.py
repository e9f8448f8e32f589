"""The viewer's incidents, affected responses and audits, in headless Chromium."""

import math

import pytest

from infersan.dashboards.viewer import audits, responses
from infersan.records import Audit, Gap, Victim
from tests.unit import browser
from tests.unit.browser import facts, panel, rows, search, visit
from tests.unit.traces import SMALL, record_run, start, violation

recorded, tab, view = browser.recorded, browser.tab, browser.view
NOON = 1_782_907_200 * 10**9  # 2026-07-01 12:00 UTC


def record(folder, written, *kept, counters=None, max_bytes=64 * SMALL):
    writer = start(folder, max_bytes=max_bytes)
    for name, number in (counters or {}).items():
        writer.counts[writer.counter(name)] += number
    for each in written:
        writer.write(each)
    for each in kept:
        writer.keep(each)
    writer.close()


def victims(number):
    for n in range(number):
        who = 0, 7, NOON + n * 10**9, "v1", f"cmpl-{n:06}x-0", n + 1, "kv.written"
        yield Victim(*who, "hurt", 128, 3, False)


def test_one_fault_is_one_incident_with_its_cause_first(view, recorded):
    page = view(recorded("skipped"))
    [card] = page.locator("#incidents a").all_inner_texts()
    assert card.split("\n")[:2] == ["collective.sequence", "3 violations"]
    assert "led to step.progress, collective.stall" in card
    assert page.inner_text("#verdict") == "Found 3 violations in 1 incident"
    assert page.inner_text("#pages") == "1 affected response"  # which was hurt, and then stalled
    page.click("#panel p >> text=step.progress")
    page.wait_for_selector("text=Part of an incident whose cause is collective.sequence")
    assert page.locator("#incidents [aria-current]").count() == 1


def test_a_cause_that_was_found_late_still_comes_first(view, tmp_path):
    effect = violation("v1", invariant="model.replay", time=NOON)
    cause = violation("v2", time=NOON + 10**9, message="the cause")
    other = violation("v3", requests=["other"], step=900, time=NOON + 3600 * 10**9)
    record_run(tmp_path, effect, cause, other)
    page = view(tmp_path)
    assert page.inner_text("h1") == "the cause"
    assert page.inner_text("#incidents p") == "2 incidents"


def test_a_time_without_a_checker_leaves_the_list_in_doubt(view, tmp_path):
    found = violation(time=NOON, requests=["cmpl-000000x-0"])
    record(tmp_path, victims(1), found, Gap("checker", "it was replaced", True))
    page = view(tmp_path)
    assert facts(page)["Affected"] == "1 response (hurt); the list may not be complete"
    page.click("dd >> text=1 response")
    page.wait_for_selector("text=/The list may not be complete: run .* was without a checker/")


def test_the_affected_responses_are_listed_by_the_ids_that_clients_got(view, tmp_path):
    hostile = "<img src=x onerror=alert(1)>"
    found = violation(time=NOON, requests=["cmpl-000000x-0"], exposed=[hostile], victims=5)
    record(tmp_path, victims(2), found)
    page = view(tmp_path)
    assert page.inner_text("#pages") == "3 affected responses, and 3 or more lost"
    assert facts(page)["Affected"] == "3 responses (exposed, hurt); the list is not complete"
    page.click("dd >> text=3 responses")
    page.wait_for_selector("text=the trace has lost at least 3 affected responses")
    assert sorted(rows(page)) == [
        [hostile, "2026-07-01 12:00:00.000", "kv.written", "exposed", "", "", "reported"],
        ["cmpl-000000x", "2026-07-01 12:00:00.000", "kv.written", "hurt", "128", "3", "reported"],
        ["cmpl-000001x", "2026-07-01 12:00:01.000", "kv.written", "hurt", "128", "3", "reported"],
    ]
    search(page, "cmpl-000001x")  # which no violation lists, and no step on the page has
    assert page.inner_text("h1") == "cmpl-000001x-0" and rows(page)[0][3:6] == ["hurt", "128", "3"]


def test_a_hundred_thousand_responses_can_be_searched(view, tmp_path):
    record(tmp_path, victims(100_000), violation(time=NOON, requests=[]), max_bytes=1 << 30)
    page = view(tmp_path)
    page.keyboard.press("a")
    assert page.inner_text("h1") == "100,000 affected responses" and len(rows(page)) == 50
    assert "infersan affected" not in panel(page)
    for typed, count, first in (
        ("2026-07-02 12:00", 60, "086400x"),
        ("id=cmpl-09999", 10, "099990x"),
    ):
        page.fill(".filter", typed)
        assert f"{count} of 100,000 rows" in panel(page) and rows(page)[0][0] == f"cmpl-{first}"
    page.click("text=cmpl-099999x")
    page.wait_for_selector("h1 >> text=cmpl-099999x-0")
    page.go_back()
    page.wait_for_selector("text=10 of 100,000 rows")


def test_a_list_that_was_cut_says_where_the_rest_is(view, tmp_path, monkeypatch):
    monkeypatch.setattr(responses, "MOST_RESPONSES", 2)
    record(tmp_path, victims(5), violation(time=NOON, requests=[]))
    page = view(tmp_path)
    note = "This page leaves out the oldest 3 responses. infersan affected lists them all."
    assert note in visit(page, "affected") and page.inner_text("h1") == "5 affected responses"
    assert [row[0] for row in rows(page)] == ["cmpl-000003x", "cmpl-000004x"]
    assert note in search(page, "cmpl-000000x")


def audit(second, outcome, errors, **more):
    time, bounds = NOON + second * 10**9, {"noise": 1e-3, "limit": 1e-2}
    return Audit(0, 7, time, f"r{second}", "model.replay", outcome, 9, errors, **bounds, **more)


def test_a_gpus_drift_is_plotted_and_the_blamed_layer_marked_though_not_the_worst(view, recorded):
    page = view(recorded("gpu-drift"))
    assert rows(page, "tr.culprit:has(.bar)") == [["layers.0.self_attn.o_proj", "0.0393", ""]]
    page.click("#pages >> text=Audits")
    page.wait_for_selector("text=1 mismatched")
    assert {"full", "eager"} <= {row[0] for row in rows(page)}
    assert page.locator("circle").count() > 100


def test_hangs_over_nccl_are_not_blamed_on_a_later_skip(view, recorded):
    page = view(recorded("gpu-nccl"))
    cards = [card.split("\n")[:2] for card in page.locator("#incidents a").all_inner_texts()]
    assert cards == [
        ["device.inputs", "corruption"],
        ["collective.stall", "14 violations"],
        ["collective.sequence", "3 violations"],
    ]
    page.click("#incidents a >> nth=1")
    page.wait_for_selector("h1 >> text=rank 1: frozen")
    assert "its device has come to collective" in panel(page)


def test_drift_is_plotted_by_time_and_path_against_the_noise_and_the_limit(view, tmp_path):
    modules = [("layers.0.mlp", 1e-4), ("layers.1.self_attn", 0.3), ("layers.2.mlp", 0.2)]
    written = [
        audit(0, "clean", {"full": 1e-3}),
        audit(10, "clean", {"full": 1e-3, "eager": 1e-2}),
        audit(40, "mismatched", {"full": 0.1}, modules=modules),
    ]
    found = violation(invariant="model.replay", requests=["r40"], time=NOON + 40 * 10**9)
    found.details = ["cause: they first differ in model.layers.1.self_attn.attn"]
    record(tmp_path, written, found, counters={"audit/clean": 2, "audit/mismatched": 1})
    page = view(tmp_path)
    assert rows(page, "tr.culprit:has(.bar)") == [["layers.1.self_attn", "0.3", ""]]
    assert "looked at only a sample" in visit(page, "affected")

    page.click("#pages >> text=Audits")
    page.wait_for_selector("text=2 clean, 0 inconclusive, 1 mismatched")
    place = "(all) => all.map((dot) => [dot.cx.baseVal.value, dot.cy.baseVal.value])"
    first, full, eager, wrong = page.eval_on_selector_all("circle", place)
    noise, limit = (
        page.eval_on_selector(f"polyline.{name}", "(line) => line.points[0].y")
        for name in ("noise", "limit")
    )
    assert [first[1], eager[1], wrong[1]] == pytest.approx([noise, limit, 2 * limit - noise])
    assert limit < noise and (full[0] - first[0]) / (wrong[0] - first[0]) == pytest.approx(0.25)
    assert rows(page)[:2] == [["full", "3", "0.001", "0.1"], ["eager", "1", "0.01", "0.01"]]

    page.click("circle.mismatch")
    page.wait_for_selector("text=The audit of r40: mismatched")
    assert (facts(page)["Error by path"], facts(page)["Limit"]) == ("full 0.1", "0.01")
    widths = page.eval_on_selector_all(".bar", "(all) => all.map((bar) => bar.offsetWidth)")
    assert widths[1] > widths[2] > widths[0] > 0


def test_errors_that_are_not_finite_or_zero_are_shown(view, tmp_path, monkeypatch):
    monkeypatch.setattr(audits, "MOST_AUDITS", 1)
    written = [
        audit(0, "mismatched", {"full": math.nan}, modules=[("a", 0.0), ("<b>", math.inf)]),
        *(audit(second, "clean", {"full": 0.0}) for second in (1, 2)),
    ]
    record(tmp_path, written, counters={"audit/clean": 2, "audit/mismatched": 1})
    page = view(tmp_path)
    assert "leaves out 1 older audit" in visit(page, "audits")
    assert page.locator("circle").count() == 2
    page.click("circle.mismatch")
    page.wait_for_selector(".bar")
    assert rows(page, "tr:has(.bar)")[1] == ["<b>", "not finite", ""]


def test_a_trace_from_before_audit_records_shows_its_totals(view, tmp_path):
    totals = {"audit/clean": 4, "audit/tokens/full": 100, "audit/error/full": 2 * 10**8}
    record_run(tmp_path, counters=totals)
    page = view(tmp_path)
    assert "4 clean" in visit(page, "audits") and rows(page) == [["full", "100", "0.002"]]
