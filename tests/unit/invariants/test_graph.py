"""graph.addresses and graph.shadow on single events. The others are in `test_graph_rules`."""

import pytest

from infersan.events.graphs import Moved, Shadowed
from infersan.invariants.graph.addresses import GraphAddresses
from infersan.invariants.graph.shadow import GraphShadow


def test_every_tensor_that_has_left_a_graphs_memory_is_named():
    moved = Moved(["a"], {"embed": "freed", "head": "moved"})
    (finding,) = GraphAddresses(lambda _: None).check(moved)
    assert finding.message.endswith('"embed", which has since been freed')
    assert (finding.requests, finding.details) == (["a"], ['also "head"'])


@pytest.mark.parametrize(
    ("distances", "tolerance", "named"),
    [([0.0, 0.01], 0.01, []), ([0.0, 0.02], 0.01, ["b"]), ([0, 0], 0, []), ([1e-9, 0], 0, ["a"])],
)
def test_only_rows_beyond_the_tolerance_are_named(distances, tolerance, named):
    findings = GraphShadow(lambda _: None).check(Shadowed("full", ["a", "b"], distances, tolerance))
    assert [request for finding in findings for request in finding.requests] == named
