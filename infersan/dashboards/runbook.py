"""What to do about each rule's violations and each alert, as text and as a page.

Each rule declares its own entry. The alerts' are in `assets/runbook.md`: a `## name` heading for
each, then paragraphs, which may open with a `**label**` and hold `code`. No other Markdown is
rendered.
"""

import functools
import html
import re
from importlib.resources import files
from urllib.parse import quote

from infersan import catalog
from infersan.catalog import CURES

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --mark: #d97706; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 0 auto;
  padding: 1rem 1rem 70vh; }
nav { columns: 14rem; margin: 1.5rem 0; }
nav a { display: block; }
section { border-top: 1px solid var(--line); padding: 0 1rem; }
section:target { box-shadow: inset 4px 0 var(--mark); background: #d9770614; }
h2, code, nav { font-family: ui-monospace, monospace; }
h2 a { color: inherit; text-decoration: none; }
code { font-size: .9em; background: #8882; padding: 0 .2em; border-radius: 3px; }
"""


def names() -> list[str]:
    return list(_read()[1])


def entry(name: str) -> str:
    """Plain text, one paragraph a line. Empty if there is no such entry."""
    return "\n".join(each.replace("**", "") for each in _read()[1].get(name, ()))


def anchor(name: str) -> str:
    """What follows `#` in a link. It is the name itself, so an alert's template can make it."""
    return quote(name, safe="")


def page() -> str:
    """One HTML page that loads nothing else."""
    opening, entries = _read()
    links = {name: f'<a href="#{anchor(name)}">{html.escape(name)}</a>' for name in entries}
    sections = (
        f'<section id="{anchor(name)}"><h2>{links[name]}</h2>\n{_as_html(paragraphs)}</section>'
        for name, paragraphs in entries.items()
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>infersan runbook</title><style>{_STYLE}</style></head><body>",
            f"<h1>infersan runbook</h1>\n{_as_html(opening)}",
            f"<nav>{''.join(links.values())}</nav>",
            *sections,
            "</body></html>\n",
        ]
    )


@functools.cache
def _read() -> tuple[list[str], dict[str, list[str]]]:
    """The paragraphs before the first entry, and those of each entry."""
    source = (files("infersan.dashboards") / "assets" / "runbook.md").read_text("utf-8")
    opening, *parts = re.split(r"^## (.+)$", source.partition("\n")[2], flags=re.MULTILINE)
    alerts = dict(zip(parts[::2], map(_paragraphs, parts[1::2]), strict=True))
    return _paragraphs(opening), {name: _of_rule(name) for name in catalog.RULES} | alerts


def _of_rule(name: str) -> list[str]:
    own = catalog.RULES[name].runbook
    cures = [
        f"For {symptom}, `INFERSAN_FIXES={fix}`."
        for (rule, symptom), fix in CURES.items()
        if rule == name
    ]
    fix = " ".join([*cures, own.fix]).strip() or "None is known. Report it with the viewer's file."
    paragraphs = own._replace(fix=fix)._asdict()
    return [f"**{label.title()}:** {' '.join(text.split())}" for label, text in paragraphs.items()]


def _paragraphs(text: str) -> list[str]:
    return [" ".join(each.split()) for each in text.split("\n\n") if each.strip()]


def _as_html(paragraphs: list[str]) -> str:
    text = "\n".join(f"<p>{html.escape(each)}</p>" for each in paragraphs)
    text = re.sub(r"\*\*(.+?)\*\*", r"<strong>\1</strong>", text)
    return re.sub(r"`(.+?)`", r"<code>\1</code>", text)
