"""Carries a worker's reports of transfers on its steps' outputs."""

import itertools
import threading

from infersan.events.transfers import TransferReport

_MOST_IN_FLIGHT = 32


class Outbox:
    """A report must reach the scheduler no later than the connector's own word of the same thing.

    vLLM gives that word to any output that is not finished yet, and finishes outputs out of
    order and on other threads. So a report that has left with one output leaves again with an
    earlier one, and the scheduler drops what it has had by its number.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._kept: list[TransferReport] = []
        self._left_with: dict[int, int] = {}

    def put(self, report: TransferReport) -> None:
        with self._lock:
            report.number = next(self._numbers)
            self._kept.append(report)

    def take(self, output: int) -> list[TransferReport]:
        """Outputs are numbered in the order in which the scheduler gets them."""
        if not self._kept:
            return []
        with self._lock:
            left = self._left_with
            due = [report for report in self._kept if left.get(report.number, output + 1) > output]
            left.update((report.number, output) for report in due)
            while self._kept and left[self._kept[0].number] < output - _MOST_IN_FLIGHT:
                del left[self._kept.pop(0).number]
            return due
