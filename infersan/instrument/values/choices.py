"""Turns a request's sampling settings into what its choices are judged by."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from infersan.events import RequestId, Sampling, Tokens
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.values.edits import Biases, Edits, Loader
from infersan.instrument.values.limits import Limits, Thinking

_EDITS_BYTES = 32 << 20
_TURN_STEPS = 8
_HUGE = 1e30  # and yet a float32
_ANY_RANK = 0x7FFF_FFFF
_LARGEST_BIAS = 100  # of OpenAI's API. A larger one might pass for a fault of the logits


class Rules(NamedTuple):
    settings: tuple[float, ...]  # a `RECORD` from its third field on
    limits: Limits | None = None
    is_counted: bool = True  # the device judges its choices by all of its settings


def _lenient(flags: int, limits: Limits | None = None) -> Rules:
    return Rules((-1, flags, _ANY_RANK, 0, 1.0, 1.0, _HUGE, 1.0, 0.0, 0.0), limits, False)


UNJUDGED = _lenient(0)


@dataclass(slots=True)
class _Claim:
    """Of a request that changes its logits, to a row of `Kept.edits`."""

    edits: Edits
    settings: tuple[float, ...]  # those after the seat
    waiting: Rules  # while it has no row. They are counted if `Biases` does a row's work
    seat: int = -1
    had_turn: int = 0  # the step in which its last one ended

    @property
    def rules(self) -> Rules:
        if self.seat < 0:
            return self.waiting
        return Rules((self.seat, *self.settings), self.waiting.limits)


class Judging:
    """If more requests need a row of `Kept.edits` than there are, they take turns."""

    def __init__(
        self,
        shape: at.Shape,
        kept: at.Kept,
        thinking: Thinking | None,
        gap: Callable[[str], None],
    ) -> None:
        self._shape, self._thinking, self._gap = shape, thinking, gap
        self._size = min(shape.seats, _EDITS_BYTES // (8 * shape.vocabulary) or 1)
        self._free = [*range(self._size)]
        self._loader = Loader(shape, kept, self._size)
        self._claims: dict[RequestId, _Claim] = {}
        self._unloaded: dict[int, Edits] = {}  # by seat
        self._step = 0
        self._batch: Sequence[RequestId] | None = None  # that the next two are for
        self._histories: list[tuple[int, Tokens]] = []
        self._biases: Biases | None = None

    def has_claim(self, request: RequestId) -> bool:
        return request in self._claims

    def release(self, request: RequestId) -> None:
        if claim := self._claims.pop(request, None):
            self._vacate(claim)

    def rules(
        self, request: RequestId, sampling: Sampling | None, tokens: Tokens | None, prompt: int
    ) -> Rules:
        """`tokens` has the `prompt` tokens of its prompt, and then those sampled so far."""
        if not sampling or tokens is None or max(sampling.temperature, *sampling.penalties) > _HUGE:
            self._gap("requests that are told their tokens, or whose settings are not known")
            return UNJUDGED
        flags = at.JUDGED + at.HAS_GRAMMAR * sampling.has_grammar
        flags += at.SUBTRACTS_FIRST * sampling.subtracts_first
        temperature, top_k, top_p = sampling.temperature, sampling.top_k, sampling.top_p
        if not temperature:
            temperature, top_k, top_p, reach = 1.0, 1, 1.0, math.inf
        else:
            top_k = top_k if 0 < top_k < self._shape.vocabulary else _ANY_RANK
            reach = -temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
        until = min(prompt + sampling.min_tokens, 0x7FFF_FFFF)
        settings = flags, top_k, until, temperature, top_p, min(reach, _HUGE), *sampling.penalties
        has_penalties = sampling.penalties != (1, 0, 0)
        if not (sampling.is_limited or sampling.bias or has_penalties):
            return Rules((-1, *settings))

        if sampling.is_limited or -math.inf in sampling.bias.values():
            waiting = _lenient(0, Limits(sampling, tokens, prompt, self._thinking))
        elif not all(abs(added) <= _LARGEST_BIAS for added in sampling.bias.values()):
            waiting = UNJUDGED
        else:  # no penalty lifts a token that a grammar has masked
            waiting = _lenient(flags) if has_penalties else Rules((-1, *settings))
        forced = self._thinking.forced if self._thinking and sampling.budget is not None else []
        edits = Edits(sampling, tokens, prompt, forced, self._shape.vocabulary)
        claim = self._claims[request] = _Claim(edits, settings, waiting)
        if self._free:
            self._seat(claim)
        elif not waiting.is_counted:
            self._gap(f"requests with penalties or masks between turns of {self._size} at a time")
        return claim.rules

    def take_turns(self, prefilling: Collection[RequestId]) -> dict[RequestId, Rules]:
        """Call in each step, after its admissions. Returns the rules that change."""
        self._step += 1
        changed = {}
        if self._step % _TURN_STEPS == 0 and len(self._claims) > self._size - len(self._free):
            changed = self._rotate(prefilling)
        if self._unloaded:
            self._loader.load(self._unloaded)
            self._unloaded = {}
        return changed

    def _rotate(self, prefilling: Collection[RequestId]) -> dict[RequestId, Rules]:
        """Those that have never had a turn come first, and then those whose last is longest ago."""
        claims = self._claims
        needy = [request for request, claim in claims.items() if not claim.waiting.is_counted]
        if all(claims[request].seat >= 0 for request in needy):
            return {}
        for request in needy:
            if claims[request].seat >= 0 and request not in prefilling:
                claims[request].had_turn = self._step
        needy.sort(key=lambda request: (request in prefilling, claims[request].had_turn))
        due = dict.fromkeys(needy[: self._size])
        leaving = [r for r, claim in claims.items() if claim.seat >= 0 and r not in due]
        coming = [request for request in due if claims[request].seat < 0]
        for request in leaving:
            self._vacate(claims[request])
        for request in coming:
            self._seat(claims[request])
        return {request: claims[request].rules for request in leaving + coming}

    def _seat(self, claim: _Claim) -> None:
        claim.seat, self._batch = self._free.pop(), None
        self._unloaded[claim.seat] = claim.edits

    def _vacate(self, claim: _Claim) -> None:
        if claim.seat >= 0:
            self._free.append(claim.seat)
            self._unloaded.pop(claim.seat, None)
        claim.seat, self._batch = -1, None

    def launching(
        self,
        page: at.Page,
        receipt: tuple[int, int],
        requests: Sequence[RequestId],
        edges: Any,
        logits: Any,
        choices: at.Choices | None,
    ) -> tuple[Any, at.Choices | None]:
        """Returns what the check is to be given. `requests` is a new list whenever it differs."""
        if requests is not self._batch:
            self._follow(requests)
        self._loader.launching(page, receipt, edges, self._histories if choices else ())
        if choices and self._biases:
            return self._biases.add(logits, choices, edges)
        return logits, choices

    def _follow(self, requests: Sequence[RequestId]) -> None:
        self._batch, self._histories, biased = requests, [], []
        for row, claim in enumerate(map(self._claims.get, requests) if self._claims else ()):
            if claim and claim.edits.sampled is not None:
                self._histories.append((row, claim.edits.sampled))
            elif claim and claim.seat < 0 and claim.waiting.is_counted:
                biased.append((row, claim.edits))
        self._biases = Biases(self._shape, biased) if biased else None
