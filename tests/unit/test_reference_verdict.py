"""The reference's verdict, on made-up errors."""

import numpy
import pytest

from infersan.reference.settings import Run, Scores
from infersan.reference.verdict import judge, ratio


@pytest.fixture
def passage():
    rng = numpy.random.default_rng(0)

    def make(tokens, error=1.0, rounding=0.03):
        exact = -rng.exponential(2, tokens)
        rounded = exact + rng.laplace(0, rounding, tokens)
        return exact + error * rng.laplace(0, 0.03, tokens), Scores(Run(exact), Run(rounded))

    return make


def judged(*passages):
    return judge(*zip(*passages, strict=True))


@pytest.mark.parametrize("lengths", [[32], [8] * 4, [8] * 40, [1] * 40, [500, 3]])
def test_rounding_alone_agrees(passage, lengths):
    assert {judged(*map(passage, lengths)).outcome for _ in range(100)} == {"agrees"}


def test_a_small_steady_error_shows_only_when_pooled(passage):
    passages = [passage(64, error=2.2) for _ in range(16)]
    assert judged(passages[0]).outcome == "agrees"
    assert judged(*passages).outcome == "differs"


def test_one_passage_that_is_far_off_is_named(passage):
    passages = [passage(32, error=30 if index == 7 else 1) for index in range(40)]
    judgement = judged(*passages)
    assert (judgement.outcome, judgement.worst, judgement.tokens) == ("differs", 7, 1280)
    assert judgement.ratio > judgement.limit


def test_a_change_of_expert_neither_fires_nor_hides_a_fault(passage):
    served, scores = passage(64)
    served[[3, 20, 41]] -= 20
    assert judged((served, scores)).outcome == "agrees"
    served, scores = passage(64, error=10)
    scores.rounded.logprobs[[3, 20, 41]] -= 20
    assert judged((served, scores)).outcome == "differs"


def test_float32_is_judged_against_a_floor(passage):
    assert judged(passage(64, error=0.01, rounding=0)).outcome == "agrees"
    assert judged(passage(64, error=1, rounding=0)).outcome == "differs"


def test_too_few_tokens_give_no_verdict(passage):
    assert judged(passage(10, error=100)).outcome == judge([], []).outcome == "unsure"


def test_served_logprobs_that_are_not_numbers_differ(passage):
    served, scores = passage(64)
    judgement = judged((served * numpy.nan, scores))
    assert judgement.outcome == "differs"
    assert numpy.isfinite(judgement.ratio)


def test_served_logprobs_must_match_the_scored_positions(passage):
    served, scores = passage(64)
    with pytest.raises(ValueError, match="1 logprobs were served"):
        ratio(served[:1], scores)
