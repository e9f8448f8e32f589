"""The device rules on short event sequences, in passing and failing pairs."""

import pytest

from infersan.events.device import (
    Addressing,
    Dangling,
    Disallowed,
    Entry,
    Foreign,
    Look,
    NonFinite,
    Row,
    Unsaved,
    Write,
)
from infersan.invariants.device.finite import DeviceFinite
from infersan.invariants.device.indices import DeviceIndices
from infersan.invariants.device.inputs import DeviceInputs
from infersan.invariants.device.slots import DeviceSlots
from infersan.invariants.sampler.choice import SamplerChoice

SIZE, NULL = 4, 0


class Worker:
    """Builds every event. Its batch: "a" computes positions 5-6 in blocks 1 and 2, and "b"
    position 3 in block 7. Tokens from the fourth on are padding."""

    def __init__(self, rule):
        self.rule = rule(lambda _: None)
        self.rows = [
            Row("a", "a", 0, 2, 5, 0, [[1, 2]], 1),
            Row("b", "b", 2, 1, 3, 0, [[7]], 2),
        ]

    def sees(self, kind, *fields, step=1, late=False, excused=()):
        return self.rule.check(kind(Look(step, self.rows, late, excused), *fields))

    def addresses(self, *writes, positions=None, lengths=None, ends=None, **when):
        fields = positions or {}, lengths or {}, ends or {}, [*writes], 64, NULL
        return self.sees(Addressing, *fields, **when)


def write(token, position, block, offset, kind="cache"):
    return Write(0, SIZE, token, position, block * SIZE + offset, kind)


def told(findings):
    return [(finding.severity, finding.requests, finding.spoiled) for finding in findings]


@pytest.mark.parametrize(
    ("made", "found"),
    [
        (write(1, 6, 2, 2), []),
        (write(1, 6, 2, 3), [("corruption", ["a"], [])]),
        (write(1, 6, 7, 2), [("corruption", ["a"], [7])]),
        (write(1, 6, 1, 2), [("corruption", ["a"], [1])]),  # others may share its prefix
        (write(1, 6, 0, -1), [("corruption", ["a"], [])]),
        (write(2, 4, 9, 0), []),  # past its table, which is for the kv rules to say
    ],
)
def test_a_token_writes_the_slot_of_its_own_position(made, found):
    assert told(Worker(DeviceSlots).addresses(made)) == found


@pytest.mark.parametrize(
    ("made", "found"),
    [
        (write(3, None, NULL, 1), ("hazard", ["a", "b"], [])),
        (write(3, None, 7, 1), ("corruption", [], [7])),
        (write(3, None, 7, 1, "draft"), ("hazard", ["a", "b"], [])),
        (write(3, None, 7, 0, "state"), ("corruption", [], [7])),
    ],
)
def test_padding_corrupts_only_where_it_writes_a_block_that_counts(made, found):
    assert told(Worker(DeviceSlots).addresses(made)) == [found]


@pytest.mark.parametrize(
    ("seen", "found"),
    [
        ({}, []),
        ({"positions": {2: (3, 9)}}, [("corruption", ["b"], [])]),
        ({"lengths": {0: 6}}, [("corruption", ["a"], [])]),
        ({"lengths": {2: 99}}, [("hazard", ["a", "b"], [])]),
        ({"ends": {0: 1}}, [("corruption", ["a", "b"], [])]),
    ],
)
def test_a_wrong_extent_names_the_rows_that_it_touches(seen, found):
    assert told(Worker(DeviceSlots).addresses(**seen)) == found


def test_a_hazard_of_padding_is_not_repeated_at_every_step():
    worker = Worker(DeviceSlots)
    found = [worker.addresses(write(3, None, NULL, 1), step=step) for step in (1, 2, 20_000)]
    assert [*map(len, found)] == [1, 0, 1]


def test_a_request_is_named_again_only_when_it_overwrites_another_block():
    worker = Worker(DeviceSlots)
    found = [worker.addresses(write(1, 6, block, 2)) for block in (7, 7, 8)]
    assert [*map(len, found)] == [1, 0, 1]


@pytest.mark.parametrize(("late", "step", "starts"), [(False, 0, None), (True, 5, {"b": 3})])
def test_a_late_finding_says_where_its_requests_were(late, step, starts):
    (finding,) = Worker(DeviceSlots).sees(Unsaved, [1], step=5, late=late)
    assert (finding.requests, finding.step, finding.starts) == (["b"], step, starts)


@pytest.mark.parametrize(
    ("excused", "rows", "by_row", "named"),
    [
        (["a"], [0], True, []),
        (["a"], [0, 1], True, [["b"]]),
        ([], [0], True, [["a"]]),
        (["a"], [0, 1], False, []),
        ([], [0, 1], False, [["a", "b"]]),
    ],
)
def test_logits_may_be_nan_only_in_a_step_whose_own_input_was(excused, rows, by_row, named):
    worker = Worker(DeviceFinite)
    assert [f.requests for f in worker.sees(NonFinite, rows, by_row, excused=excused)] == named


def test_an_index_out_of_range_names_its_tokens_request_once():
    worker = Worker(DeviceIndices)
    (finding,) = worker.sees(Dangling, {1: (6, 3)}, 2)
    assert (finding.requests, finding.actual) == (["a"], "index 3")
    assert finding.expected == "-1 or an index below 3 at position 6"
    assert worker.sees(Dangling, {0: (5, 9)}, 2) == []
    assert [f.requests for f in worker.sees(Dangling, {2: (3, 9)}, 2)] == [["b"]]


@pytest.mark.parametrize(
    ("seen", "found"),
    [
        (({}, [Entry(0, 1, 0, 1, 2)], {}, {}), []),  # its seat had already gone to another
        (({}, [Entry(0, 2, 0, 3, 5)], {}, {}), []),  # the second half of block 2
        (({}, [Entry(0, 1, 1, 1, 9)], {}, {}), []),  # past its table
        (({}, [Entry(0, 1, 0, 0, 7)], {}, {}), [("a", 'block 7, which request "b" holds')]),
        (({}, [Entry(0, 2, 0, 3, 4)], {}, {}), [("a", 'block 2, which request "a" holds')]),
        (({2: 3}, [], {}, {}), [("b", "another")]),
        (({}, [], {0: 4}, {}), [("a", "4 tokens")]),
        (({}, [], {}, {1: 1}), [("b", 'those of token 1 of the row of request "a"')]),
        (({}, [], {}, {1: 3}), [("b", "those of padding")]),
    ],
)
def test_a_row_reads_only_what_is_its_own(seen, found):
    assert [(*f.requests, f.actual) for f in Worker(DeviceInputs).sees(Foreign, *seen)] == found


def test_a_wrong_choice_is_named_once_and_leaves_the_cache_sound():
    worker = Worker(SamplerChoice)
    (finding,) = worker.sees(Disallowed, {1: ("top-p", 1999)})
    assert (finding.requests, finding.taints) == (["b"], False)
    assert "rank 2,000" in finding.actual
    assert worker.sees(Disallowed, {1: ("top-p", 7)}) == []
