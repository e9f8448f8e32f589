"""Opens the viewer in headless Chromium, whose local time is Berlin's."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest

from infersan.cli import main

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "traces"
LANES = "view.lanes.map((lane) => `${lane.name} ${lane.note ?? ''}`.trim())"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives the folder of a real run's trace, by its name in tests/fixtures."""
    root = tmp_path_factory.mktemp("recorded")

    def unpack(name):
        if not (folder := root / name).exists():
            folder.mkdir()
            subprocess.run(["tar", "xf", FIXTURES / f"{name}.tar.xz", "-C", folder], check=True)
        return folder

    yield unpack
    shutil.rmtree(root)  # killed processes' files are 20 MiB each


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one is slow. Gives the page and what went wrong in it."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        size = {"width": 1366, "height": 768}
        page, trouble = browser.new_page(viewport=size, timezone_id="Europe/Berlin"), []
        page.on("pageerror", trouble.append)
        page.on("console", trouble.append)  # also what the Content-Security-Policy refuses
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("request", lambda sent: sent.is_navigation_request() or trouble.append(sent))
        yield page, trouble
        browser.close()


@pytest.fixture
def view(tab, tmp_path):
    (page, trouble), serials = tab, itertools.count()

    def open_(*paths):
        file = tmp_path / f"page-{next(serials)}.html"
        assert main(["view", *map(str, paths), "-o", str(file)]) == 0
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-state]")
        assert page.get_attribute("body", "data-state") == "ready", panel(page)
        return page

    trouble.clear()
    yield open_
    page.evaluate("localStorage.clear()")
    assert not trouble


def panel(page):
    return page.inner_text("#panel")


def search(page, text):
    """In one exchange with the browser, since typing takes several."""
    submit = '$("query").value = text; $("find").requestSubmit(); return $("panel").innerText'
    return page.evaluate(f"(text) => {{ {submit} }}", text)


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


def visit(page, *route):
    return page.evaluate('(route) => { go(route); return $("panel").innerText }', route)


def rows(page, selector="#panel tbody tr"):
    """The text of each cell."""
    cells = "(all) => all.map((row) => [...row.cells].map((cell) => cell.innerText.trim()))"
    return page.eval_on_selector_all(selector, cells)


def facts(page):
    return dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
