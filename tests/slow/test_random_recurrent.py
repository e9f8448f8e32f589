"""Seeded traffic on real recurrent layers under speculation, which the stand-in model lacks."""

import random

import pytest

from lab import models
from lab.engines import driver
from lab.engines.versions import VLLM
from lab.models import drafters
from lab.scenarios import recurrent_state as traffic
from lab.trial import trial

CHUNK = 32


def jobs(seed):
    """Prompts that end in a chunk as short as a row with drafts, and answers that repeat."""
    draw = random.Random(seed)
    return [
        traffic.guessable(f"job-{n}", n, CHUNK + tail, draw.randint(6, 12), draw.randint(0, 2))
        for n, tail in enumerate(draw.sample(range(1, traffic.DRAFTS + 3), 4))
    ]


@pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("kind", ["linear", "gdn", "hybrid"])
def test_with_every_fix_the_answers_are_right_and_no_rule_fires(kind, cached, runner):
    if not runner.has_ngram:
        pytest.skip("not on this runner")

    def scenario():
        model, sent = models.tiny(kind), jobs(f"{kind} {cached}")
        right = {job.name: traffic.expected(model, job) for job in sent}
        llm = driver.start(
            model,
            speculative_config=driver.ngram(traffic.DRAFTS) | {"prompt_lookup_min": 2},
            long_prefill_token_threshold=CHUNK,
            enable_prefix_caching=cached,
        )
        return {name: result.tokens for name, result in driver.run(llm, sent).items()}, right

    run = trial(scenario, "1", {**runner.env, "INFERSAN_FIXES": "auto"})
    tokens, right = run.value
    assert (tokens, run.violations) == (right, [])
    assert run.report["checks"]["spec.rollback"] > 0


@pytest.mark.skipif(VLLM >= (0, 34), reason="it has no V1 runner")
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_come_and_go_beside_a_draft_model_keep_their_counts(seed, tmp_path):
    def scenario():
        model, draw = models.tiny("hybrid"), random.Random(seed)
        sent = [
            traffic.guessable(f"job-{n}", 8 * seed + n, 6, draw.randint(2, 16), draw.randint(0, 3))
            for n in range(8)
        ]
        right = {job.name: traffic.expected(model, job) for job in sent}
        speculation = drafters.draft_model(tmp_path, 2)
        llm = driver.start(model, async_scheduling=True, speculative_config=speculation)
        return {name: result.tokens for name, result in driver.run(llm, sent).items()}, right

    run = trial(scenario, "1", {"VLLM_USE_V2_MODEL_RUNNER": "0", "INFERSAN_FIXES": "auto"})
    tokens, right = run.value
    assert (tokens, run.violations) == (right, [])
    assert run.report["checks"]["spec.rollback"] > 0
