"""Cuts one replay into chunks, and puts the ranks' answers together."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from infersan.events.replay import Readings, Replay, Replayed
from infersan.instrument.replay.orders import Answer, Subject


class Chunks(ABC):
    def __init__(self, replay: Replay, subject: Subject, least: int, most: int) -> None:
        """A chunk of under `least` tokens would be given to the kernels of a decode, and the
        engine takes none of over `most`."""
        self.replay, self.position = replay, 0
        self._spans, self._least, self._most = [*subject.spans()], least, most
        self._answers: list[Answer] = []
        self._is_warm, self._is_finite = False, True

    @abstractmethod
    def has_room(self) -> bool:
        """False once the engine has taken any of the cache that it has written."""

    @abstractmethod
    def run(self, size: int) -> list[Answer]:
        """Has the ranks run the next chunk, of about so many tokens."""

    @property
    def is_over(self) -> bool:
        return self.position == self.replay.end or not self._is_finite

    def _note(self, end: int, answers: list[Answer]) -> None:
        if any(answer.is_broken for answer in answers):
            raise RuntimeError("a worker could not run a replay")
        if not answers[0].refusal:
            self.position, self._answers = end, self._answers + answers
            self._is_finite = all(answer.is_finite for answer in answers)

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
        for span in self._spans:  # attention within an image may look ahead
            if span.start < cut < span.stop:
                if (stop := min(span.stop, end)) - start <= most:
                    return stop
                return span.start if span.start > start else cut
        return cut

    def result(self, audit: int, *, is_last: bool) -> Replayed:
        replay, answers = self.replay, self._answers
        result = Replayed(audit, replay.way, None, {}, {}, None, self._is_warm, is_last)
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
