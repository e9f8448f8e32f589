"""Judges what the device has shown of a step."""

from collections.abc import Iterable

from infersan.checker.rules import Rules
from infersan.events import Finding
from infersan.events.device import Sighting

_REMEMBERED = 1 << 16


class Sightings:
    """Keeps the rules' notes on each row, by which they name a lasting fault once."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._reported: dict[tuple[int, int], set[str | int]] = {}  # by rank and serial

    def judge(self, sightings: Iterable[Sighting], rank: int) -> list[Finding]:
        findings, reported = [], self._reported
        for sighting in sightings:
            for row in sighting.look.rows:
                row.reported = reported.get((rank, row.serial), set())
            findings += self._rules.check(sighting)
            reported.update(
                ((rank, r.serial), r.reported) for r in sighting.look.rows if r.reported
            )
        while len(reported) > _REMEMBERED:
            del reported[next(iter(reported))]
        for finding in findings:
            finding.ranks = [rank]
        return findings
