"""Which blocks a worker takes as finished, under random traffic through the real scheduler."""

from collections import Counter

from infersan.events import NewRequest, WorkerSchedule
from infersan.instrument.vllm import compat
from infersan.instrument.vllm.worker.content.tables import BlockTables
from lab.faults import patch
from lab.scenarios.traffic import random_setup
from lab.standin.client import Client
from lab.trial import trial


def as_received(step):
    running, starts, appended, resumed = compat.split_resumed(step.scheduled_cached_reqs)
    new = [(r.req_id, r.num_computed_tokens, r.block_ids) for r in step.scheduled_new_reqs]
    rows = running, starts, appended, [NewRequest(*row, None) for row in (*resumed, *new)]
    rest = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens, step.finished_req_ids
    return WorkerSchedule(step.infersan, *rows, *rest)


class Patrol:
    """It sums and checks every block after every step."""

    def __init__(self, model, seen):
        self.model, self.seen, self.kept = model, seen, {}

    def after(self, step, states):
        news, setup = step.infersan.cache, self.model._setup
        if news and news.layout:
            self.groups = dict(enumerate(news.layout.groups))
        if news and (news.layout or news.is_void):
            self.tables = BlockTables(self.groups, 0, setup.drafts, setup.pipeline_depth + 1)
        tables = self.tables
        tables.follow(as_received(step), news)
        tables.advance_all()
        self.kept.update((block, self.bytes(block)) for block in tables.filled)
        tables.summed.update(tables.filled)
        self.seen["hits"] += len(tables.hits & tables.summed.keys())
        self.seen["hits with no writer"] += len(tables.loaded)
        self.seen["states"] += sum(
            self.groups[g].kind == "recurrent" for g in tables.filled.values()
        )
        self.seen["changed"] += sum(self.kept[b] != self.bytes(b) for b in tables.summed)
        self.seen["states in use"] += len(states & tables.summed.keys())
        tables.filled, tables.hits, tables.loaded = {}, set(), set()

    def bytes(self, block):
        return [pages[block].copy() for pages in self.model._cache]


def play():
    seen = Counter()

    @patch("lab.standin.physical:PhysicalModel._store")
    def _(store, model, args, kwargs):
        _, row, values = args
        for group, table in zip(model._setup.groups, row.tables, strict=True):
            if group.kind == "mamba":
                column = (row.position + len(values) - 1) // group.block_size
                model.states.update(table[column:])
        return store(*args, **kwargs)

    @patch("lab.standin.physical:PhysicalModel.run")
    def _(run, model, args, kwargs):
        model.states = set()
        sampled = run(*args, **kwargs)
        model.patrol = getattr(model, "patrol", None) or Patrol(model, seen)
        model.patrol.after(args[0], model.states)
        return sampled

    for seed in range(20):
        Client(random_setup(seed, False), seed, 8, ()).run()
    return seen


def test_no_step_writes_a_block_that_has_been_summed():
    seen = trial(play, "1", {"INFERSAN_FIXES": "auto"}).value
    assert seen["hits"] > 100 and seen["states"] > 10
    assert (seen["changed"], seen["states in use"], seen["hits with no writer"]) == (0, 0, 0), seen
