"""A worker's step.inputs, and step.progress, on short event sequences in passing and failing
pairs. The scheduler's half of step.inputs is in `test_ledger`."""

from array import array

import pytest

from infersan.events import (
    Identity,
    NewRequest,
    Origin,
    Pending,
    Poll,
    Prepared,
    Slot,
    StepHeader,
    WorkerSchedule,
)
from infersan.events.adapters import Route, Routing
from infersan.events.drafters import Drafting
from infersan.invariants.collective.stall import LONGEST_EXCUSE
from infersan.invariants.shadow.transit import Overdue, Transit
from infersan.invariants.step.inputs import StepInputs
from infersan.invariants.step.progress import StepProgress

STATE = {"adapter": 0, "temperature": 0.5, "prompt": 1234, "allowed tokens": 77}
LIMIT = 8


class Worker:
    """Builds the events of a worker with blocks of four tokens. It has prefilled "a" in blocks
    1 and 2, and "b" in block 3. A test may spoil `tables` and `states`, which it holds by slot."""

    def __init__(self, split=1):
        self.rule, self.split = StepInputs(lambda _: None), split
        self.tables, self.states = [[1, 2], [3]], [{**STATE}, {**STATE}]
        new = [NewRequest("a", 0, ([1, 2],), STATE), NewRequest("b", 0, ([3],), STATE)]
        self._schedule([], [], [], new, {"a": 6, "b": 4}, {})
        assert self._prepare(["a", "b"], [0, 0], [6, 4], changed=[0, 1]) == []

    def decode(self, drafts=0, **batch):
        """Runs "a" at position 6, and "b" at position 4 in its new block 4."""
        counts, drafted = {"a": 1 + drafts, "b": 1}, {"a": [-1] * drafts} if drafts else {}
        self._schedule(["a", "b"], [6, 4], [None, ([4],)], [], counts, drafted)
        self.tables[1].append(4)
        right = {"requests": ["a", "b"], "starts": [6, 4], "counts": [*counts.values()]}
        return self._prepare(**right | {"grown": {1: [(0, 1, [4])]}} | batch)

    def _schedule(self, *fields):
        header = StepHeader(Identity("run", "replica", 0, True), 1)
        assert self.rule.check(WorkerSchedule(header, *fields, [])) == []

    def _prepare(
        self, requests, starts, counts, lengths=None, slots=None, changed=(), trims=False, grown=()
    ):
        def read(slot):
            pieces = range(self.split)
            table = [block * self.split + piece for block in self.tables[slot] for piece in pieces]
            return Slot([array("i", table)], self.states[slot])

        lengths = lengths or [start + count for start, count in zip(starts, counts, strict=True)]
        slots, sizes = slots or [*range(len(requests))], [(4 // self.split, self.split)]
        held = {slot: read(slot) for slot in changed}
        return self.rule.check(
            Prepared(requests, starts, counts, lengths, slots, held, sizes, trims, dict(grown))
        )


def wrong(findings):
    return [(f.requests, f.message.partition("the wrong ")[2]) for f in findings]


@pytest.mark.parametrize(
    ("batch", "found"),
    [
        ({}, []),
        ({"requests": ["b", "a"], "starts": [4, 6], "slots": [1, 0]}, []),
        ({"requests": ["b", "a"], "starts": [4, 6]}, [(["b", "a"], "block table")]),
        ({"starts": [5, 4]}, [(["a"], "first position")]),
        ({"counts": [1, 2]}, [(["b"], "number of tokens")]),
        ({"lengths": [7, 4]}, [(["b"], "context length")]),
    ],
)
def test_rows_may_change_places_but_not_their_slots_or_extents(batch, found):
    assert wrong(Worker().decode(**batch)) == found


@pytest.mark.parametrize(("rows", "odd"), [(["a"], "b"), (["a", "x"], "x"), (["a", "a"], "a")])
def test_each_scheduled_request_has_exactly_one_row(rows, odd):
    (finding,) = Worker().decode(requests=rows, starts=[6] * len(rows), counts=[1] * len(rows))
    assert f'"{odd}"' in finding.message and {"a", "b"} <= {*finding.requests}


@pytest.mark.parametrize(
    ("trims", "count", "fires"), [(True, 1, False), (False, 1, True), (True, 0, True)]
)
def test_only_drafts_may_be_left_out_and_only_by_a_runner_that_trims(trims, count, fires):
    assert bool(Worker().decode(drafts=1, counts=[count, 1], trims=trims)) == fires


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize(("table", "spoiled"), [([1, 2], []), ([9, 2], [[]]), ([1, 3], [[3]])])
def test_a_wrong_table_spoils_the_block_that_the_step_writes(split, table, spoiled):
    worker = Worker(split)
    worker.tables[0] = table
    assert [finding.spoiled for finding in worker.decode(changed=[0])] == spoiled


def test_a_new_block_that_never_reaches_the_table_is_missed():
    worker = Worker()
    worker.tables[1] = [3, 9]
    assert wrong(worker.decode(grown={})) == [(["b"], "block table")]


@pytest.mark.parametrize(
    ("key", "taints", "is_private"),
    [
        ("temperature", False, False),
        ("adapter", True, False),
        ("prompt", True, True),
        ("allowed tokens", False, True),
    ],
)
def test_a_slot_holds_its_own_requests_state(key, taints, is_private):
    worker = Worker()
    worker.states[0][key] = 4321
    (finding,) = worker.decode(changed=[0])
    assert (wrong([finding]), finding.taints) == ([(["a"], key)], taints)
    assert ("4321" not in repr(finding)) == is_private


@pytest.mark.parametrize(
    ("route", "found"), [(Route(-1, 0), []), (Route(0, 5), [(["a"], "adapter weights")])]
)
def test_a_row_is_routed_to_its_own_adapter(route, found):
    assert wrong(Worker().rule.check(Routing({"a": {route}, "b": {Route(-1, 0)}}))) == found


@pytest.mark.parametrize(
    ("given", "overwritten", "found"),
    [(1, [], []), (0, [], ["hazard"]), (0, ["l"], ["corruption"])],
)
def test_a_drafter_gets_the_table_of_its_own_group(given, overwritten, found):
    findings = Worker().rule.check(Drafting(["a"], [1], given, overwritten))
    assert [finding.severity for finding in findings] == found


def watch(seconds, scheduler):
    """Polls once a second. `scheduler` gives, for each second, what differs from an idle one.
    Returns each finding with its second."""
    rule, found = StepProgress(lambda _: None), []

    def poll(
        step=1,
        in_flight=(),
        worked=1,
        inside=False,
        has_room=True,
        pending=(),
        compiles=False,
        preempted=0,
    ):
        state = step, step - bool(in_flight), worked, {r: r for r in in_flight}, inside, has_room
        census = [Pending("p", "p", *pending)] if pending else []
        return Poll(
            1.0, LIMIT, *state, census, compiles, ["in forward"], preemptions={"p": preempted}
        )

    for second in range(seconds + 1):
        found += [(second, finding) for finding in rule.check(poll(**scheduler(second)))]
    return found


def test_a_step_that_does_not_end_is_reported_once_at_the_limit():
    ((second, finding),) = watch(50, lambda _: {"step": 3, "in_flight": "a", "inside": True})
    assert (second, finding.severity, finding.step, finding.requests) == (LIMIT, "stall", 3, ["a"])
    assert finding.details[-1] == "in forward"


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda _: {"in_flight": "a"},
        lambda t: {"step": 1 + t // (LIMIT - 1), "in_flight": "a", "inside": True},
    ],
    ids=["its caller does not step it", "slow steps"],
)
def test_time_counts_only_within_one_step(scheduler):
    assert watch(50, scheduler) == []


@pytest.mark.parametrize(
    ("preempted", "is_stall"),
    [
        (lambda t: t, True),
        (lambda t: t // 5, True),
        (lambda t: 9, False),
        (lambda t: 4 + t % (LIMIT - 1), False),
        (lambda t: t // 30, False),
    ],
    ids=["always", "seldom", "one long recomputation", "others are answered", "three times"],
)
def test_endless_preemption_is_reported_once(preempted, is_stall):
    def scheduler(t):
        return {"step": t, "worked": t, "pending": ("waiting", t), "preempted": preempted(t)}

    found = watch(100, scheduler)
    assert [(f.requests, "again and again" in f.message) for _, f in found] == [
        (["p"], True)
    ] * is_stall


def test_a_scheduler_that_produces_no_step_stalls_what_is_pending():
    ((_, finding),) = watch(50, lambda _: {"inside": True, "pending": ("waiting", 0)})
    assert (finding.step, finding.requests) == (2, ["p"])


@pytest.mark.parametrize(("until", "earliest"), [(21, 20 + LIMIT), (10_000, LONGEST_EXCUSE)])
def test_compiling_postpones_a_stall_but_not_for_ever(until, earliest):
    found = watch(2000, lambda t: {"in_flight": "a", "inside": True, "compiles": t < until})
    ((second, _),) = found
    assert earliest <= second <= earliest + LIMIT


@pytest.mark.parametrize(
    ("scheduler", "why"),
    [
        (lambda t: {"step": t, "worked": t, "pending": ("waiting", 0)}, ""),
        (lambda t: {"step": t, "pending": ("waiting", 0)}, "empty steps"),
        (lambda t: {"pending": ("waiting", 0)}, ""),
        (lambda t: {"step": t, "worked": t, "pending": ("running", t)}, ""),
        (lambda t: {"step": t, "worked": t, "pending": ("running", 5), "has_room": False}, ""),
        (lambda t: {"step": t, "worked": t, "pending": ("running", 5)}, "left out"),
        (lambda t: {"pending": ("lost", 5)}, "none of the scheduler's queues"),
    ],
)
def test_a_request_may_wait_only_behind_others_that_are_served(scheduler, why):
    found = [(f.requests, why in f.message) for _, f in watch(50, scheduler)]
    assert found == ([(["p"], True)] if why else [])


def test_an_overdue_transfer_names_the_ranks_that_have_not_reported():
    load = Transit(1, "load", "a", Origin("a", None, None), "peer", 0, 8)
    (finding,) = StepProgress(lambda _: None).check(Overdue(load, 9.0, LIMIT, [1]))
    assert (finding.severity, finding.requests, finding.ranks) == ("stall", ["a"], [1])
