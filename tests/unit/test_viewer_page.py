"""The viewer in headless Chromium, mostly on the traces of real runs in tests/fixtures."""

import shutil
import subprocess
from pathlib import Path

import pytest

from infersan.cli import main
from infersan.events import calls
from infersan.events.collectives import Group
from infersan.ids import shorten
from infersan.records import Admitted, Forward, Gap, InternalError, Step
from infersan.trace import journal
from infersan.trace.reader import read
from tests.unit.traces import SMALL, record_run, start, step, violation

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "traces"
HOSTILE = r"early_completion</script><img src=x onerror=alert(1)>\x1b[31m\u202e<!channel>"
LANES = "view.lanes.map((lane) => `${lane.name} ${lane.note ?? ''}`.trim())"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded")
    for archive in FIXTURES.glob("*.tar.xz"):
        folder = root / archive.name.partition(".")[0]
        folder.mkdir()
        subprocess.run(["tar", "xf", archive, "-C", folder], check=True)
    yield root
    shutil.rmtree(root)  # killed processes' files are 20 MiB each


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one is slow. Gives the page and what went wrong in it."""
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page, trouble = browser.new_page(viewport={"width": 1366, "height": 768}), []
        page.on("pageerror", trouble.append)
        page.on("console", trouble.append)  # also what the Content-Security-Policy refuses
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("request", lambda sent: sent.is_navigation_request() or trouble.append(sent))
        yield page, trouble
        browser.close()


@pytest.fixture
def view(tab, tmp_path):
    page, trouble = tab

    def open_(*paths):
        file = tmp_path / "page.html"
        assert main(["view", *map(str, paths), "-o", str(file)]) == 0
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-state]")
        assert page.get_attribute("body", "data-state") == "ready", panel(page)
        return page

    trouble.clear()
    yield open_
    assert not trouble


def panel(page):
    return page.inner_text("#panel")


def search(page, text):
    page.fill("#query", text)
    page.keyboard.press("Enter")
    return panel(page)


def spot(page, lane, item):
    """Where an item is drawn, and the colour at its lower left."""
    return page.evaluate(
        f"""([name, at]) => {{
          repaint();
          const lane = view.lanes[{LANES}.indexOf(name)], i = at < 0 ? lane.x.length + at : at;
          const x = pixelOf(view, lane.x[i]) + 2, y = lane.top + lane.height - 3 - view.scroll;
          const copy = new OffscreenCanvas(1, 1).getContext("2d");
          copy.drawImage($("canvas"), -Math.round(x), -y);
          const rgb = [...copy.getImageData(0, 0, 1, 1).data.slice(0, 3)];
          const colour = "#" + rgb.map((n) => n.toString(16).padStart(2, "0")).join("");
          return [x, y + $("canvas").getBoundingClientRect().top, colour];
        }}""",
        [lane, item],
    )


def test_it_opens_on_the_violation_and_leads_to_the_cause(view, recorded):
    page = view(recorded / "preemption")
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
    page = view(recorded / "preemption")
    [run] = read(recorded / "preemption")
    for typed in run.violations[0].id, "kv.written":
        assert "sound up to position 128" in search(page, typed)
    assert "left the batch" in search(page, ' "VICT" ')
    assert "Step 8: mixed, 2 rows, 65 tokens" in search(page, "step 8")
    assert "joined the table of warm" in search(page, "Block 3")
    assert "Step 3" in search(page, "3") and "joined the table" in panel(page)
    assert run.id in search(page, run.id) and "1 violation" in panel(page)
    for typed in "nobody", "(.*", "%", "step 999", "constructor":
        assert "Nothing in these traces matches" in search(page, typed)


def test_a_skipped_collective_stands_out_and_opens_on_a_click(view, recorded):
    page = view(recorded / "skipped")
    assert page.locator("#causes a").count() == 3
    parting = page.locator("tr.culprit").first.inner_text()
    assert "47" in parting and "all_reduce" in parting and "all_gather" in parting
    x, y, colour = spot(page, "tp:0 rank 1", -1)
    assert colour == "#c81e2b" != spot(page, "tp:0 rank 1", -2)[2]
    assert x == spot(page, "tp:0 rank 0", -1)[0]
    page.mouse.click(x + 5, y)
    assert "Call 47 of tp:0" in panel(page)


def test_the_timeline_zooms_pans_and_works_by_keyboard(view, recorded):
    page = view(recorded / "preemption")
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
    page = view(recorded / "nixl" / "prefill", recorded / "nixl" / "decode")
    history = search(page, "chat-2")
    order = "(prefill)", "send", "(decode)", "landed on rank 0", "taken as complete", "first read"
    assert all(text in history for text in order) and "landed on rank 1" in history
    assert history.index("(prefill)") < history.index("(decode)") < history.index("first read")


def test_a_hostile_request_id_stays_visible_text(view, recorded):
    page = view(recorded / "nixl")
    assert HOSTILE in page.inner_text("h1")
    assert "(prefill)" in search(page, HOSTILE) and HOSTILE in page.inner_text("h1")
    assert not {"\x1b", "\u202e"} & set(page.inner_text("body"))
    assert page.locator("img").count() == 0


def test_each_rank_and_stage_has_a_lane(view, recorded):
    page = view(recorded / "stages")
    lanes = {f"wire 1 to 0 rank {rank} stage {stage}" for rank in (0, 1) for stage in (0, 1)}
    assert lanes <= set(page.evaluate(LANES))
    row = page.locator("tr.culprit").first.inner_text()
    assert "sliced 617 rows" in row and "sent 802 rows" in row


def test_healthy_data_parallel_ranks_are_not_marked(view, recorded):
    page = view(recorded / "experts")
    assert {"E0 Scheduler", "E1 Rank 0 node-a", "ep:0 rank 1"} <= set(page.evaluate(LANES))
    assert page.evaluate("view.run.groups.flatMap(troublesOf)") == []
    assert "not live" in page.inner_text("#legend")


def test_every_item_of_every_real_run_opens(view, recorded):
    page = view(recorded)
    titles = page.evaluate(
        """trace.runs.flatMap((run) => lanesOf(run).flatMap((lane) =>
          unique([0, lane.x.length >> 1, lane.x.length - 1]).map((i) => {
            const [name, ...parts] = lane.route(i).map(String);
            return el("div", PANELS.get(name)(...parts).body).textContent + lane.hint(i);
          })))"""
    )
    assert len(titles) > 100
    assert not [title for title in titles if "undefined" in title or "NaN" in title]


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
    assert page.locator("#causes a").count() == 1 and "3 times" in page.inner_text("#causes")


def test_damaged_files_are_named_and_the_rest_is_shown(view, recorded, tmp_path):
    [source] = (recorded / "preemption").rglob("*.infersan")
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
