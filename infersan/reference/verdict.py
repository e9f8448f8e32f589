"""Judges served logprobs by their error, in units of the error that rounding explains."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy
from numpy.typing import NDArray

from infersan.reference.settings import Scores

MIN_TOKENS = 32
# In nats. A float32 server has no rounding to measure, but its kernels may use TF32.
_FLOOR = 2e-3
# A change of expert moves single tokens by many nats, so the largest errors are capped.
_CAP_QUANTILE = 0.9
_POOLED_LIMIT = 1.6
_PASSAGE_LIMIT = 3.0
_MIN_PASSAGE_TOKENS = 8
_SPREAD = 5.0


class Judgement(msgspec.Struct):
    """`ratio` and `limit` are the pool's, unless only a single passage differs."""

    outcome: Literal["agrees", "differs", "unsure"]
    ratio: float
    limit: float
    tokens: int
    worst: int  # the index of the passage that is furthest off for its length


def ratio(served: NDArray[Any], scores: Scores) -> float:
    """The served logprobs' error over the yardstick's. A healthy server gives about 1."""
    return _ratio(*_errors(served, scores))


def judge(served: Sequence[NDArray[Any]], scores: Sequence[Scores]) -> Judgement:
    """Pools the passages, so that a small steady error shows, and also judges each alone."""
    passages = [_errors(*pair) for pair in zip(served, scores, strict=True)]
    tokens = sum(len(error) for error, _ in passages)
    if not tokens:
        return Judgement("unsure", 0.0, _POOLED_LIMIT, 0, 0)
    errors, yardsticks = (numpy.concatenate(side) for side in zip(*passages, strict=True))
    pooled, limit = _ratio(errors, yardsticks), _limit(_POOLED_LIMIT, yardsticks)
    # A short passage's own yardstick can be small by chance.
    least = _size(yardsticks)
    alone = [
        (_ratio(error, yardstick, least), _limit(_PASSAGE_LIMIT, yardstick))
        for error, yardstick in passages
    ]
    judged = [i for i, (error, _) in enumerate(passages) if len(error) >= _MIN_PASSAGE_TOKENS]
    worst = max(judged or range(len(alone)), key=lambda i: alone[i][0] / alone[i][1])
    if tokens < MIN_TOKENS:
        return Judgement("unsure", pooled, limit, tokens, worst)
    if pooled > limit:
        return Judgement("differs", pooled, limit, tokens, worst)
    if judged and alone[worst][0] > alone[worst][1]:
        return Judgement("differs", *alone[worst], tokens, worst)
    return Judgement("agrees", pooled, limit, tokens, worst)


def _errors(served: NDArray[Any], scores: Scores) -> tuple[NDArray[Any], NDArray[Any]]:
    exact = scores.exact.logprobs.astype(numpy.float64)
    if numpy.shape(served) != exact.shape:
        raise ValueError(f"{numpy.size(served)} logprobs were served, and {len(exact)} scored")
    # What is not a number is as wrong as can be, but has to stay printable as JSON.
    error = numpy.nan_to_num(numpy.abs(served - exact), nan=1e4, posinf=1e4)
    return error, numpy.abs(scores.rounded.logprobs - exact)


def _ratio(error: NDArray[Any], yardstick: NDArray[Any], least: float = 0.0) -> float:
    return _size(error) / max(_size(yardstick), least, _FLOOR)


def _size(errors: NDArray[Any]) -> float:
    return float(_capped(errors).mean()) if len(errors) else 0.0


def _capped(errors: NDArray[Any]) -> NDArray[Any]:
    return errors.clip(max=numpy.quantile(errors, _CAP_QUANTILE, method="lower"))


def _limit(base: float, yardstick: NDArray[Any]) -> float:
    """The logarithm of a healthy ratio scatters as one over the root of the number of tokens.

    A token that the model is sure of has no error to speak of, so this takes Kish's effective
    number, to which such a token adds little.
    """
    weights = _capped(yardstick) + _FLOOR if len(yardstick) else numpy.ones(1)
    tokens = weights.sum() ** 2 / (weights**2).sum()
    return base * math.exp(_SPREAD / math.sqrt(tokens))
