"""How much of a busy engine's time audits may take, and in what pieces."""

from time import monotonic

_FRESH_SECONDS = 1.0  # at start-up and after an update; also the most that can be saved up
_OVERDRAFT_SECONDS = 2.0  # for a suspect
_LONGEST_PAUSE = 1.0  # between two looks at the clock; the rest of a longer one was idle time
_BURST_SHARE, _LARGEST_SHARE = 0.1, 0.5  # of the time, while credit is being spent
_LEAST_TOKENS = {"cpu": 32}
_MEMORY_BOUND_TOKENS, _MOST_TOKENS = 128, 2048  # fewer than the first are no faster on a GPU


class Budget:
    def __init__(self, share: float, device: str, most_tokens: int) -> None:
        self._share, self.credit = share, _FRESH_SECONDS
        self._most = min(most_tokens, _MOST_TOKENS)
        self.tokens = min(_LEAST_TOKENS.get(device, _MEMORY_BOUND_TOKENS), self._most)
        self._least = self.tokens
        self._looked, self._step = monotonic(), 0
        self._step_seconds = self._rested = 0.0

    def renew(self) -> None:
        self.credit = max(self.credit, _FRESH_SECONDS)

    def earn(self, step: int) -> None:
        now = monotonic()
        busy, steps = min(now - self._looked, _LONGEST_PAUSE), step - self._step
        self._looked, self._step = now, step
        if steps:
            self.credit = min(self.credit + self._share * busy, _FRESH_SECONDS)
            # An idle moment must not pass for a long step.
            usual = self._step_seconds or busy / steps
            self._step_seconds = 0.8 * usual + 0.2 * min(busy / steps, 2 * usual)

    def allows(self, *, is_urgent: bool) -> bool:
        return self.credit > -_OVERDRAFT_SECONDS * is_urgent and monotonic() >= self._rested

    def spend(self, seconds: float) -> None:
        """For a pause of the engine, after which its customers get a longer turn."""
        share, now = min(max(self._share, _BURST_SHARE), _LARGEST_SHARE), monotonic()
        self.credit -= seconds * (1 - self._share)
        self._looked, self._rested = now, now + seconds * (1 / share - 1)

    def pace(self, tokens: int, seconds: float) -> None:
        """Sizes a replay's steps to take about as long as the engine's own."""
        if tokens >= self.tokens and seconds:
            factor = min(max(self._step_seconds / seconds, 0.5), 1.5)
            self.tokens = min(max(round(self.tokens * factor), self._least), self._most)
