"""Has the workers run one replay, a chunk at a time, and puts their answers together."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import add
from typing import Any

import numpy as np

from infersan.events import RequestId, Tables
from infersan.events.replay import Readings, Replay, Replayed
from infersan.instrument.vllm.replay.blocks import SpareBlocks
from infersan.instrument.vllm.replay.orders import Answer, Chunk, Subject

Ask = Callable[..., list[Any]]  # calls a method of each rank's `Replayer`


class Chunks:
    def __init__(
        self, replay: Replay, subject: Subject, blocks: SpareBlocks, least: int, most: int
    ) -> None:
        """A chunk of under `least` tokens would be given to the kernels of a decode, and the
        engine takes none of over `most`."""
        self.replay, self.position = replay, 0
        self._subject, self._blocks, self._least, self._most = subject, blocks, least, most
        self._own: Tables = ()
        self._prefix: Tables | None = None  # cached blocks, ahead of its own
        self._hashes: Sequence[Any] = ()
        self._answers: list[Answer] = []
        self._is_finite = True

    def find_room(self, hashes: Sequence[Any], first: int, step: int, *, is_still: bool) -> bool:
        """Positions from `first` on are never taken from the prefix cache. With `is_still`, no
        step of the engine's can be using a free block."""
        blocks, end = self._blocks, self.replay.end
        if not blocks.take(end, step):
            if not (prefix := blocks.cached(hashes, first - self._least)):
                return False
            self._prefix, self._hashes = prefix, hashes[: len(prefix[0])]
            self.position = len(prefix[0]) * blocks.block_size
            if not blocks.take(end - self.position, step):
                return False
        self._own = blocks.tables(end - self.position, None if is_still else step) or ()
        return bool(self._own)

    def has_room(self) -> bool:
        """False once the engine has taken any of its blocks."""
        if self._prefix and self._prefix != self._blocks.cached(self._hashes, self.replay.end):
            return False
        return self._blocks.holds(self._own)

    @property
    def is_over(self) -> bool:
        return self.position == self.replay.end or not self._is_finite

    def run(self, ask: Ask, size: int, finished: list[RequestId]) -> list[Answer]:
        own, prefix, end = self._own, self._prefix, self._next_end(size)
        tables = tuple(map(add, prefix, own)) if prefix else own
        news = None if self._answers else self._subject
        chunk = Chunk(self.replay, self.position, end, tables, [*chain(*own)], news, finished)
        answers: list[Answer] = ask("run", chunk)
        if any(answer.is_broken for answer in answers):
            raise RuntimeError("a worker could not run a replay")
        if not answers[0].refusal:
            self.position, self._answers = end, self._answers + answers
            self._is_finite = all(answer.is_finite for answer in answers)
            if not self._is_finite:
                ask("scrub", chunk.blocks)  # a NaN would pass to their next user
        return answers

    def _next_end(self, size: int) -> int:
        replay, start, least, most = self.replay, self.position, self._least, self._most
        end = replay.end
        if replay.way in ("decode", "graph"):
            if start >= replay.start:
                return start + 1
            end = replay.start
        if replay.way == "rechunked":  # even a short one is cut, among the tokens that are read
            middle, size = (replay.start + end) // 2, max(least, size * 5 // 7)
            end = middle if start + least <= middle <= end - least else end
        cut = min(start + size, end)
        if 0 < end - cut < least:
            cut = end if end - start <= most else max(start + 1, end - least)
        for span in self._subject.spans():  # attention within an image may look ahead
            if span.start < cut < span.stop:
                if (stop := min(span.stop, end)) - start <= most:
                    return stop
                return span.start if span.start > start else cut
        return cut

    def result(self, audit: int, *, is_last: bool) -> Replayed:
        replay, answers = self.replay, self._answers
        result = Replayed(audit, replay.way, None, {}, {}, None, bool(self._prefix), is_last)
        if not self._is_finite:
            result.nan = next((answer.nan for answer in answers if answer.nan), None)
            return result
        parts = [answer.readings for answer in answers if answer.readings]
        logprobs = [part.logprobs for part in parts if part.logprobs is not None]
        projections = np.concatenate([part.projections for part in parts])
        result.readings = Readings(replay.start, projections, None)
        result.readings.logprobs = np.concatenate(logprobs) if logprobs else None
        pieces: dict[str, list[Any]] = {}
        for answer in answers:
            result.widths |= answer.widths
            for name, values in answer.modules.items():
                pieces.setdefault(name, []).append(values)
        result.modules = {
            name: np.concatenate(its)
            for name, its in pieces.items()
            if len({each.shape[1:] for each in its}) == 1
            and sum(map(len, its)) == replay.end - replay.start
        }
        return result
