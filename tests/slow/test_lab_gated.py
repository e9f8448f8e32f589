"""GDN and linear attention with infersan off: right when healthy, wrong where vLLM is."""

from functools import partial

import pytest

from lab.engines.versions import VLLM
from lab.isolate import isolated
from lab.scenarios import gated_layers


def run(runner, scenario, *args, **options):
    return isolated(partial(scenario, *args, **options), env={"INFERSAN": "0", **runner.env})


def speculate(runner, scenario, *args, kind="gdn"):
    if not runner.has_ngram:
        pytest.skip("this release has ngram speculation on the V1 runner only")
    return run(runner, scenario, kind, *args, async_scheduling=runner.name != "v1")


@pytest.mark.parametrize("kind", ["gdn", "linear"])
def test_a_fresh_row_is_right_on_an_unused_slot(runner, kind):
    outcome = run(runner, gated_layers.fresh_row, kind, recycled=False)
    assert outcome.tokens == outcome.oracle


@pytest.mark.parametrize("length", [1, 3], ids=["short-prompt", "spent-budget"])
@pytest.mark.parametrize("kind", ["gdn", "linear"])
def test_a_fresh_row_inherits_a_recycled_slot_until_fixed(runner, kind, length):
    outcome = run(runner, gated_layers.fresh_row, kind, length)
    assert (outcome.tokens == outcome.oracle) == (kind == "gdn" and VLLM >= (0, 32))


def test_only_a_one_token_prompt_goes_wrong_beside_speculation(runner):
    longer = speculate(runner, gated_layers.padded_prompt, 5)
    assert longer.tokens == longer.oracle
    padded = speculate(runner, gated_layers.padded_prompt, 1)
    assert padded.tokens != padded.oracle


def test_the_v1_runner_loses_an_accepted_draft_when_drafts_run_out(runner):
    outcome = speculate(runner, gated_layers.drafts_run_out)
    assert outcome.tokens[:3] == outcome.oracle[:3]
    assert (outcome.tokens == outcome.oracle) == (runner.name == "v2")


def test_linear_attention_goes_wrong_under_speculation(runner):
    outcome = speculate(runner, gated_layers.drafts_run_out, kind="linear")
    assert outcome.tokens[:3] == outcome.oracle[:3]
    assert outcome.tokens != outcome.oracle
