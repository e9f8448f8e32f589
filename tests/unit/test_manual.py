"""The manual names what the code declares, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from infersan import catalog, settings
from infersan.dashboards.alert_rules import ALERTS
from infersan.dashboards.metrics.series import METRICS
from lab import rule_table

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*MANUAL, ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("lab/**/*.md"))]


def text(page: str) -> str:
    return (ROOT / "docs" / page).read_text()


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_table_of_rules_is_the_generated_one():
    assert f"\n\n{rule_table.table()}\n\n" in text("rules.md")


def test_the_table_of_fixes_is_the_generated_one(capsys):
    runpy.run_module("infersan.fixes", run_name="__main__")
    assert f"\n\n{capsys.readouterr().out}\n" in text("fixes.md")


def test_every_variable_path_metric_and_alert_is_documented():
    names = {
        "configuration.md": [*settings.VARIABLES, *catalog.PATHS],
        "monitoring.md": [
            *(each.name + "_total" * (each.kind == "counter") for each in METRICS),
            *ALERTS,
        ],
    }
    assert [name for page in names for name in names[page] if f"`{name}`" not in text(page)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_code_points_only_to_pages_that_exist():
    folders = "infersan", "lab", "benchmarks", "scripts", "tests", "examples"
    files = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    sources = (path for path in files if path.suffix not in (".pyc", ".xz"))
    pointer = re.compile(rb"\b(?:docs|lab)/[\w/-]+\.md")
    named = {page.decode() for path in sources for page in pointer.findall(path.read_bytes())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
