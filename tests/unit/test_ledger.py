"""The scheduler-side rules on short event sequences, in legitimate and broken pairs."""

import logging
from array import array

import pytest

from infersan.checker import retries
from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.events import (
    Admission,
    BatchUpdate,
    CacheGroup,
    CacheLayout,
    Finding,
    Identity,
    MemoryChange,
    Origin,
    PoolJournal,
    Schedule,
    StateCall,
    StateCalls,
)
from infersan.events.reports import RankReport
from infersan.records import DEFERRED, FixState
from infersan.settings import Mode, Settings
from infersan.trace.reader import read

FULL, WINDOW, CHUNKS = (
    CacheGroup("full", 4),
    CacheGroup("sliding", 4, 5),
    CacheGroup("chunked", 4, 8),
)
STATE = CacheGroup("recurrent", 4, checkpoints=True)
TEXT = list(range(1, 10))


def sending(tokens):
    return [(request, sent, None) for request, sent in tokens.items()]


class Actions:
    """Of a scheduler that is always at a gate."""

    are_possible = True

    def __init__(self):
        self.recomputed, self.failed, self.evicted, self.ordered = [], [], set(), []

    def soon(self, name, argument):
        self.ordered.append((name, argument))

    def is_open(self, request):
        return request not in self.failed

    def mend_pool(self):
        pass

    def recompute(self, retries):
        self.recomputed += [retry.request for retry in retries]
        return []

    def fail(self, request):
        self.failed.append(request)

    def evict(self, blocks):
        self.evicted |= set(blocks)
        return len(blocks)


class Engine:
    """Plays a scheduler with one cache group of four-token blocks."""

    def __init__(self, folder, group=FULL, mode=Mode.REPORT, has_loads=False, blocks=64):
        self.folder, self.actions, self.in_flight = folder, Actions(), []
        self.monitor = monitor = Monitor(
            Settings(mode, folder), "run", {}, logging.getLogger("test")
        )
        layout = CacheLayout((group,), blocks, 0, has_loads)
        self.replica = Replica(monitor, Identity("run", "replica", 0, True), layout, self.actions)

    def send(
        self,
        *new,
        run=(),
        drafts=None,
        finished=(),
        preempted=(),
        copies=None,
        saves=None,
        **journal,
    ):
        """`new`: (name, tokens, start, table). `run`: (name, start, count, new blocks)."""
        admissions = [
            Admission(name, Origin(name, None, None), array("i", tokens), start, (table,))
            for name, tokens, start, table in new
        ]
        counts = {row[0]: row[2] for row in run} | {n[0]: len(n[1]) - n[2] for n in new}
        schedule = Schedule(
            [row[0] for row in run],
            [row[1] for row in run],
            [(row[3],) if row[3] else None for row in run],
            counts,
            drafts or {},
            PoolJournal(**journal),
            BatchUpdate(
                finished,
                preempted,
                admissions,
                copies or {},
                checkpoints={0: saves} if saves else {},
            ),
        )
        self.in_flight.append(self.replica.dispatch(schedule).step)

    def back(self, *reports, **tokens):
        step = self.in_flight.pop(0)
        self.replica.sampled(step, [*tokens], [*tokens.values()], [*reports])
        self.replica.delivered(step, sending(tokens))

    def prefill(self, name="a", tokens=TEXT, table=(1, 2, 3)):
        self.send((name, tokens, 0, list(table)), granted=list(table))
        self.back(**{name: [10]})

    @property
    def found(self):
        [run] = read(self.folder)
        assert not run.errors
        return [(violation.invariant, violation.requests) for violation in run.violations]


@pytest.fixture
def engine(tmp_path):
    return Engine(tmp_path)


@pytest.mark.parametrize(
    ("applied", "reason", "advice"),
    [(False, "", "id-reuse"), (True, "", ""), (False, DEFERRED, "")],
)
def test_a_fix_that_is_already_on_is_not_advised(engine, applied, reason, advice):
    engine.monitor.fix_state(FixState("id-reuse", applied, reason))
    engine.send(("a", TEXT, 0, [1, 2, 3]), granted=[1, 2, 3])
    symptom = "tokens sent to a request that sampled none"
    finding = Finding("step.inputs", ["a"], "wrong", "", "", symptom=symptom)
    engine.back(RankReport(0, [finding]), a=[10])
    [run] = read(engine.folder)
    assert [violation.fix for violation in run.violations] == [advice]


def test_a_block_may_be_hit_in_the_step_that_writes_it(engine):
    engine.send(("a", TEXT, 0, [1, 2, 3]), ("b", TEXT, 8, [1, 2, 4]), granted=[1, 2, 3, 4])
    assert engine.found == []


@pytest.mark.parametrize(
    ("tokens", "table", "granted", "found"),
    [
        (TEXT, [1, 2, 4], [4], None),
        (TEXT, [1, 2, 4], [2, 4], "kv.written"),
        (TEXT, [2, 1, 4], [4], "kv.written"),
        (TEXT, [0, 2, 4], [4], "kv.written"),
        ([7, *TEXT[1:]], [1, 2, 4], [4], "kv.identity"),
        ([*TEXT[:8], 77], [1, 2, 4], [4], None),
    ],
    ids=["intact", "handed-out-since", "out-of-order", "null", "other-prefix", "other-tail"],
)
def test_a_hit_on_a_finished_requests_blocks(engine, tokens, table, granted, found):
    engine.prefill()
    engine.send(("b", tokens, 8, table), finished=["a"], freed=[1, 2, 3], granted=granted)
    assert engine.found == ([(found, ["b"])] if found else [])


@pytest.mark.parametrize(("copies", "found"), [({5: 2}, []), (None, [("kv.written", ["b"])])])
def test_a_hit_that_ends_inside_a_block_needs_its_copy(tmp_path, copies, found):
    engine = Engine(tmp_path)
    engine.prefill()
    engine.send(("b", [*TEXT[:6], 77], 6, [1, 5]), copies=copies, granted=[5])
    assert engine.found == found


def test_a_block_that_the_same_step_fills_cannot_be_copied(tmp_path):
    engine = Engine(tmp_path)
    engine.prefill()
    hits = [(name, [*TEXT[:6], 77], 6, [1, block]) for name, block in (("b", 5), ("c", 6))]
    engine.send(*hits, copies={5: 2, 6: 5}, granted=[5, 6])
    assert engine.found == [("kv.written", ["c"])]


def test_a_token_in_flight_is_not_for_a_new_request_with_the_same_id(engine):
    engine.send(("a", TEXT, 0, [1, 2, 3]), granted=[1, 2, 3])
    engine.send(("a", [5], 0, [4]), finished=["a"], freed=[1, 2, 3], granted=[4])
    engine.back(a=[10])
    assert engine.found == [("step.inputs", ["a"])]


def test_writing_on_in_a_shared_block_is_a_conflict(tmp_path):
    engine = Engine(tmp_path)
    engine.prefill()
    engine.send(("b", [*TEXT[:6], 77], 6, [1, 2]))
    assert engine.found[0] == ("kv.ownership", ["a", "b"])


def test_a_block_may_be_reused_while_its_last_step_is_in_flight(engine):
    engine.send(("a", TEXT, 0, [1, 2, 3]), granted=[1, 2, 3])
    engine.send(("b", [5] * 9, 0, [3, 2, 1]), preempted=["a"], freed=[1, 2, 3], granted=[3, 2, 1])
    engine.back(a=[10])
    engine.back(b=[10])
    assert engine.found == []


@pytest.mark.parametrize(
    ("group", "freed", "broken"),
    [
        (FULL, [1], True),
        (WINDOW, [1], False),
        (WINDOW, [1, 2], True),
        (CHUNKS, [1, 2], False),
        (CHUNKS, [1, 2, 3], True),
    ],
)
def test_only_blocks_behind_the_window_may_be_freed(tmp_path, group, freed, broken):
    engine = Engine(tmp_path, group)
    engine.prefill()
    engine.send(run=[("a", 9, 1, None)], freed=freed)
    assert engine.found == [("kv.ownership", ["a"])] * broken


@pytest.mark.parametrize(("start", "broken"), [(13, False), (15, True), (12, True)])
def test_a_step_scheduled_ahead_of_verification_is_rolled_back_once(engine, start, broken):
    engine.prefill(table=[1, 2, 3, 4, 5])
    engine.send(run=[("a", 9, 3, None)], drafts={"a": [-1, -1]})
    engine.send(run=[("a", 12, 3, None)], drafts={"a": [-1, -1]})
    engine.back(a=[11])
    engine.send(run=[("a", start, 3, None)], drafts={"a": [-1, -1]})
    assert engine.found == [("spec.rollback", ["a"])] * broken


@pytest.mark.parametrize(("sampled", "broken"), [([11, 12, 13], False), ([11, 99], True)])
def test_a_block_that_ends_in_a_draft_is_written_only_if_it_was_accepted(engine, sampled, broken):
    engine.prefill()
    engine.send(run=[("a", 9, 3, None)], drafts={"a": [11, 12]})
    engine.back(a=sampled)
    engine.send(("b", [*TEXT, 10, *sampled[:2], 50], 12, [1, 2, 3, 4]), granted=[4])
    assert engine.found == [("kv.written", ["b"])] * broken


def test_a_step_needs_a_block_for_every_position(engine):
    engine.prefill(tokens=TEXT[:8], table=[1, 2])
    engine.send(run=[("a", 8, 1, None)])
    assert engine.found == [("kv.written", ["a"])]


def test_a_row_may_not_sample_in_the_middle_of_its_prompt(engine):
    engine.prefill()
    engine.send(run=[("a", 9, 1, None)])
    engine.back(a=[11, 12])
    assert engine.found == [("step.inputs", ["a"])]


@pytest.mark.parametrize("sent", [[11, 12, 99], [11, 12]], ids=["overwritten", "cut-short"])
def test_a_client_gets_exactly_the_accepted_tokens(engine, sent):
    engine.prefill()
    engine.send(run=[("a", 9, 3, None)], drafts={"a": [11, 12]})
    engine.replica.sampled(2, ["a"], [[11, 12, 13]], None)
    engine.replica.delivered(2, sending({"a": sent}))
    assert engine.found == [("spec.rollback", ["a"])]


def test_what_a_connector_loads_or_rewinds_is_unknown_and_never_fires(tmp_path):
    engine = Engine(tmp_path, has_loads=True)
    engine.send(("a", TEXT, 8, [1, 2, 3]), granted=[1, 2, 3], loaded=[1, 2, 3])
    engine.back(a=[10])
    engine.replica.ledger.load_failed()
    engine.send(run=[("a", 4, 5, None)])
    engine.back(a=[11])
    assert engine.found == []


def test_containment_reaches_children_and_grandchildren_and_no_one_else(tmp_path):
    engine = Engine(tmp_path, WINDOW, Mode.CONTAIN)
    engine.prefill("other", [3] * 9, [21, 22, 23])
    long = list(range(1, 30))
    # Each hit lies wholly in what the one before wrote: only the first reads the blank block.
    engine.send(
        ("parent", long[:9], 4, [1, 2, 3]),
        ("child", long[:13], 8, [0, 2, 4, 5]),
        ("grandchild", long[:17], 12, [0, 0, 4, 6, 7]),
        granted=[1, 2, 3, 4, 5, 6, 7],
    )
    assert engine.found == [("kv.written", ["parent", "child", "grandchild"])]
    assert engine.actions.recomputed == ["parent", "child", "grandchild"]
    assert engine.actions.evicted == {1, 2, 3, 4, 5, 6, 7}


def test_past_the_engines_budget_requests_fail_and_one_alert_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FAULTS_PER_MINUTE", 2)
    engine = Engine(tmp_path, mode=Mode.CONTAIN)
    for i in range(4):
        engine.send((f"r{i}", TEXT[:5], 4, [2 * i + 1, 2 * i + 2]))
    assert (engine.actions.recomputed, engine.actions.failed) == (["r0", "r1"], ["r2", "r3"])
    details = [violation.action_detail for violation in read(tmp_path)[0].violations]
    assert ["a minute are spent" in detail for detail in details] == [False, False, True, False]


def told(
    name, count, kernel, slots, *, accepted=1, rank=0, graph=False, checkpoints=None, copies=None
):
    call = StateCall(0, [kernel], [slots], [None], [accepted], checkpoints or {})
    return RankReport(rank, states=StateCalls([name], [count], graph, [call], copies))


@pytest.mark.parametrize("graph", [False, True])
def test_a_decode_graph_may_not_run_a_prefill_whatever_the_metadata_says(tmp_path, graph):
    engine = Engine(tmp_path, STATE)
    engine.send(("a", [5], 0, [1]), granted=[1])
    engine.back(told("a", 1, "prefill", [1], graph=graph), a=[10])
    assert engine.found == [("state.continuity", ["a"])] * graph


def test_only_the_rank_that_was_told_wrong_is_blamed(tmp_path):
    engine = Engine(tmp_path, STATE)
    engine.send(("a", [5], 0, [1]), granted=[1])
    engine.back(told("a", 1, "prefill", [1]), told("a", 1, "decode", [1], rank=1), a=[10])
    assert [violation.ranks for violation in read(tmp_path)[0].violations] == [[1]]


@pytest.mark.parametrize(("offset", "broken"), [(8, False), (6, True), (0, True)])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_checkpoint_inside_a_prefill_has_the_length_that_the_worker_gave_it(
    tmp_path, offset, broken, overlaps
):
    engine = Engine(tmp_path, STATE)
    saved = told("a", 9, "prefill", [3], checkpoints={"a": (offset, 2)} if offset else {})
    engine.send(("a", TEXT, 0, [0, 2, 3]), granted=[2, 3])
    if not overlaps:
        engine.back(saved, a=[10])
    engine.send(("b", TEXT, 8, [0, 2, 4]), granted=[4])
    if overlaps:
        engine.back(saved, a=[10])
    engine.back(told("b", 1, "decode", [4]), b=[10])
    assert engine.found == [("state.continuity", ["b"])] * broken


@pytest.mark.parametrize(
    ("saved", "broken"), [({"a": (8, 9)}, False), ({"a": (6, 9)}, True), ({}, True)]
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_checkpoint_in_no_table_holds_what_every_rank_saved(tmp_path, saved, broken, overlaps):
    engine = Engine(tmp_path, CacheGroup("recurrent", 4))
    ranks = [
        told("a", 9, "prefill", [3], checkpoints={"a": (8, 9)}),
        told("a", 9, "prefill", [3], checkpoints=saved, rank=1),
    ]
    engine.send(("a", TEXT, 0, [0, 0, 3]), saves={"a": (8, 9)}, granted=[3, 9], freed=[9])
    if not overlaps:
        engine.back(*ranks, a=[10])
    engine.send(("b", TEXT, 8, [0, 9, 4]), granted=[4])
    if overlaps:
        engine.back(*ranks, a=[10])
    assert engine.found == [("state.continuity", ["b"])] * broken


def test_a_checkpoint_may_not_go_to_a_block_that_is_in_use(tmp_path):
    engine = Engine(tmp_path, CacheGroup("recurrent", 4))
    engine.send(("b", [5], 0, [9]), ("a", TEXT, 0, [0, 0, 3]), saves={"a": (8, 9)}, granted=[3, 9])
    assert engine.found == [("kv.ownership", ["b", "a"])]


@pytest.mark.parametrize("copy", [(0, 0, 1), None, (0, 1, 1), (1, 0, 0)])
def test_a_state_is_copied_to_the_column_that_its_step_ends_in(tmp_path, copy):
    engine = Engine(tmp_path, STATE)
    engine.send(("a", TEXT[:4], 0, [1]), granted=[1])
    engine.back(told("a", 4, "prefill", [1], copies={}), a=[10])
    engine.send(run=[("a", 4, 1, [2])], granted=[2])
    engine.back(told("a", 1, "decode", [2], copies={"a": copy} if copy else {}), a=[11])
    assert engine.found == [("state.continuity", ["a"])] * (copy != (0, 0, 1))


@pytest.mark.parametrize(
    ("table", "rule"), [([1, 2, 3], None), ([1, 1, 3], "kv.written"), ([1, 2, 1], "kv.ownership")]
)
def test_a_loaded_block_stands_for_one_place(tmp_path, table, rule):
    engine = Engine(tmp_path, has_loads=True)
    engine.send(("a", TEXT, 8, table), granted=[1, 2, 3], loaded=[1, 2, 3])
    assert engine.found == ([(rule, ["a"])] if rule else [])


@pytest.mark.parametrize("lost", [False, True])
def test_what_was_cached_before_a_loss_is_named_when_it_is_next_read(engine, lost):
    other = [token + 20 for token in TEXT]
    engine.prefill()
    engine.prefill("idle", other, (4, 5, 6))
    engine.send(("fresh", TEXT[::-1], 0, [7, 8, 9]), finished=["a"], granted=[7, 8, 9])
    engine.back(RankReport(0, memory=[MemoryChange(3, 0, lost)]), fresh=[10])
    engine.send(("sound", TEXT[::-1], 8, [7, 8, 10]), granted=[10])
    assert engine.found == []
    engine.send(("b", TEXT, 8, [1, 2, 11]), run=[("idle", 9, 1, None)], granted=[11])
    assert engine.found == [("kv.written", ["idle"]), ("kv.written", ["b"])] * lost


@pytest.mark.parametrize(
    ("drafts", "slots", "accepted", "broken"),
    [(0, [1], 2, False), (0, [1], 1, True), (1, [2, 3], 1, False), (1, [2, 3], 2, True)],
    ids=["same-block", "same-block-lost", "next-block", "next-block-twice"],
)
def test_accepted_drafts_move_the_state_until_a_new_block_takes_it(
    tmp_path, drafts, slots, accepted, broken
):
    engine = Engine(tmp_path, STATE)
    engine.send(("a", [5], 0, [1, 2, 3]), granted=[1, 2, 3])
    engine.back(told("a", 1, "prefill", [1]), a=[10])
    engine.send(run=[("a", 1, 2, None)], drafts={"a": [11]})
    engine.back(told("a", 2, "verify", [1, 2]), a=[11, 12])
    engine.send(run=[("a", 3, 1 + drafts, None)], drafts={"a": [13]} if drafts else None)
    engine.back(told("a", 1 + drafts, "verify", slots, accepted=accepted), a=[20])
    assert engine.found == [("state.continuity", ["a"])] * broken


@pytest.mark.parametrize(("last", "found"), [(109, []), (7, [("kv.identity", ["b"])])])
def test_a_long_answer_can_be_hit_token_for_token(engine, last, found):
    engine.prefill(table=range(1, 31))
    for position in range(9, 110):
        engine.send(run=[("a", position, 1, None)])
        engine.back(a=[position + 2])
    engine.send(("b", [*range(1, 108), last - 1, 5], 108, [*range(1, 28), 40]), granted=[40])
    assert engine.found == found
