"""How far two runs of the same tokens are apart, and how much of that rounding may explain.

The yardstick is never taken from what was served. It starts at a floor for the model's types, and
rises, up to a cap, to what this engine's own prefills differ by.
"""

from statistics import median
from typing import Any, NamedTuple

import numpy as np

from infersan.events.replay import NewAuditor, Readings

# In multiples of the noise: for one request's window, for a path's requests, and for one token.
LIMIT, DRIFT, SPIKE = 4.0, 2.0, 64.0
WINDOW, LEAST_TOKENS = 16, 8
_NATS = 10.0  # of a logprob, which weigh as much as a hidden state's whole length
_UNRELATED = 2.0  # the error where one side is not finite
_SAMPLES = 4
_FLOORS = {"float32": 2e-4, "float16": 2e-3, "bfloat16": 0.012}
_COARSE_FLOOR = 0.04
_CAP_OVER_FLOOR, _HIGHEST_CAP = 4.0, 0.15
_MOST_EXCUSED = 8.0  # of the cap: no model's rounding is noisier


class Suspicion(NamedTuple):
    tokens: list[int]  # indices into the readings
    limit: float  # one of the three multiples
    path: str = ""  # that drifts


def errors(ours: Readings, theirs: Readings) -> Any:
    """For each position of `theirs`, which may cover only a part of `ours`."""
    span = slice(first := theirs.start - ours.start, first + len(theirs.projections))
    apart = distance(ours.projections[span], theirs.projections)
    if ours.logprobs is None or theirs.logprobs is None:
        return apart
    with np.errstate(invalid="ignore"):
        nats = np.abs(ours.logprobs[span] - theirs.logprobs)
    nats[ours.logprobs[span] == theirs.logprobs] = 0  # as for a masked token
    return np.maximum(apart, np.fmin(nats / _NATS, _UNRELATED))


def distance(ours: Any, theirs: Any) -> Any:
    """Relative to the length of `theirs`, along the last axis."""
    with np.errstate(all="ignore"):
        apart = np.linalg.norm(ours - theirs, axis=-1) / (np.linalg.norm(theirs, axis=-1) + 1e-30)
    return np.fmin(apart, _UNRELATED)


def worst_window(apart: Any) -> list[int]:
    """By its median, since another choice of experts can move single tokens by any amount."""
    width = min(WINDOW, len(apart))
    medians = np.median(np.lib.stride_tricks.sliding_window_view(apart, width), axis=1)
    return [*range(first := int(medians.argmax()), first + width)]


class Tolerance:
    def __init__(self, model: NewAuditor) -> None:
        floor = _FLOORS[model.dtype]
        self.noise = floor = max(floor, _COARSE_FLOOR * model.is_coarse)
        self.cap = min(floor * _CAP_OVER_FLOOR * (1 + model.has_choices), _HIGHEST_CAP)
        self._has_spikes = model.has_choices or model.is_coarse
        self._samples: dict[str, list[float]] = {"rechunked": [], "jittered": []}

    @property
    def wants_sample(self) -> bool:
        return len(self._samples["rechunked"]) < _SAMPLES

    def calibrate(self, way: str, apart: Any) -> None:
        """`apart` is between two replays. The first few of each way count, and then none."""
        if len(samples := self._samples[way]) < _SAMPLES:
            samples.append(float(np.median(apart)))
            if len(samples) == _SAMPLES:
                self.noise = max(self.noise, min(median(samples), self.cap))

    def suspect(self, apart: Any) -> Suspicion | None:
        """Of one request, taken alone."""
        window = worst_window(apart)
        if len(window) >= LEAST_TOKENS and np.median(apart[window]) > LIMIT * self.noise:
            return Suspicion(window, LIMIT)
        if apart.max() > SPIKE * self.noise and not self._has_spikes:
            return Suspicion([int(apart.argmax())], SPIKE)
        return None

    def exceeds(self, error: float, limit: float, own_noise: float) -> bool:
        """`own_noise` is what a rounding error does to the same tokens."""
        if error < DRIFT * own_noise <= DRIFT * _MOST_EXCUSED * self.cap:
            return False
        return error > limit * max(self.noise, min(own_noise, self.cap))
