"""Uses torch's store without ever holding up its host."""

import threading
from collections.abc import Callable
from typing import Any

_RETRY_SECONDS = 30  # torch logs each try


def agree(store: Any, key: str, proposal: str) -> str:
    """What the first rank to ask proposed."""
    return str(store.compare_set(f"infersan/{key}", "", proposal).decode())


def own_connection(store: Any) -> Any:
    return store.clone() if hasattr(store, "clone") else store


class StoreThread:
    """A store may block for minutes when its host is lost, so a thread of its own talks to it.

    It runs `errand` when asked, and also every `period` seconds if there is one.
    """

    def __init__(self, errand: Callable[[], None], period: float | None = None) -> None:
        self.is_cut_off = False
        self._wake, self._done, self._closed = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(
            target=self._run, args=(errand, period), name="infersan-store", daemon=True
        )
        self._thread.start()

    def run(self, patience: float) -> None:
        self._done.clear()
        self._wake.set()
        self._done.wait(patience)

    def close(self) -> None:
        """A thread that is inside torch when the interpreter ends can abort the process."""
        self._closed.set()
        self._wake.set()
        self._thread.join(1)

    def _run(self, errand: Callable[[], None], period: float | None) -> None:
        while not self._closed.wait(_RETRY_SECONDS * self.is_cut_off):
            self._wake.wait(period)
            self._wake.clear()
            try:
                if not self._closed.is_set():
                    errand()
                self.is_cut_off = False
            except Exception:
                # The store's host is gone. Its ranks fall silent, which is all that can be known.
                self.is_cut_off = True
            self._done.set()
