"""Reads a cause from the ways in which one request was run again."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from infersan.events.replay import Readings, Replayed, Way
from infersan.invariants.model.tolerance import DRIFT, LIMIT, distance, errors

Replays = Mapping[Way, Replayed]
_ELSEWHERE = (
    "it does not recur from an empty cache, so it lay in the request's cache, or in its batch"
)


class Cause(NamedTuple):
    text: str
    is_in_graphs: bool = False


def of_mismatch(served: Readings, replays: Replays, noise: float) -> Cause | None:
    """None if the request was not run in enough ways."""
    readings = {way: each.readings for way, each in replays.items()}

    def differ(one: Readings | None, other: Readings | None) -> bool:
        return bool(one and other and np.median(errors(one, other)) > DRIFT * noise)

    if not (eager := readings.get("eager")):
        return None
    if differ(readings["prefill"], eager) and not differ(served, eager):
        return Cause(
            "the prefill's path: without graphs or compiled code, it gives what was served"
        )
    if differ(eager, readings.get("decode")):
        module = _first_jump(replays["eager"], replays["decode"], replays.get("jittered"), noise)
        return Cause(f"one execution path: eager decode and prefill first differ in {module}")
    if differ(readings.get("decode"), readings.get("graph")):
        return Cause("one execution path: a decode differs from the same one run eagerly", True)
    if differ(readings["prefill"], readings["rechunked"]):
        return Cause("the prefill's path: its result depends on where its chunks are cut")
    return Cause(_ELSEWHERE) if "decode" in replays else None


def _first_jump(
    prefill: Replayed, decode: Replayed, jittered: Replayed | None, noise: float
) -> str:
    """The first module to depart is to blame, though later ones depart further."""
    span = _span(prefill, decode)
    own = _apart(prefill, span, jittered, span) if jittered else {}
    for name, error in _apart(prefill, span, decode, slice(None)).items():
        if error > max(noise, LIMIT * own.get(name, 0)):
            return name
    return "no single module"


def by_module(replays: Replays) -> dict[str, float]:
    """How far an eager decode is from an eager prefill, if both were run."""
    prefill, decode = replays.get("eager"), replays.get("decode")
    if not (prefill and decode and prefill.readings and decode.readings):
        return {}
    return _apart(prefill, _span(prefill, decode), decode, slice(None))


def _span(prefill: Replayed, decode: Replayed) -> slice:
    assert prefill.readings and decode.readings
    first = decode.readings.start - prefill.readings.start
    return slice(first, first + len(decode.readings.projections))


def _apart(one: Replayed, rows: slice, other: Replayed, its: slice) -> dict[str, float]:
    return {
        name: float(np.median(distance(theirs[its], ours[rows]).max(axis=1)))
        for name, theirs in other.modules.items()
        if (ours := one.modules.get(name)) is not None and ours[rows].shape == theirs[its].shape
    }


def of_nan(replays: Replays) -> str:
    places: dict[Way, str] = {"search": "the model, on this input", "decode": "the decode path"}
    for way, where in places.items():
        if nan := way in replays and replays[way].nan:
            place = f"{nan.module}, at position {nan.position}"
            where = f"the weights: {nan.weight} is not finite" if nan.weight else where
            return f"{where}; the first NaN is in {place}"
    if any(each.readings is None for each in replays.values()):
        return "one execution path: it recurs only with graphs or compiled code"
    return _ELSEWHERE
