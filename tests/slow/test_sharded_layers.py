"""collective.agreement on a tensor-parallel layer whose ranks are given different tokens."""

import pytest

from lab.engines import hosts
from lab.engines.versions import VLLM
from lab.scorecard import plays
from lab.scorecard.on_vllm import ranks


@pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle())
@pytest.mark.skipif(VLLM < (0, 35), reason="the case is written for the newest release")
def test_a_split_layer_that_is_given_shards_is_named():
    (case,) = (case for case in ranks.CASES if case.play is ranks.shards_summed)
    played = plays.play(case, "1", defective=True)
    assert played.seen.wrong and not played.errors
    assert played.violations[0].invariant == "collective.agreement"
    assert "shared_experts.gate_up_proj" in played.violations[0].message
