"""Has the workers run one replay, a chunk at a time, in spare blocks."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import add
from typing import Any

from infersan.events import Tables
from infersan.events.replay import Replay
from infersan.instrument.replay.chunks import Chunks
from infersan.instrument.replay.orders import Answer
from infersan.instrument.vllm.replay.blocks import SpareBlocks
from infersan.instrument.vllm.replay.orders import Chunk, Subject

Ask = Callable[..., list[Any]]  # calls a method of each rank's `Replayer`


class BlockChunks(Chunks):
    def __init__(
        self,
        replay: Replay,
        subject: Subject,
        sizes: tuple[int, int],
        blocks: SpareBlocks,
        scheduler: Any,
        ask: Ask,
    ) -> None:
        super().__init__(replay, subject, *sizes)
        self._subject, self._blocks, self._scheduler, self._ask = subject, blocks, scheduler, ask
        self._own: Tables = ()
        self._prefix: Tables | None = None  # cached blocks, ahead of its own
        self._hashes: Sequence[Any] = ()

    def find_room(self, hashes: Sequence[Any], first: int, step: int, *, is_still: bool) -> bool:
        """Positions from `first` on are never taken from the prefix cache. With `is_still`, no
        step of the engine's can be using a free block."""
        blocks, end = self._blocks, self.replay.end
        if not blocks.take(end, step):
            if not (prefix := blocks.cached(hashes, first - self._least)):
                return False
            self._prefix, self._hashes = prefix, hashes[: len(prefix[0])]
            self.position, self._is_warm = len(prefix[0]) * blocks.block_size, True
            if not blocks.take(end - self.position, step):
                return False
        self._own = blocks.tables(end - self.position, None if is_still else step) or ()
        return bool(self._own)

    def has_room(self) -> bool:
        if self._prefix and self._prefix != self._blocks.cached(self._hashes, self.replay.end):
            return False
        return self._blocks.holds(self._own)

    def run(self, size: int) -> list[Answer]:
        own, prefix, end = self._own, self._prefix, self._next_end(size)
        tables = tuple(map(add, prefix, own)) if prefix else own
        news, finished = None if self._answers else self._subject, self._scheduler.finished_req_ids
        chunk = Chunk(self.replay, self.position, end, tables, [*chain(*own)], news, [*finished])
        answers: list[Answer] = self._ask("run", chunk)
        self._note(end, answers)
        if not self._is_finite:
            self._ask("scrub", chunk.blocks)  # a NaN would pass to their next user
        return answers
