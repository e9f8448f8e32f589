"""Chooses the requests whose text is checked, so that it takes a bounded share of the time."""

from collections.abc import Callable
from time import perf_counter

SHARE = 0.005
_MOST_SAVED_SECONDS = 0.1
# A burst is admitted before any of it has cost time. Past so many at once, only a few more are.
MOST_AT_ONCE, _ONE_IN = 64, 32


class Sample:
    """A request that is taken is followed to its end. Any debt is paid off before the next."""

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.credit = _MOST_SAVED_SECONDS  # the hooks subtract the seconds that they take
        self._clock, self._credited = clock, clock()
        self._crowded = 0

    def has_time(self) -> bool:
        before, self._credited = self._credited, self._clock()
        self.credit = min(_MOST_SAVED_SECONDS, self.credit + SHARE * (self._credited - before))
        return self.credit > 0

    def takes(self, followed: int) -> bool:
        if followed >= MOST_AT_ONCE:
            self._crowded += 1
        return self.has_time() and (followed < MOST_AT_ONCE or self._crowded % _ONE_IN == 0)


SAMPLE = Sample()  # one budget for all the hooks of a process
