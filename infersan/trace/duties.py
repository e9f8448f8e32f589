"""Tells a rule that never ran from one that had no occasion to."""

from collections.abc import Collection, Iterable, Mapping

from infersan.records import Duty, Gap

WORKED = "occasions/steps"  # that a worker was sent, with tokens
DECODED = "occasions/decodes"  # of those, the ones in which every row samples


def neglected(
    duties: Iterable[Duty], counters: Mapping[str, int], excused: Collection[str]
) -> list[Gap]:
    """For one process. `excused` are the rules for which it has already declared a gap."""
    return [
        Gap(duty.invariant, "it made no check, though the steps that it checks ran", missed=True)
        for duty in duties
        if duty.occasion
        and counters.get(duty.occasion, 0) >= duty.least
        and not counters.get(f"checks/{duty.invariant}")
        and duty.invariant not in excused
    ]
