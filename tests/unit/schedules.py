"""A small, healthy scheduler with a prefix cache, which makes events for the ledger at random."""

import random
from array import array
from dataclasses import dataclass, field

from infersan.events import (
    Admission,
    BatchUpdate,
    CacheLayout,
    Origin,
    PoolJournal,
    Schedule,
    StateCall,
    StateCalls,
)

BLOCKS, MOST_RUNNING = 160, 6


@dataclass
class Request:
    id: str
    tokens: list[int]
    length: int  # at which it finishes
    known: int = 0
    done: int = 0
    table: list[int] = field(default_factory=list)


class Scheduler:
    """It chunks prefills, preempts, drafts, and loads prefixes through a connector."""

    def __init__(self, group, seed, *, drafts=0, has_loads=False):
        self.layout = CacheLayout((group,), BLOCKS, 0, has_loads)
        self.running, self.waiting = [], []
        self._group, self._size, self._drafts = group, group.block_size, drafts
        self._random = random.Random(seed)
        self._free, self._holders = list(range(1, BLOCKS)), [0] * BLOCKS
        self._cache, self._keys = {}, {}
        self._texts = [self._tokens(20)]
        self._arrivals = 0

    def step(self):
        """Returns the schedule, what each row samples, and what the state kernels are told."""
        draw, self._journal = self._random, PoolJournal()
        finished = [r for r in self.running if len(r.tokens) >= r.length]
        preempted = [r for r in self.running if r not in finished and draw.random() < 0.04]
        for request in finished + preempted:
            self.running.remove(request)
            self._release(request, len(request.table))
        self._texts = [*self._texts[-5:], *(request.tokens[:24] for request in finished)]
        rows = [request for request in self.running if draw.random() < 0.85]  # the rest sit out
        starts, counts, drafts = [r.done for r in rows], {}, {}
        appended = [(new,) if (new := self._plan(r, counts, drafts)) else None for r in rows]
        running, admissions = [request.id for request in rows], []
        if len(self.running) < MOST_RUNNING and draw.random() < 0.5:
            rows.append(request := self._admit())
            self._plan(request, counts, drafts)
            origin, tokens = Origin(request.id, None, None), array("i", request.tokens)
            admissions.append(
                Admission(request.id, origin, tokens, request.done, ([*request.table],))
            )
        self.waiting += preempted
        update = BatchUpdate([r.id for r in finished], [r.id for r in preempted], admissions, {})
        update = update if finished or preempted or admissions else None
        schedule = Schedule(running, starts, appended, counts, drafts, self._journal, update)
        told = StateCall(0, [], [])
        sampled = [self._run(r, counts[r.id], drafts.get(r.id, []), told) for r in rows]
        return schedule, sampled, StateCalls([*counts], [*counts.values()], False, [told])

    def _admit(self):
        if not self.waiting:
            self._arrivals += 1
            prompt = self._random.choice(self._texts)[: self._random.randint(1, 24)]
            prompt += self._tokens(self._random.randint(1, 9))
            length = len(prompt) + self._random.randint(1, 16)
            self.waiting.append(Request(f"r{self._arrivals}", prompt, length))
        request, size = self.waiting.pop(0), self._size
        request.known, request.done, request.table = len(request.tokens), 0, []
        for end in range((request.known - 1) // size * size, 0, -size):
            first = self._group.first_read(end) // size
            keys = [(*request.tokens[: (i + 1) * size],) for i in range(first, end // size)]
            if all(key in self._cache for key in keys):
                hit = [self._hold(self._cache[key]) for key in keys]
            elif self.layout.has_loads and self._random.random() < 0.2:
                self._journal.loaded += (hit := [self._grant() for _ in keys])
            else:
                continue
            request.done, request.table = end, [0] * first + hit
            break
        self.running.append(request)
        return request

    def _plan(self, request, counts, drafts):
        """Returns its new blocks."""
        size, start = self._size, request.done
        self._release(request, self._group.first_read(start) // size)
        count = min(len(request.tokens) - start, size - start % size)
        if start >= request.known and (number := self._random.randint(0, self._drafts)):
            drafts[request.id] = self._tokens(number)
            count += number
        counts[request.id] = count
        needed = -(-(start + count) // size) + self._drafts * (self._group.kind == "recurrent")
        new = [self._grant() for _ in range(needed - len(request.table))]
        request.table += new
        return new

    def _run(self, request, count, drafts, told):
        size, start = self._size, request.done
        column = (start + count - 1) // size
        told.kernels.append(
            "prefill" if start < request.known else "verify" if drafts else "decode"
        )
        told.slots.append(request.table[column : column + len(drafts) + 1])
        accepted = drafts[: self._random.randint(0, len(drafts))]
        request.done += count - len(drafts) + len(accepted)
        sampled = accepted + self._tokens(1) if request.done >= len(request.tokens) else []
        request.tokens = request.tokens + sampled
        for i in range(start // size, request.done // size):
            if (key := (*request.tokens[: (i + 1) * size],)) not in self._cache:
                self._cache[key], self._keys[request.table[i]] = request.table[i], key
        return sampled

    def _grant(self):
        block = self._hold(self._free[0])
        self._cache.pop(self._keys.pop(block, None), None)
        self._journal.granted.append(block)
        return block

    def _hold(self, block):
        if not self._holders[block]:
            self._free.remove(block)
            self._journal.freed = [other for other in self._journal.freed if other != block]
        self._holders[block] += 1
        return block

    def _release(self, request, entries):
        for entry, block in enumerate(request.table[:entries]):
            request.table[entry] = 0
            self._holders[block] -= 1
            if block and not self._holders[block]:
                self._free.append(block)
                self._journal.freed.append(block)

    def _tokens(self, count):
        return self._random.choices(range(1000), k=count)
