"""A ledger that begins in mid-run raises no false alarm, and its coverage returns by itself."""

import random
from array import array
from collections import Counter

import pytest

from infersan.events import (
    Admission,
    BatchUpdate,
    CacheGroup,
    CacheLayout,
    Origin,
    PoolJournal,
    Schedule,
)
from infersan.invariants.kv.identity import KvIdentity
from infersan.invariants.kv.ownership import KvOwnership
from infersan.invariants.kv.written import KvWritten
from infersan.invariants.shadow.facts import Hit
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.spec.rollback import SpecRollback
from infersan.invariants.state.continuity import StateContinuity
from infersan.invariants.step.inputs import StepInputs
from tests.unit.schedules import Scheduler

RULES = KvWritten, KvIdentity, KvOwnership, SpecRollback, StateContinuity, StepInputs
FULL, WINDOW, STATE = CacheGroup("full", 4), CacheGroup("sliding", 4, 6), CacheGroup("recurrent", 4)
every_layout = pytest.mark.parametrize("group", [FULL, WINDOW, STATE], ids=lambda group: group.kind)


class Checker:
    def __init__(self, layout, after=0):
        self.ledger = Ledger(layout, after)
        self.hits = Counter()  # by content
        self._rules = [rule(lambda checks: None) for rule in RULES]

    def step(self, schedule, sampled, states=None):
        """Returns the rule and the requests of each finding."""
        step = self.ledger.dispatch(schedule)
        facts = [*step.notes.facts] if step.notes else []
        self.hits.update(s.content for fact in facts if type(fact) is Hit for s in fact.stretches)
        self.ledger.states = {0: states} if states else {}
        facts += self.ledger.commit(step, [*schedule.counts], sampled)
        found = [
            (finding.invariant, finding.requests)
            for fact in facts
            for rule in self._rules
            if type(fact) in rule.handlers
            for finding in rule.check(fact)
        ]
        self.ledger.retire()
        return found


@every_layout
@pytest.mark.parametrize(("drafts", "has_loads"), [(0, False), (2, False), (2, True)])
def test_healthy_traffic_raises_nothing_wherever_the_ledger_begins(group, drafts, has_loads):
    scheduler, draw = Scheduler(group, 1, drafts=drafts, has_loads=has_loads), random.Random(2)
    checker, hits, strangers = Checker(scheduler.layout), Counter(), 0
    for step in range(1500):
        if draw.random() < 0.03:
            hits += checker.hits
            checker = Checker(scheduler.layout, step)
        assert checker.step(*scheduler.step()) == [], step
        ledger = checker.ledger
        assert ledger.step == step + 1
        strangers += sum(ledger.is_stranger(r.id) for r in scheduler.running)
    assert min(hits["unknown"], hits["own"], strangers) > 50


def other_tokens(schedule, checker):
    for admission in schedule.batch_update.admissions if schedule.batch_update else ():
        last = admission.tables[0][admission.start // 4 - 1]
        if admission.start and checker.ledger.blocks.writers_of([last]):
            admission.tokens[admission.start - 1] += 1
            return "kv.identity", [admission.request]
    return None


def freed_in_use(schedule, checker):
    for request in schedule.running:
        if not checker.ledger.is_stranger(request) and request in checker.ledger.live:
            schedule.journal.freed.append(checker.ledger.live[request].tables[0][-1])
            return "kv.ownership", [request]
    return None


@every_layout
@pytest.mark.parametrize("fault", [other_tokens, freed_in_use])
def test_a_fault_after_the_restart_is_caught_among_strangers(group, fault):
    among_strangers = 0
    for seed in range(8):
        scheduler, expected = Scheduler(group, seed), None
        for _ in range(40):
            scheduler.step()
        checker = Checker(scheduler.layout, 40)
        while not expected:
            schedule, *output = scheduler.step()
            expected = fault(schedule, checker)
            found = checker.step(schedule, *output)
            assert found[:1] == ([expected] if expected else [])
        among_strangers += any(map(checker.ledger.is_stranger, checker.ledger.live))
    assert among_strangers


def admit(name, tokens, start, table, **update):
    origin = Origin(name, None, None)
    admissions = [Admission(name, origin, array("i", tokens), start, (table,))]
    update = BatchUpdate((), update.get("preempted", ()), admissions, {})
    journal = PoolJournal(table[start // 4 :])
    return Schedule([], [], [], {name: len(tokens) - start}, {}, journal, update)


def test_a_stranger_is_checked_again_once_it_resumes():
    checker, text = Checker(CacheLayout((FULL,), 16, 0, False), 7), list(range(9))
    assert checker.step(Schedule(["a"], [7], [None], {"a": 1}, {}, None), [[8]]) == []
    assert checker.ledger.is_stranger("a")
    assert checker.step(admit("a", text, 4, [1, 2, 3], preempted=["a"]), [[9]]) == []
    assert not checker.ledger.is_stranger("a")
    assert checker.step(admit("b", [5] * 9, 4, [1, 4, 5]), [[9]]) == []
    assert checker.step(admit("c", [5] * 9, 8, [1, 2, 6]), [[9]]) == [("kv.identity", ["c"])]


@pytest.mark.parametrize("restarts", [False, True])
def test_only_a_ledger_that_saw_the_preemption_knows_what_a_request_resumes_with(restarts):
    checker = Checker(CacheLayout((FULL,), 16, 0, False))
    first, resumed = admit("a", [1, 2], 0, [1]), admit("a", [1, 2, 3, 4], 0, [2])
    resumed.batch_update.admissions[0].origin = first.batch_update.admissions[0].origin
    checker.step(first, [[3]])
    checker.step(Schedule([], [], [], {}, {}, None, BatchUpdate((), ["a"], [], {})), [])
    if restarts:  # in the steps that it missed, the request ran and was preempted again
        checker = Checker(checker.ledger.layout, 5)
    assert checker.step(resumed, [[5]]) == ([] if restarts else [("step.inputs", ["a"])])


def test_a_strangers_checkpoint_and_repointed_table_are_unknown():
    checker = Checker(CacheLayout((STATE,), 16, 0, False), 7)
    update = BatchUpdate(["x"], ["y"], [], {}, {"a": ([4],), "idle": ([4],)}, {0: {"a": (4, 9)}})
    chunk = Schedule(["a"], [4], [([3],)], {"a": 5}, {}, PoolJournal([3, 9], [9]), update)
    assert checker.step(chunk, [[1]]) == []
    assert checker.step(admit("b", range(9), 8, [0, 9, 5]), [[9]]) == []
    assert checker.hits == {"unknown": 1}


def test_a_ledger_that_saw_every_step_knows_no_strangers():
    with pytest.raises(KeyError):
        Ledger(CacheLayout((FULL,), 16, 0, False)).dispatch(
            Schedule(["a"], [7], [None], {"a": 1}, {}, None)
        )
