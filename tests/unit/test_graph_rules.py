"""The graph rules on single events, in legitimate and broken pairs."""

import pytest

from infersan.events import Finding, Identity, StepHeader
from infersan.events.graphs import GraphKey, Replay, Routed
from infersan.events.reports import RankReport
from infersan.instrument.vllm.scheduler.graph_policy import GraphPolicy
from infersan.invariants.graph.batch import GraphBatch
from infersan.invariants.graph.invariance import GraphInvariance
from infersan.settings import Mode
from tests.unit.test_ledger import TEXT, Engine

VERIFY, MIXED = GraphKey(16, 4, 4, True, 1), GraphKey(16, 4, 16, False, 0)


@pytest.mark.parametrize(
    ("key", "counts", "rest", "fires"),
    [
        (VERIFY, [4, 4, 4], (1, 0, []), False),
        (VERIFY, [4, 1, 4], (1, 0, []), True),
        (VERIFY, [4] * 5, (1, 0, []), True),
        (VERIFY, [4, 4], (2, 0, []), True),
        (VERIFY, [4, 4], (0, 1, []), True),
        (VERIFY, [4, 4], (0, 0, ["seq_lens"]), True),
        (MIXED, [1, 14, 1], (0, 0, []), False),
        (MIXED, [1, 15, 1], (0, 0, []), True),
        (MIXED, [6, 6, 6], (0, 0, [], 16), False),
        (MIXED, [6, 6, 6], (0, 0, [], 17), True),
    ],
)
def test_a_graph_takes_only_its_own_class_of_batch(key, counts, rest, fires):
    replay = Replay(key, [str(row) for row in range(len(counts))], counts, *rest)
    assert bool(GraphBatch(lambda _: None).on_replay(replay)) == fires


def test_a_change_of_path_is_told_once_and_only_for_a_request_that_lived_through_it():
    rule = GraphInvariance(lambda _: None)
    steps = [("full", "a"), ("piecewise", "b"), ("eager", ""), ("full", "bc"), ("piecewise", "bc")]
    told = [[f.requests for f in rule.on_routed(Routed(path, list(rows)))] for path, rows in steps]
    assert told == [[], [], [], [["b"]], []]


def marks(policy, *admitted):
    header = StepHeader(Identity("run", "replica", 0, True), 1, dict.fromkeys(admitted, ""))
    policy.mark(header)
    return header.eager, header.shadow and header.unanimous


def test_a_step_runs_twice_only_while_every_rank_can():
    policy, seen = GraphPolicy(1.0), []
    for rank, ranks in [(0, 2), (1, 2), (0, 0)]:
        policy.hear(RankReport(rank, shadows=ranks))
        seen.append(marks(policy)[1])
    assert seen == [False, True, False]


@pytest.mark.parametrize(
    ("rule", "mode", "eager"),
    [
        ("graph.batch", Mode.CONTAIN, [False, True, False]),
        ("graph.addresses", Mode.CONTAIN, [True, True, True]),
        ("graph.addresses", Mode.REPORT, [False, False, False]),
    ],
)
def test_containment_does_without_graphs_for_as_long_as_the_fault_lasts(
    tmp_path, rule, mode, eager
):
    engine, policy = Engine(tmp_path, mode=mode), GraphPolicy(0.0)
    engine.send(("victim", TEXT, 0, [1, 2, 3]), granted=[1, 2, 3])
    engine.back(report := RankReport(0, [Finding(rule, ["victim"], "", "", "")]), victim=[10])
    policy.hear(report)
    for name, requests in engine.actions.ordered:
        assert name == "avoid_graphs"
        policy.avoid(requests)
    assert [marks(policy, name)[0] for name in ("other", "victim", "victim")] == eager


def test_no_rank_is_told_to_do_without_graphs_while_one_would_not_hear_it():
    policy = GraphPolicy(0.0, workers=2)
    policy.hear(RankReport(0))
    policy.avoid(None)
    assert not marks(policy)[0]
    policy.hear(RankReport(1))
    assert marks(policy)[0]
