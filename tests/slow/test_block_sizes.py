"""A decode server whose blocks are twice the producer's."""

from functools import partial

import pytest

from infersan.trace.reader import read
from lab.engines import disaggregated
from lab.engines.disaggregated import Options
from lab.engines.versions import VLLM
from lab.scenarios import nixl_transfers as scenarios
from lab.trial import interventions

defective = pytest.mark.skipif(VLLM > (0, 31), reason="vLLM has corrected it")


def watch(folder, scenario, **env):
    env |= {"INFERSAN_DEEP": "1", "LAB_FAULT": "lab.kernels.layout:by_token"}
    with disaggregated.pair(folder, env=env, decode=Options(args=["--block-size=64"])) as pair:
        return pair.watch(scenario)


@defective
@pytest.mark.parametrize(
    ("length", "mode", "action"), [(110, "1", "reported"), (90, "contain", "recomputed")]
)
def test_blocks_that_are_joined_wrongly_are_named(tmp_path, length, mode, action):
    scenario = partial(scenarios.plain, name="joined", length=length)
    outcome, (violation,) = watch(tmp_path, scenario, INFERSAN=mode)
    assert outcome.is_right if mode == "contain" else outcome.is_wrong
    found = violation["invariant"], violation["action"], violation["fix"]
    assert found == ("transfer.content", action, "block-join")


def test_with_the_fix_where_it_is_needed_each_length_is_right_and_silent(tmp_path):
    def scenario(pair):
        return [scenarios.plain(pair, f"length-{n}", n).is_right for n in (20, 64, 90, 110)]

    run = watch(tmp_path, scenario, INFERSAN="1", INFERSAN_FIXES="block-join")
    assert run == ([True] * 4, [])
    joined = {"block-join": 4} if VLLM <= (0, 31) else {}
    assert interventions(read(tmp_path / "decode" / "trace")) == joined


@pytest.mark.skipif(VLLM > (0, 30), reason="seen in 0.30")
def test_a_load_that_is_shifted_against_a_local_hit_is_named(tmp_path):
    """Stock vLLM pairs the two lists from their ends, though the last block is only half filled."""

    def scenario(pair):
        question = scenarios.question_for("shifted", 150)
        pair.consumer.complete("warm", question[:70], 1)
        got = pair.ask("shifted", question, scenarios.TOKENS)
        return scenarios.judged(pair, "shifted", question, got)

    outcome, (violation,) = watch(tmp_path, scenario, INFERSAN="1", INFERSAN_FIXES="block-join")
    assert (outcome.is_wrong, violation["invariant"]) == (True, "transfer.geometry")
