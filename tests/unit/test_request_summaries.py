"""The summary of a request, through the real ledger and recorder."""

from array import array

import pytest

from infersan.checker import steps
from infersan.events import Admission, BatchUpdate, CacheGroup, CacheLayout, Origin, Schedule
from infersan.invariants.shadow.ledger import Ledger
from infersan.records import Request
from infersan.trace.reader import read
from tests.unit.traces import start


class Scheduler:
    """Each step runs every request to its end, and samples a token. Step n is at time 10 n."""

    def __init__(self, folder):
        self.folder, self.blocks = folder, iter(range(1, 64))
        self.ledger = Ledger(CacheLayout((CacheGroup("full", 64),), 64, 0, False))
        self.recorder = steps.StepRecorder(start(folder), 0, self.ledger)

    def step(self, finished=(), preempted=(), streams=False, **new):
        """`new` has the known and the cached tokens of each request that is admitted."""
        live = self.ledger.live
        running = [name for name in live if name not in (*finished, *preempted, *new)]
        admissions = [
            Admission(
                name,
                Origin(f"client-{name}", None, None, continues=streams),
                array("i", [7] * known),
                cached,
                ([next(self.blocks)],),
            )
            for name, (known, cached) in new.items()
        ]
        counts = dict.fromkeys(running, 1) | {name: k - c for name, (k, c) in new.items()}
        update = BatchUpdate(finished, preempted, admissions, {})
        starts, appended = [live[name].cursor for name in running], [None] * len(running)
        changed = update if finished or preempted or new else None
        step = self.ledger.dispatch(Schedule(running, starts, appended, counts, {}, None, changed))
        self.recorder.record(step, 10 * step.step, finished)
        self.ledger.commit(step, step.rows.requests, [[7] for _ in counts])
        self.ledger.retire()

    @property
    def summaries(self):
        return list(read(self.folder)[0].requests())


@pytest.fixture
def scheduler(tmp_path):
    return Scheduler(tmp_path)


def test_a_request_is_summed_up_once_across_its_preemptions(scheduler):
    scheduler.step(a=(9, 4))
    scheduler.step()
    scheduler.step(preempted=["a"])
    scheduler.step(a=(11, 8))
    for _ in range(3):
        scheduler.step()
    assert scheduler.summaries == []
    scheduler.step(finished=["a"])
    assert scheduler.summaries == [Request(0, "client-a", 1, 10, 7, 70, 9, 4, 6, 1)]


def test_one_that_is_aborted_while_preempted_ends_at_its_last_step(scheduler):
    scheduler.step(a=(9, 0), b=(5, 0))
    scheduler.step(preempted=["a"])
    scheduler.step(finished=["a"])
    assert scheduler.summaries == [Request(0, "client-a", 1, 10, 1, 10, 9, 0, 1, 1)]


def test_an_id_that_is_used_again_at_once_is_another_request(scheduler):
    scheduler.step(a=(9, 0))
    scheduler.step(finished=["a"], a=(5, 0))
    scheduler.step(finished=["a"])
    assert [(r.first_step, r.prompt, r.generated) for r in scheduler.summaries] == [
        (1, 9, 1),
        (2, 5, 1),
    ]


def test_what_a_streaming_client_adds_is_prompt(scheduler):
    scheduler.step(a=(9, 0), streams=True)
    scheduler.step(a=(15, 9), streams=True)
    scheduler.step(finished=["a"])
    assert scheduler.summaries == [Request(0, "client-a", 1, 10, 2, 20, 14, 0, 2, 0)]


def test_those_whose_end_is_never_told_are_summed_up_as_unfinished(scheduler, monkeypatch):
    monkeypatch.setattr(steps, "_MOST_PREEMPTED", 1)
    scheduler.step(a=(9, 0), b=(9, 0), c=(9, 0))
    scheduler.step(preempted=["a", "b"])
    assert [r.request for r in scheduler.summaries] == ["client-a"]
    scheduler.step()
    scheduler.recorder.close()
    told = [(r.last_step, r.generated, r.finished) for r in scheduler.summaries]
    assert told == [(1, 1, False), (1, 1, False), (3, 3, False)]
