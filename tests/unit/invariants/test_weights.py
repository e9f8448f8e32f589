"""weights.restored on single events."""

import pytest

from infersan.events.weights import Woken
from infersan.invariants.weights.restored import WeightsRestored


@pytest.mark.parametrize("blank", [[], ["rotary.cos_sin_cache"]])
def test_a_tensor_that_is_blank_after_a_sleep_fails_the_steps_requests(blank):
    counts = []
    findings = WeightsRestored(counts.append).check(Woken(["a", "b"], 12, blank))
    assert counts == [12]
    assert [(f.requests, f.remedy) for f in findings] == [(["a", "b"], "fail")] * len(blank)
    assert all(blank[0] in finding.message for finding in findings)
