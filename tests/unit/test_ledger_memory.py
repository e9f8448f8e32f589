"""What the ledger keeps of requests that have left follows what is still cached of them."""

import gc
import tracemalloc
from array import array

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
from tests.unit.test_ledger_restart import Checker

SIZE, LONG = 16, 1 << 14
FULL, STATE = CacheGroup("full", SIZE), CacheGroup("recurrent", SIZE, checkpoints=True)


class Pool(Checker):
    def __init__(self, group=FULL):
        super().__init__(CacheLayout((group,), 2 * LONG // SIZE, 0, False))

    def serve(self, name, tokens, table, *, start=0, count=None, copies=None, leaves="finished"):
        """One step of a request, which then leaves. Returns what was found."""
        table, count = [*table], count or len(tokens) - start
        origin = Origin(name, None, None, traceparent="0" * 55 + name)
        admission = Admission(name, origin, array("i", tokens), start, (table,))
        update = BatchUpdate((), (), [admission], copies or {})
        journal = PoolJournal(table[start // SIZE :])
        sampled = [[1] if start + count == len(tokens) else []]
        found = self.step(Schedule([], [], [], {name: count}, {}, journal, update), sampled)
        gone = {"finished": (), "preempted": (), leaves: [name]}
        self.idle(update=BatchUpdate(**gone, admissions=[], copies={}))
        return found

    def idle(self, granted=(), update=None):
        assert self.step(Schedule([], [], [], {}, {}, PoolJournal([*granted]), update), []) == []


def kept_by(work):
    """Bytes."""
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("leaves", ["finished", "preempted"])
def test_a_long_prompt_that_is_aborted_keeps_only_its_first_chunk(leaves):
    pool, prompt = Pool(), array("i", range(1_000_000))
    kept = kept_by(lambda: pool.serve("a", prompt, range(1, 129), count=2048, leaves=leaves))
    assert kept < 32_000  # the chunk's tokens take 8 kB, and the prompt's 4 MB
    assert pool.serve("b", range(2049), [*range(1, 129), 200], start=2048) == []
    other = [7, *range(1, 2049)]
    assert pool.serve("c", other, [*range(1, 129), 201], start=2048) == [("kv.identity", ["c"])]


@pytest.mark.parametrize(
    "group", [FULL, CacheGroup("sliding", SIZE, 8), STATE], ids=lambda g: g.kind
)
def test_tokens_go_as_their_blocks_are_evicted(group):
    pool, table = Pool(group), range(1, LONG // SIZE + 1)
    spared = table[:1] if group is FULL else table[-1:]

    def work():
        pool.serve("a", range(LONG), table)
        pool.idle(granted=[block for block in table if block not in spared])

    assert kept_by(work) < 4_000


@pytest.mark.parametrize("changed", [None, 0, 700, 1000, 1007])
def test_what_is_left_of_a_writer_still_vouches_for_its_whole_prefix(changed):
    pool, tokens = Pool(CacheGroup("sliding", SIZE, 8)), [*range(2048)]
    pool.serve("a", tokens, range(1, 129))
    for block in set(range(1, 129)) - {5, 63, 100}:
        pool.idle(granted=[block])
    if changed is not None:
        tokens[changed] += 1
    found = pool.serve("b", tokens[:1009], [0] * 62 + [63, 200], start=1008)
    assert found == [("kv.identity", ["b"])] * (changed is not None)


def test_a_copy_keeps_the_tokens_of_a_block_that_is_evicted():
    pool = Pool()
    pool.serve("a", range(512), range(1, 33))
    pool.idle([40], BatchUpdate((), (), [], {40: 2}))
    pool.idle(granted=range(2, 33))
    assert pool.serve("b", range(33), [1, 40, 41], start=32) == []
    assert pool.serve("c", [*range(31), 0, 0], [1, 40, 42], start=32) == [("kv.identity", ["c"])]


def test_a_one_block_request_keeps_little():
    pool, requests = Pool(), 500

    def work():
        for number in range(requests):
            pool.serve(f"chatcmpl-{number:032x}", range(SIZE), [number + 1])

    assert kept_by(work) / requests < 800
