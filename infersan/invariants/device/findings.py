"""What the device rules' findings have in common."""

from bisect import bisect_right

from infersan.events import Finding
from infersan.events.device import Look, Row

MOST_DETAILS = 6


def row_of(look: Look, token: int) -> Row:
    return look.rows[bisect_right(look.rows, token, key=lambda row: row.offset) - 1]


def if_news(finding: Finding, look: Look) -> list[Finding]:
    """A fault shows again in the steps that were under way when it was contained."""
    rows = [row for row in look.rows if row.request in finding.requests]
    if finding.severity == "corruption":
        marks: set[str | int] = {finding.invariant, *finding.spoiled}
        if rows and all(marks <= row.reported for row in rows):
            return []
        for row in rows:
            row.reported |= marks
        if look.late:
            finding.starts = {row.request: row.start - row.slack for row in rows}
    if look.late:
        finding.step = look.step
    return [finding]
