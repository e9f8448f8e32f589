"""The viewer's search, histories and addresses, in headless Chromium."""

from datetime import datetime

from infersan.records import Admitted, Request, Step
from tests.unit import browser
from tests.unit.browser import panel, rows, search, visit
from tests.unit.traces import SMALL, record_run, start, violation

recorded, tab, view = browser.recorded, browser.tab, browser.view


def nanoseconds(text):
    return int(datetime.fromisoformat(f"{text}+00:00").timestamp()) * 10**9


def record_steps(folder, *times):
    """One step at each time, with a request of its own. Idle steps lie between."""
    writer = start(folder, max_bytes=64 * SMALL)
    for index, time in enumerate(times, 1):
        writer.write(Admitted(0, 10 * index, index, f"r{index}", 5, 0))
        writer.write(Step(0, 10 * index, nanoseconds(time), "prefill", [index], [0], [5]))
    writer.close()


def requests(page, typed):
    search(page, typed)
    return page.locator(".halves a.request").all_inner_texts()


def test_the_pages_own_timestamp_leads_to_that_moments_steps_and_requests(view, recorded):
    page = view(recorded("preemption"))
    for zone, shown in ("utc", "14:33:42.297 UTC"), ("local", "15:33:42.297 UTC+01:00"):
        page.select_option("#zone", zone)
        assert f"2026-12-25 {shown}" in search(page, "kv.written")
        assert requests(page, f"2026-12-25 {shown}") == ["background", "victim"]
        assert page.inner_text("h1") == f"2026-12-25 {shown}" and "1 violation" in panel(page)
        assert "8" in [row[0] for row in rows(page)]
    assert "victim" in requests(page, "15:33:42")


def test_a_time_is_read_as_people_write_it(view, tmp_path):
    days = "2026-07-01T14:02:05", "2026-07-01T14:02:59", "2026-07-01T14:03:00"
    record_steps(tmp_path, *days, "2026-07-02T14:02:30")
    page = view(tmp_path)
    expected = {
        "14:02": ["r1", "r2", "r4"],
        "2:02 PM": ["r1", "r2", "r4"],
        "14:02:59.": ["r2"],
        "2026-07-02": ["r4"],
        "2026-07-01 14:02": ["r1", "r2"],
        "2026-07-01T14:02:05": ["r1"],
        "2026-07-01T14:02:05.000123Z": ["r1"],
        '"2026-07-01T19:32:05+05:30"': ["r1"],
        "2026-06-30T23:03:00-1500": ["r3"],
        "2026-07-01 14:02:59,000": ["r2"],
        "INFO 07-02 14:02:30 [loggers.py:123] Engine 000": ["r4"],
        str(nanoseconds(days[2]) // 10**9): ["r3"],
    }
    assert {typed: requests(page, typed) for typed in expected} == expected
    for typed in "25:02", "14:61", "2026-02-30 14:02":
        assert "Nothing in these traces matches" in search(page, typed)
    assert "The nearest is step 30, 7.0 min earlier" in search(page, "2026-07-01 14:10")


def test_local_time_follows_the_clock_changes_and_is_offered(view, tmp_path):
    record_steps(tmp_path, "2026-10-24T22:30:00", "2026-10-25T00:30:00", "2026-10-25T01:30:00")
    page = view(tmp_path)
    assert requests(page, "02:30") == []
    page.click("text=Read it as local time")
    assert page.locator(".halves a.request").all_inner_texts() == ["r2", "r3"]  # it came twice
    assert requests(page, "00:30") == ["r1"] and requests(page, "00:30 UTC") == ["r2"]
    search(page, "r1")
    assert rows(page)[0][1] == "2026-10-25 00:30:00.000"


def endings(page, request):
    search(page, request)
    words = page.locator(".halves td > b").all_inner_texts()
    return [word for word in words if word != "admitted"]


def test_a_history_tells_preempted_recomputed_and_finished_apart(view, recorded):
    page = view(recorded("preemption"))
    assert endings(page, "victim") == ["preempted", "taken back to be recomputed", "finished"]
    assert all(row[1].startswith("2026-12-25 14:33:4") for row in rows(page, ".halves tbody tr"))


def test_summaries_tell_an_id_used_again_from_a_preemption(view, tmp_path):
    writer, names = start(tmp_path, max_bytes=64 * SMALL), ["again", "back", "waits", "refused"]
    for sequence, name in enumerate([*names, *names[:2]], 1):
        writer.write(Admitted(0, 1 if sequence < 5 else 3, sequence, name, 5, 0))
    writer.write(Step(0, 1, 10**18, "prefill", [1, 2, 3, 4], [0] * 4, [5] * 4))
    writer.write(Step(0, 3, 10**18, "prefill", [5, 6], [0, 0], [5, 5], released=[1, 2, 3, 4]))
    writer.write(Step(0, 4, 10**18, "empty", [], [], [], released=[5, 6]))
    writer.write(Request(0, "again", 1, 1, 1, 1, 5, 0))
    writer.write(Request(0, "again", 3, 1, 3, 1, 5, 0))
    writer.write(Request(0, "back", 1, 1, 3, 1, 5, 0, preemptions=1))
    writer.write(Request(0, "waits", 1, 1, 1, 1, 5, 0, preemptions=1, finished=False))
    writer.keep(violation(requests=["refused"], step=1, action="failed"))
    writer.close()
    page = view(tmp_path)
    assert [endings(page, name) for name in names] == [
        *(["finished", "finished"], ["preempted", "finished"], ["preempted"], ["failed"])
    ]


def test_a_request_whose_data_was_read_leads_to_that_violation(view, recorded, tmp_path):
    record_run(tmp_path / "new", violation(exposed=["owner"]))
    page = view(recorded("preemption"), tmp_path / "new")
    for exposed, reader in ("warm", "victim"), ("owner", "low"):
        assert "its data was read by another: kv.written" in search(page, exposed)
        page.click("#panel >> text=kv.written")
        page.wait_for_selector(f"h1 >> text={reader}")
        assert browser.facts(page)["Read data of"] == exposed
    assert "kv.written" not in search(page, "urgent")


def test_an_id_is_found_however_it_was_pasted(view, tmp_path):
    names = ["cmpl-x-0", "cmpl-x1-0", "cmpl-y-0", "cmpl-y-1", "a/b", "id=odd.", "odd", "14:02"]
    record_run(tmp_path, violation(requests=names))
    page = view(tmp_path)
    pasted = (
        *("cmpl-x", "cmpl-x-0.", "request_id=cmpl-x-0", '"id": "cmpl-x",', "(cmpl-x)"),
        *("X-Request-Id: cmpl-x", "INFO 07-02 14:02:30 Aborted request cmpl-x-0-9f3a11c2."),
    )
    expected = dict.fromkeys(pasted, "cmpl-x-0") | {name: name for name in names[4:]}
    for typed, name in expected.items():
        search(page, typed)
        assert page.inner_text("h1") == name, typed
    search(page, "cmpl-y")
    assert [row[0] for row in rows(page)] == ["cmpl-y-0", "cmpl-y-1"]


def test_an_address_typed_by_hand_is_followed_or_refused_clearly(view, tmp_path):
    record_run(tmp_path, violation(requests=["a/b", "a"]))
    page = view(tmp_path)
    invalid = "This address is not valid"
    expected = {
        "search/a/b": ["a/b"],
        "request/a/b": ["a/b"],
        "step/run/0/abc": [invalid, '"abc" is not a whole number.'],
        "step/run/0": [invalid, "It is cut short."],
        "block/-1": [invalid],
        "call/run/length/1": [invalid],
        "steps": [invalid, 'The page has nothing called "steps".'],
        "step/other/0/1": ["Not in these traces"],
    }
    for address, (title, *more) in expected.items():
        page.evaluate("(address) => { location.hash = address; show(); }", address)
        assert page.inner_text("h1") == title and all(text in panel(page) for text in more)


def test_back_and_a_reload_leave_everything_as_it_was(view, recorded, tmp_path):
    record_run(tmp_path / "many", violation(requests=[f"many-{n}-x" for n in range(200)]))
    page = view(recorded("preemption"), recorded("skipped"), tmp_path / "many")
    state = """[$("query").value, $("panel").querySelectorAll("tr").length, $("panel").scrollTop,
      $("run").value, view.from, view.to, document.documentElement.dataset.theme, isLocal]"""
    page.click("#theme")
    page.select_option("#zone", "local")
    page.fill("#query", "many")
    page.keyboard.press("Enter")
    page.click("text=Show more")
    page.select_option("#run", index=1)
    page.click("#zoom-in")
    page.evaluate("$('panel').scrollTop = 900")
    before = page.evaluate(state)
    assert before[:4] + before[6:] == ["many", 201, 900, "1", "dark", True]

    search(page, "skipped")
    visit(page, "step", page.evaluate("trace.runs[2].id"), 0, 3)
    page.go_back()
    page.wait_for_selector("h1 >> text=cmpl-victim-skipped-0")
    assert page.input_value("#query") == "skipped"
    page.go_back()
    page.wait_for_selector("text=200 requests")
    assert page.evaluate(state) == before
    page.reload()
    page.wait_for_selector("body[data-state=ready]")
    assert page.evaluate(state) == before
