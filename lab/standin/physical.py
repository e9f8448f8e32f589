"""A model that keeps a paged cache as a worker does, so that a wrong slot gives a wrong token.

It knows only what `SchedulerOutput` tells a worker. Recurrent state is not simulated.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm.v1.core.sched.output import SchedulerOutput

from lab.standin.oracle import LAYERS, VOCABULARY, continuation, mix
from lab.standin.setup import Setup

_DRAFT_ACCURACY = 0.7
_NO_DRAFT = -1


@dataclass
class _Row:
    tokens: list[int]
    position: int
    tables: list[list[int]]
    oracle: Iterator[int]
    foreseen: list[int]  # the tokens at admission, then as much of the oracle as drafts needed
    drafts: list[int] = field(default_factory=list)


class PhysicalModel:
    def __init__(self, setup: Setup, seed: int = 0) -> None:
        self.seen: Counter[str] = Counter()  # how often each situation came up
        self._setup = setup
        self._groups = setup.attention
        self._random = random.Random(seed)
        self._rows: dict[str, _Row] = {}
        self._checkpoints: set[int] = set()  # the blocks that hold one
        self._page = max(group.block_size for group in self._groups.values())
        self._cache = [[[0] * self._page for _ in range(setup.blocks)] for _ in range(LAYERS)]

    def run(self, step: SchedulerOutput) -> list[list[int]]:
        self.seen["steps"] += bool(step.num_scheduled_tokens)
        self._update_rows(step)
        self._prepare_blocks(step)
        rows, inputs, drafts = [], [], []
        for request, count in step.num_scheduled_tokens.items():
            row = self._rows[request]
            # Under async scheduling the scheduler sends placeholders: only their number counts.
            wanted = len(step.scheduled_spec_decode_tokens.get(request, ()))
            rows.append(row)
            drafts.append((row.drafts + [_NO_DRAFT] * wanted)[:wanted])
            inputs.append(row.tokens[row.position : row.position + count - wanted] + drafts[-1])
        self._count_hits(step)
        self._count_checkpoint_hits(step)

        states = [
            [mix(token, position) for position, token in enumerate(tokens, row.position)]
            for row, tokens in zip(rows, inputs, strict=True)
        ]
        for pages in self._cache:
            # A layer stores the whole batch before any row attends, which is why a request may
            # hit blocks that another writes in the same step.
            for row, values in zip(rows, states, strict=True):
                self._store(pages, row, values)
            states = [
                self._attend(pages, row, len(values))
                for row, values in zip(rows, states, strict=True)
            ]
        return [self._sample(*each) for each in zip(rows, states, drafts, strict=True)]

    def propose(self, request: str) -> list[int]:
        drafts = self._rows[request].drafts
        if self._setup.drafter == "ngram":
            return drafts[: self._random.randint(0, len(drafts))]
        return drafts.copy()

    def _update_rows(self, step: SchedulerOutput) -> None:
        self.seen["preemptions"] += len(step.preempted_req_ids)
        for request in step.finished_req_ids | step.preempted_req_ids:
            self._rows.pop(request, None)
        for new in step.scheduled_new_reqs:
            tokens = new.prefill_token_ids or new.prompt_token_ids
            self._add_row(new.req_id, tokens, new.num_computed_tokens, new.block_ids)

        cached, setup = step.scheduled_cached_reqs, self._setup
        # V2 keeps its own positions. V1 does so only where the scheduler's count is optimistic.
        follows = setup.runner == "v1" and not (setup.async_scheduling and setup.drafts)
        for request, start, blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            if setup.runner == "v1" and request in cached.resumed_req_ids:
                self._add_row(request, cached.all_token_ids[request], start, blocks)
                continue
            row = self._rows[request]
            if follows:
                row.position = start
            for table, added in zip(row.tables, blocks or (), strict=False):
                self.seen["window frees"] += sum(map(self._left_behind, added))
                table += added

    def _add_row(
        self, request: str, tokens: Sequence[int], start: int, blocks: Sequence[list[int]]
    ) -> None:
        oracle = continuation(self._setup, list(tokens))
        self._rows[request] = _Row(list(tokens), start, [*map(list, blocks)], oracle, list(tokens))

    def _left_behind(self, block: int) -> bool:
        """Whether a fresh block is still in a local table: workers are not told of such frees."""
        local = [index for index, group in self._groups.items() if group.span]
        return any(block in row.tables[index] for row in self._rows.values() for index in local)

    def _prepare_blocks(self, step: SchedulerOutput) -> None:
        copies = step.kv_cache_block_copies or ()
        self.seen["block copies"] += len(copies)
        for pages in self._cache:
            for block in step.new_block_ids_to_zero or ():
                pages[block] = [0] * self._page
            # The worker's copy is one indexed assignment, so it reads all sources first.
            for target, page in [(target, pages[source].copy()) for source, target in copies]:
                pages[target] = page

    def _count_hits(self, step: SchedulerOutput) -> None:
        index, group = next(iter(self._groups.items()))
        size = group.block_size
        written = set()
        for request, count in step.num_scheduled_tokens.items():
            row = self._rows[request]
            last = (row.position + count - 1) // size
            written.update(row.tables[index][row.position // size : last + 1])
        for new in step.scheduled_new_reqs:
            hit = new.block_ids[index][: new.num_computed_tokens // size]
            self.seen["hits"] += bool(hit)
            self.seen["same-step hits"] += not written.isdisjoint(hit)

    def _count_checkpoint_hits(self, step: SchedulerOutput) -> None:
        sources = {target: source for source, target in step.kv_cache_block_copies or ()}
        for new in step.scheduled_new_reqs:
            for group, table in zip(self._setup.groups, new.block_ids, strict=True):
                column = (new.num_computed_tokens - 1) // group.block_size
                for block in table[column : column + 1] if group.kind == "mamba" else ():
                    self.seen["checkpoint hits"] += sources.get(block, block) in self._checkpoints
        for request, count in step.num_scheduled_tokens.items():
            row = self._rows[request]
            for group, table in zip(self._setup.groups, row.tables, strict=True):
                self._checkpoints -= {*table[(row.position + count - 1) // group.block_size :]}
        for saved in (getattr(step, "mamba_prefill_checkpoints", None) or {}).values():
            self._checkpoints |= {block for _, block in saved.values()}

    def _store(self, pages: list[list[int]], row: _Row, states: list[int]) -> None:
        for index, group in self._groups.items():
            for position, state in enumerate(states, row.position):
                column, offset = divmod(position, group.block_size)
                pages[row.tables[index][column]][offset] = mix(state, index)

    def _attend(self, pages: list[list[int]], row: _Row, count: int) -> list[int]:
        positions = range(row.position, row.position + count)
        reads = []
        for index, group in self._groups.items():
            slots = (pages[block][: group.block_size] for block in row.tables[index])
            total = [0, *itertools.accumulate(itertools.chain.from_iterable(slots))]
            reads.append([total[p + 1] - total[group.first_read(p)] for p in positions])
        return [mix(*read) for read in zip(*reads, strict=True)]

    def _sample(self, row: _Row, states: list[int], drafts: list[int]) -> list[int]:
        row.position += len(states)
        if row.position < len(row.tokens):
            return []
        sampled = []
        for state, draft in zip(states[-1 - len(drafts) :], [*drafts, _NO_DRAFT], strict=True):
            sampled.append(state % VOCABULARY)
            if draft != sampled[-1]:
                break
        accepted = len(sampled) - 1
        self.seen["accepted drafts"] += accepted
        self.seen["rejected drafts"] += len(drafts) - accepted
        row.position -= len(drafts) - accepted
        row.tokens += sampled
        if self._setup.drafts:
            row.drafts = self._draft(row)
        return sampled

    def _draft(self, row: _Row) -> list[int]:
        end = len(row.tokens) + self._setup.drafts
        row.foreseen += itertools.islice(row.oracle, end - len(row.foreseen))
        return [
            token if self._random.random() < _DRAFT_ACCURACY else (token + 1) % VOCABULARY
            for token in row.foreseen[len(row.tokens) :]
        ]
