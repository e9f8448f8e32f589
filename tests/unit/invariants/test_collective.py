"""collective.agreement on single events. The others are in `test_collectives`."""

import numpy as np
import pytest

from infersan.events.collectives import Fingerprint, Fingerprints
from infersan.invariants.collective.agreement import CollectiveAgreement


def blamed(*values, unchanged=None):
    """One projection of one row on each rank."""
    ranks = {
        rank: [Fingerprint("k", "a sum", 1e-3, np.float32([[1, value]]), rank == unchanged)]
        for rank, value in enumerate(values)
    }
    findings = CollectiveAgreement(lambda _: None).check(Fingerprints(ranks, ["a"]))
    return [finding.ranks for finding in findings]


@pytest.mark.parametrize(
    ("values", "ranks"),
    [
        ((0.5, 0.5001, 0.5), []),
        ((0.5, 0.6, 0.5), [[1]]),
        ((0.5, 0.6), [[0, 1]]),
        ((np.nan, np.nan, np.nan), []),
        ((0.5, 0.5, np.nan), [[2]]),
    ],
)
def test_the_minority_is_blamed_for_more_than_rounding(values, ranks):
    assert blamed(*values) == ranks


def test_of_two_ranks_the_one_that_kept_its_partial_sum_is_blamed():
    assert blamed(0.5, 0.5, unchanged=1) == []
    assert blamed(0.5, 0.6, unchanged=1) == [[1]]
