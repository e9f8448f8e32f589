"""The lab's Mamba-family layers agree with transformers, and its faults change their tokens."""

import pytest

from lab import models
from lab.engines import driver
from lab.faults import fired
from lab.isolate import isolated
from lab.scenarios import recurrent_state as scenarios

OFF = {"INFERSAN": "0"}
SPECULATING = scenarios.short_prompt, scenarios.partial_acceptance


def needs_ngram(runner):
    if not runner.has_ngram:
        pytest.skip("this release has ngram speculation on the V1 runner only")


@pytest.mark.parametrize(("kind", "caching"), [("hybrid", False), ("shortconv", True)])
def test_partly_accepted_drafts_match_transformers(runner, kind, caching):
    needs_ngram(runner)
    model, job = models.tiny(kind), scenarios.guessable("job", 0, 24, 16)

    def scenario():
        options = {"enable_prefix_caching": caching, "disable_log_stats": False}
        llm = driver.start(model, **scenarios.SPECULATION, **options)
        result = driver.run(llm, [job])["job"]
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        return result.tokens, next(m.values for m in llm.get_metrics() if m.name == name)

    tokens, accepted_by_position = isolated(scenario, env=OFF | runner.env)
    assert tokens == scenarios.expected(model, job)
    assert accepted_by_position[0] > accepted_by_position[-1]


@pytest.mark.parametrize(
    ("fault", "scenario", "kind"),
    [
        ("fresh_row_as_decode", scenarios.one_token_budget, "mamba1"),
        ("fresh_row_as_decode", scenarios.one_token_budget, "shortconv"),
        ("short_prompt_as_decode", scenarios.short_prompt, "hybrid"),
        ("wrong_state_column", scenarios.partial_acceptance, "hybrid"),
        ("foreign_state_slot", scenarios.two_decodes, "mamba2"),
        ("lost_initial_state", scenarios.chunked_prompt, "mamba2"),
        ("misaligned_checkpoint", scenarios.shared_checkpoint, "mamba2"),
    ],
)
def test_a_fault_turns_right_tokens_wrong(runner, fault, scenario, kind):
    if kind not in models.KINDS:
        pytest.skip("this release has no Mamba1 layer")
    if scenario in SPECULATING:
        needs_ngram(runner)
    healthy = isolated(scenario, kind, env=OFF | runner.env)
    env = OFF | runner.env | {"LAB_FAULT": f"lab.faults.recurrent:{fault}"}
    faulty, strikes = isolated(lambda: (scenario(kind), fired[fault]), env=env)
    assert healthy.tokens == healthy.oracle
    assert strikes > 0
    assert faulty.tokens != faulty.oracle
