"""The viewer in headless Chromium, mostly on the traces of real runs in tests/fixtures."""

import msgspec
import pytest

from infersan import catalog
from infersan.events import calls
from infersan.events.collectives import Group
from infersan.ids import shorten
from infersan.records import Admitted, Forward, Gap, InternalError, Step
from infersan.trace import journal
from infersan.trace.reader import read
from tests.unit import browser
from tests.unit.browser import LANES, facts, panel, rows, search, spot, visit
from tests.unit.traces import SMALL, record_run, start, step, violation

recorded, tab, view = browser.recorded, browser.tab, browser.view
HOSTILE = r"early_completion</script><img src=x onerror=alert(1)>\x1b[31m\u202e<!channel>"


def test_it_opens_on_the_violation_and_leads_to_the_cause(view, recorded):
    page = view(recorded("preemption"))
    assert "160 cached positions" in page.inner_text("dd.expected")
    assert "sound up to position 128" in page.inner_text("dd.actual")
    for text in "evicted 3 blocks", "INFERSAN_FIXES=preemption-cache", "Runbook":
        assert text in panel(page)
    assert "admitted with 160 cached; positions 160\u2013223" in page.inner_text("tr.culprit")

    page.click("#panel li >> text=block 3")
    page.wait_for_selector("h1 >> text=Block 3")
    history = panel(page)
    assert history.index("of warm") < history.index("of victim") < history.index("kv.written")
    page.go_back()
    page.wait_for_selector("dd.expected")


def test_whatever_an_alert_holds_can_be_searched_for(view, recorded):
    page = view(recorded("preemption"))
    [run] = read(recorded("preemption"))
    for typed in run.violations[0].id, "kv.written":
        assert "sound up to position 128" in search(page, typed)
    assert "preempted" in search(page, ' "VICT" ')
    assert "Step 8: mixed, 2 rows, 65 tokens" in search(page, "step 8")
    assert "joined the table of warm" in search(page, "Block 3")
    assert "Step 3" in search(page, "3") and "joined the table" in panel(page)
    assert run.id in search(page, run.id) and "1 violation" in panel(page)
    for typed in "nobody", "(.*", "%", "step 999", "constructor":
        assert "Nothing in these traces matches" in search(page, typed)


def test_a_skipped_collective_stands_out_and_opens_on_a_click(view, recorded):
    page = view(recorded("skipped"))
    parting = page.locator("tr.culprit").first.inner_text()
    assert "47" in parting and "all_reduce" in parting and "all_gather" in parting
    x, y, colour = spot(page, "tp:0 rank 1", -1)
    assert colour == "#c81e2b" != spot(page, "tp:0 rank 1", -2)[2]
    assert spot(page, "tp:0 rank 0", -1)[::2] == [x, "#a5b4c8"]
    page.mouse.click(x + 5, y)
    assert "Call 47 of tp:0" in panel(page)
    [blamed] = rows(page, ".halves > :first-child tr.culprit")
    assert (blamed[0], blamed[-1]) == ("1", "collective.sequence, collective.stall")
    page.click("tr.culprit >> text=collective.sequence")
    page.wait_for_selector("h1 >> text=rank 1 left the sequence")


def test_the_timeline_reaches_a_hang_and_has_a_bar_for_it(view, recorded):
    page = view(recorded("skipped"))
    page.click("#fit")
    x, y, colour = spot(page, "Time to next step", -1)
    assert "2026-12-25 14:33:49.146 \u2013 14:33:55.672 UTC" in page.inner_text("#range")
    assert colour == "#c81e2b" != spot(page, "Time to next step", -2)[2]
    page.mouse.click(x + 5, y)
    assert page.inner_text("#hint").endswith("it hung for 5.4 s or more")
    assert "It had not ended by 2026-12-25 14:33:55.672 UTC" in panel(page)


def test_a_hung_step_that_only_a_rank_recorded_has_its_bar(view, tmp_path):
    writer, now = start(tmp_path), 10**18
    writer.write(Step(0, 1, now, "decode", [1], [5], [1]))
    writer.write(Forward(0, 2, now + 10**9, 0, "live", "eager", 1, 1, 1, 1))
    said = "step 2 was dispatched and has not ended"
    stall = violation(invariant="step.progress", severity="stall", step=2, message=said)
    writer.keep(msgspec.structs.replace(stall, time=now + 31 * 10**9))
    writer.close()
    page = view(tmp_path)
    page.mouse.move(*spot(page, "Time to next step", -1)[:2])
    assert page.inner_text("#hint").endswith("it hung for 30.0 s or more")


def test_a_step_has_the_calls_that_its_own_rank_made_in_it(view, recorded):
    page = view(recorded("experts"))
    [run] = read(recorded("experts"))
    second = visit(page, "step", run.id, 1, 2)
    assert "dp:0: calls 19\u201336" in second and "ep:0: calls 7\u201312" in second
    assert "dp:0: calls 109\u2013126" in visit(page, "step", run.id, 1, 7)
    for engine, number in (1, 8), (0, 6):
        assert "Collectives" not in visit(page, "step", run.id, engine, number)


def test_a_transfer_that_went_wrong_says_how(view, recorded):
    page = view(recorded("nixl"))
    prefill, decode = read(recorded("nixl"))
    visit(page, "transfer", decode.id, 0, 3)
    dropped = "dropped and recomputed"
    marked = [row[1] for row in rows(page, ".table:first-of-type tr.culprit")]
    assert marked == ["transfer.order", "taken as complete too early", dropped]
    assert page.inner_text("h1").endswith(dropped) and dropped in search(page, "early_completion")
    visit(page, "transfer", prefill.id, 0, 6)
    assert page.inner_text("h1").endswith(": never ended")
    for run in prefill, decode:
        visit(page, "transfer", run.id, 0, 4)
        assert page.locator("#panel .bad, #panel .culprit").count() == 0


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        (("10923", "10924"), "the trace of the engine core is missing"),
        (("10868",), None),
        (("10923",), "the trace of rank"),
    ],
)
def test_files_that_were_left_out_are_missed(view, recorded, given, warning):
    page = view(*(next(recorded("nixl").rglob(f"*-{pid}-*")) for pid in given))
    assert page.get_attribute("#verdict", "class") == ("warn" if warning else "good")
    assert not warning or (warning in page.inner_text("#strip") and warning in panel(page))


def test_an_engine_core_without_its_workers_says_so(view, recorded):
    page = view(*recorded("nixl").rglob("*-10894-*"))
    assert "no worker's steps are in these files" in page.inner_text("#strip")


def test_each_run_has_its_own_coverage(view, recorded):
    page = view(*(recorded(name) for name in ("experts", "skipped", "stages")))
    [run] = read(recorded("experts"))
    text = visit(page, "run", run.id)
    assert f"558 checks by 10 of {len(catalog.RULES)} rules" in text
    checks = {row[0]: row[1] for row in rows(page)}
    assert (checks["stage.sizes"], checks["transfer.order"]) == ("65", "none")
    assert "2,764 checks" in page.inner_text("#strip")


def test_the_timeline_zooms_pans_and_works_by_keyboard(view, recorded):
    page = view(recorded("preemption"))
    x, y, _ = spot(page, "Rank 0 node-a", 10)
    whole = page.evaluate("view.to - view.from")
    page.mouse.move(x, y)
    page.mouse.wheel(0, -400)
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    first, end = page.evaluate("[view.from, view.to]")
    assert end - first < whole / 2
    page.mouse.down()
    page.mouse.move(x - 200, y)
    page.mouse.up()
    assert page.evaluate("view.from") > first and "Expected" in panel(page)

    for key in "t", "0", "ArrowDown", "ArrowDown", "ArrowRight", "Enter":
        page.keyboard.press(key)
    assert page.evaluate("view.to - view.from") == whole and "Step 9" in page.inner_text("h1")
    page.keyboard.press("c")
    assert "Checks by rule" in panel(page)
    page.keyboard.press("j")
    page.wait_for_selector("dd.expected")
    page.click("#theme")
    assert page.get_attribute("html", "data-theme") == "dark"


def test_a_request_is_followed_from_prefill_to_decode(view, recorded):
    page = view(recorded("nixl") / "prefill", recorded("nixl") / "decode")
    history = search(page, "chat-2")
    order = "(prefill)", "send", "(decode)", "landed on rank 0", "taken as complete", "first read"
    assert all(text in history for text in order) and "landed on rank 1" in history
    assert history.index("(prefill)") < history.index("(decode)") < history.index("first read")


def test_a_hostile_request_id_stays_visible_text(view, recorded):
    page = view(recorded("nixl"))
    assert HOSTILE in page.inner_text("h1")
    assert "(prefill)" in search(page, HOSTILE) and HOSTILE in page.inner_text("h1")
    assert not {"\x1b", "\u202e"} & set(page.inner_text("body"))
    assert page.locator("img").count() == 0


def test_each_rank_and_stage_has_a_lane(view, recorded):
    page = view(recorded("stages"))
    lanes = {f"wire 1 to 0 rank {rank} stage {stage}" for rank in (0, 1) for stage in (0, 1)}
    assert lanes <= set(page.evaluate(LANES))
    row = page.locator("tr.culprit").first.inner_text()
    assert "sliced 617 rows" in row and "sent 802 rows" in row
    assert facts(page)["Extent"] == "56 of 136 transfers in the trace differ"
    assert facts(page)["Declared rows"].startswith("No sender was seen to declare other rows")
    ends = "1 to 0", "0 to 1", "2 to 0", "0 to 2", "ranks 0-2"
    names = {"Violations", "wire 1 to 0", "wire 2 to 0", *(f"the default group, {e}" for e in ends)}
    assert set(page.evaluate("view.lanes.map((lane) => lane.name)")) == names


def test_rows_that_were_declared_wrongly_are_given(view, tmp_path):
    sizes = {"invariant": "stage.sizes", "requests": []}
    told = violation("v2", ranks=[1], actual="802 sent, 617 declared", time=2, **sizes)
    record_run(tmp_path, violation(**sizes), told)
    assert facts(view(tmp_path))["Declared rows"] == "rank 1: 802 sent, 617 declared"


def test_healthy_data_parallel_ranks_are_not_marked(view, recorded):
    page = view(recorded("experts"))
    assert {"E0 Scheduler", "E1 Rank 0 node-a", "ep:0 rank 1"} <= set(page.evaluate(LANES))
    assert page.evaluate("view.run.groups.flatMap(troublesOf)") == []
    assert "not live" in page.inner_text("#legend")


def test_every_item_of_every_real_run_opens(view, recorded):
    names = (path.name.partition(".")[0] for path in browser.FIXTURES.glob("*.tar.xz"))
    page = view(*map(recorded, names))
    titles = page.evaluate(
        """trace.runs.flatMap((run) => lanesOf(run).flatMap((lane) =>
          unique([0, lane.x.length >> 1, lane.x.length - 1]).map((i) => {
            return el("div", panelOf(lane.route(i).map(String)).body).textContent + lane.hint(i);
          })))"""
    )
    assert len(titles) > 100
    wrong = "undefined", "NaN", "is not valid", "Not in these traces"
    assert not [title for title in titles if any(word in title for word in wrong)]
    assert page.evaluate("trace.runs.flatMap((run) => run.absent)") == []


def test_hosts_of_one_run_merge_and_show_padding_and_a_missing_call(view, tmp_path):
    core = start(tmp_path / "a", max_bytes=256 * SMALL)
    core.write(Admitted(0, 1, 1, "only", 5, 0))
    core.write(Step(0, 1, 10**18, "prefill", [1], [0], [5]))
    core.keep(violation(invariant="collective.stall", severity="stall", step=1))
    core.close()
    for rank, host in enumerate("ab"):
        worker = start(tmp_path / host, max_bytes=256 * SMALL)
        worker.write(Forward(0, 1, 10**18 - rank * 10**12, rank, "live", "piecewise", 1, 5, 1, 8))
        its = journal.Journal(memory := memoryview(bytearray(SMALL)))
        its.context.set(1, 5, 0, "prefill")
        lane = its.lane("w", rank, Group("tp:0", (0, 1)), lockstep=True)
        for _ in range(2 - rank):
            lane.record(calls.signature("barrier"))
        worker.copy_journal(journal.contents(memory))
        worker.close()
    page = view(tmp_path / "a", tmp_path / "b")
    assert spot(page, "Rank 0", 0)[::2] == spot(page, "Rank 1", 0)[::2]
    assert spot(page, "Rank 1", 0)[2] == "#4fcfc4"
    assert {"piecewise", "pale: padding", "missing"} <= set(page.inner_text("#legend").split("\n"))
    assert search(page, "step 1").count("5 → 8") == 2
    page.mouse.click(*spot(page, "tp:0 rank 1", -1)[:2])
    assert "never made this call" in panel(page)


def test_a_clean_run_opens_on_its_coverage(view, tmp_path):
    record_run(tmp_path, Gap("kv.identity", "no reason"))
    page = view(tmp_path)
    assert page.inner_text("#verdict") == "No violation in what was checked"
    for text in "10 checks by 1 of", "made no check", "1 gap":
        assert text in page.inner_text("#strip")
    assert "kv.identity: no reason" in panel(page)


def test_a_run_with_an_internal_error_is_not_called_clean(view, tmp_path):
    record_run(tmp_path, InternalError(1, "a hook", "KeyError"))
    page = view(tmp_path)
    assert page.inner_text("#verdict").startswith("Not fully checked")
    assert "1 internal error" in page.inner_text("#strip") and "a hook: KeyError" in panel(page)


def test_an_empty_folder_is_not_called_clean(view, tmp_path):
    page = view(tmp_path)
    assert "Nothing was checked" in page.inner_text("#verdict") and "INFERSAN=1" in panel(page)
    assert "Nothing in these traces matches" in search(page, "anything")


def test_a_live_run_says_what_its_ring_has_overwritten(view, tmp_path):
    writer = start(tmp_path)
    for number in range(1, 5001):
        writer.write(step(number))
    writer.counts[writer.counter("steps")] = 5000
    for number in range(3):
        writer.keep(violation(f"v{number}", step=2 + number))
    page = view(tmp_path)
    writer.close()
    assert "(1 live)" in page.inner_text("#strip")
    assert "steps not on this page" in page.inner_text("#strip")
    assert "The trace does not hold step 2." in panel(page)
    assert page.locator("#incidents a").count() == 1 and "3 violations" in page.inner_text(
        "#incidents"
    )


def test_damaged_files_are_named_and_the_rest_is_shown(view, recorded, tmp_path):
    [source] = recorded("preemption").rglob("*.infersan")
    (tmp_path / "headless.infersan").write_bytes(bytes(64) + source.read_bytes()[64:])
    (tmp_path / "noise.infersan").write_bytes(b"noise")
    page = view(tmp_path)
    assert "sound up to position 128" in panel(page)
    assert "damaged files: 2 problems" in page.inner_text("#strip")
    page.keyboard.press("c")
    assert "noise.infersan" in panel(page)


def test_a_shortened_id_is_found_by_its_head_and_by_the_whole(view, tmp_path):
    wholes = ["é-" + "x" * 3000 + end for end in "ab"]
    names = [shorten(f"cmpl-{whole}-0") for whole in wholes]
    record_run(tmp_path / "traces", violation(requests=names))
    page = view(tmp_path / "traces")
    assert "2 requests" in search(page, wholes[0][:20])
    for text in (wholes[1], f"cmpl-{wholes[1]}", f"cmpl-{wholes[1]}-0", names[1]):
        search(page, "nothing")
        search(page, text)
        assert page.inner_text("#panel h1") == names[1]
