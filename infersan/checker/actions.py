"""Has a scheduler act, while it waits at a gate."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from infersan.checker.channel import Channel, LateError
from infersan.events import RequestId


class RemoteActions:
    """Has the methods of `events.actions.Actions`, each of which may raise LateError."""

    def __init__(self, line: Channel) -> None:
        self.deferred: list[tuple[str, object]] = []
        self._line = line
        self._is_at_gate = False
        self._open: set[RequestId] | None = None

    @property
    def are_possible(self) -> bool:
        return self._is_at_gate and self._line.is_waited_for

    def enter(self) -> None:
        """The event that is being checked is one at which the scheduler can act."""
        self._is_at_gate = True
        while self.deferred and self.are_possible:
            self.soon(*self.deferred.pop(0))

    def leave(self) -> None:
        self._is_at_gate, self._open = False, None

    def soon(self, name: str, argument: object) -> None:
        """Now if it can be, or else at the next gate."""
        try:
            self._act(name, argument)
        except LateError:
            self.deferred.append((name, argument))

    def open_requests(self) -> set[RequestId]:
        """One question serves a whole gate. Empty if it cannot be asked."""
        with contextlib.suppress(LateError):
            if self._open is None:
                self._open = self._act("open_requests")
        return self._open or set()

    def is_open(self, request: RequestId) -> bool:
        return request in self.open_requests() or self._open is None

    def fail(self, request: RequestId) -> None:
        self._act("fail", request)
        if self._open:
            self._open.discard(request)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._act, name)

    def _act(self, name: str, *arguments: object) -> Any:
        if not self.are_possible:
            raise LateError
        return self._line.act(name, *arguments)
