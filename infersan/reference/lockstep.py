"""Takes several forward passes through a model together, so that a weight is read only once.

transformers' forward pass cannot be suspended, so each has a thread. Only one runs at a time.
"""

import heapq
import threading
from collections.abc import Callable, Sequence

Stop = tuple[float, ...]


class _CancelledError(BaseException):
    """Unwinds a pass after another has failed."""


class Lockstep:
    def __init__(self, on_stop: Callable[[Stop], None]) -> None:
        """`on_stop` is called on the thread of `run`, before a pass goes on from a stop."""
        self.current = 0  # the index of the pass that is running
        self._on_stop = on_stop
        self._waiting: list[tuple[Stop, int]] = []
        self._turns: list[threading.Semaphore] = []
        self._paused = threading.Semaphore(0)
        self._error: BaseException | None = None

    def wait(self, stop: Stop) -> None:
        """Suspends the calling pass until no other is at an earlier stop."""
        turn = self._turns[self.current]
        if self._error is None:
            heapq.heappush(self._waiting, (stop, self.current))
            self._paused.release()
            turn.acquire()
        if self._error is not None:
            raise _CancelledError

    def run(self, passes: Sequence[Callable[[], None]]) -> None:
        threads = []
        self._turns = [threading.Semaphore(0) for _ in passes]
        try:
            for index, work in enumerate(passes):
                thread = threading.Thread(target=self._work, args=(index, work), daemon=True)
                thread.start()
                threads.append(thread)
                self._waiting.append(((), index))
            while self._waiting and self._error is None:
                stop, self.current = heapq.heappop(self._waiting)
                if stop:
                    self._on_stop(stop)
                self._turns[self.current].release()
                self._paused.acquire()
        except BaseException as error:
            self._error = error
        for turn in self._turns:
            turn.release()
        for thread in threads:
            thread.join()
        if self._error is not None:
            raise self._error

    def _work(self, index: int, work: Callable[[], None]) -> None:
        self._turns[index].acquire()
        try:
            if self._error is None:
                work()
        except BaseException as error:
            self._error = self._error or error
        finally:
            self._paused.release()
