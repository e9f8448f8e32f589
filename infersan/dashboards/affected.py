"""The affected responses, for a terminal, a program and a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Sequence

from infersan.dashboards.text import counted, printable, timestamp
from infersan.trace.affected import Listing, Response
from infersan.trace.reader import Run

_COLUMNS = (
    *("id", "time", "rule", "role", "position", "tokens_escaped", "tokens_escaped_so_far"),
    *("action", "violation", "incident", "run", "engine"),
)
_HEADING = "TIME", "RULE", "ROLE", "POSITION", "ESCAPED", "ACTION", "VIOLATION", "ID"
# Anything else a spreadsheet might take for a formula, a number, a date or a truth value.
_STAYS_TEXT = re.compile(
    r"(?!true$|false$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-.]?\d)"
    r"[a-z]{2}[\w.-]*",
    re.ASCII | re.IGNORECASE,
)


def as_text(responses: Sequence[Response]) -> str:
    """The id comes last, since it may be long or hold spaces."""
    if not responses:
        return ""
    rows = [_HEADING, *map(_cells, responses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = 0
    return "\n".join("  ".join(map(str.ljust, row, widths)) for row in rows)


def _cells(r: Response) -> tuple[str, ...]:
    escaped = f"{r.tokens_escaped_so_far}{'+' * (r.tokens_escaped is None)}"
    position = "-" if r.position is None else str(r.position)
    what = printable(r.rule), r.role, position, escaped if r.role == "hurt" else "-", r.action
    return timestamp(r.time) or "-", *what, printable(r.violation), printable(r.id, 2000)


def as_json(listing: Listing, verdict: str) -> str:
    """With a response on each line."""
    head = {"complete": listing.is_complete, "lost": listing.lost}
    rows = (
        json.dumps({name: getattr(each, name) for name in (*_COLUMNS, "requests")})
        for each in listing.responses
    )
    opening = json.dumps(head | {"sampled": listing.sampled, "verdict": verdict})[:-1]
    return opening + ', "responses": [\n' + ",\n".join(rows) + "\n]}"


def as_csv(responses: Sequence[Response]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for each in responses:
        cells = {name: getattr(each, name) for name in _COLUMNS} | {"time": timestamp(each.time)}
        for name in "id", "rule", "violation", "incident", "run":
            cells[name] = _as_cell(getattr(each, name))
        writer.writerow(cells.values())
    return file.getvalue().removesuffix("\n")


def _as_cell(text: str) -> str:
    """Quotes do not keep a spreadsheet from reading a cell as a formula or a number."""
    return text if _STAYS_TEXT.fullmatch(text) else "'" + printable(text, 2000)


def conclusion(listing: Listing, runs: Sequence[Run]) -> str:
    by_role = {
        role: {(each.run, each.id) for each in listing.responses if each.role == role}
        for role in ("hurt", "exposed", "stalled")
    }
    hurt = [each for each in listing.responses if each.role == "hurt"]
    tokens = counted(sum(each.tokens_escaped_so_far for each in hurt), "suspect token")
    least = "at least " * any(each.tokens_escaped is None for each in hurt)
    parts = {
        "hurt": f"hurt, with {least}{tokens} sent",
        "exposed": "whose data another request read",
        "stalled": "held up by a stall",
    }
    said = [f"{counted(len(its), 'response')} {parts[k]}." for k, its in by_role.items() if its]
    said = said or ["No affected response is on record."]
    if listing.lost:
        said.append(
            f"This list is NOT complete: at least {listing.lost:,} more found no room in the "
            "trace, or have left it. See INFERSAN_MAX_DISK."
        )
    if listing.doubts:
        said.append(f"This list may NOT be complete: {'; '.join(listing.doubts[-3:])}.")
    if not all(run.is_fully_checked for run in runs):
        said.append("Not all was checked; see `infersan report`.")
    said += [f"{rule} sees only a sample, so others may be hurt too." for rule in listing.sampled]
    return printable(" ".join(said), 2000)
