"""Seeded traffic through the real scheduler. To replay a seed that a failure names:

scripts/engine vllm-0.36 python -m lab.scenarios.traffic --mode MODE --seeds SEED:SEED+1
"""

from lab.engines.versions import VLLM
from lab.scenarios import traffic

SITUATIONS = [
    "preemptions",
    "hits",
    "same-step hits",
    "accepted drafts",
    "rejected drafts",
    "window frees",
    "block copies",
    "follow-ups",
    "aborts",
    "reused ids",
    "stop tokens",
    "session turns",
    "cache resets",
    "pauses",
    *(["checkpoint hits"] if VLLM >= (0, 36) else []),
]
RULES = ["kv.written", "kv.identity", "kv.ownership", "spec.rollback"]
CONTENDED_SEEDS = range(60)


def test_a_sound_engine_gives_right_answers_and_no_alarm():
    result = traffic.check("fixed", range(100))

    assert not result.problems, "\n".join(result.problems)
    assert [name for name in SITUATIONS if result.seen[name] < 20] == []
    assert [rule for rule in RULES if result.checks[rule] < 100] == []


def test_every_wrong_answer_is_named_in_a_violation():
    result = traffic.check("report", CONTENDED_SEEDS)

    assert not result.problems, "\n".join(result.problems)
    assert result.seen["wrong"] >= 3


def test_containment_lets_no_wrong_answer_finish():
    result = traffic.check("contain", CONTENDED_SEEDS)

    assert not result.problems, "\n".join(result.problems)
    assert result.seen["violations"] >= 3
    assert result.seen["failed"] < result.seen["violations"], "recomputing should heal most"
