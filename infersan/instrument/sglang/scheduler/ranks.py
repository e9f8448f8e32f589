"""Lets the schedulers of a replica's ranks tell each other something in the middle of a turn.

All of them must make the same calls in the same order, so no call may depend on a guard.
"""

import time
from typing import Any

import torch
import torch.distributed as dist

from infersan.instrument.collectives.store import own_connection
from infersan.instrument.torch.runs import default_store

_PAUSE_SECONDS, _MOST_TRIES = 0.02, 3000


class Ranks:
    def __init__(self, group: Any) -> None:
        """`group` is SGLang's, of the ranks that run the same requests."""
        self._group, self.count = group.cpu_group, int(group.world_size)
        self._key = f"infersan/schedulers/{group.ranks[0]}"
        self._flag = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._present, self._tries, self._due = 1, 0, 0.0
        if self.count > 1:
            self._store = own_connection(default_store())
            self._present = self._store.add(self._key, 1)

    def are_present(self) -> bool:
        """Whether every rank has infersan. One without it would leave the others waiting."""
        is_awaited = self._present < self.count and self._tries < _MOST_TRIES
        if is_awaited and (now := time.monotonic()) > self._due:
            self._tries, self._due = self._tries + 1, now + _PAUSE_SECONDS
            self._present = self._store.add(self._key, 0)
        return bool(self._present >= self.count)

    def share(self, news: Any) -> list[Any]:
        """What each rank has to say. If none has anything, it costs one number on the host."""
        if self.count == 1:
            return [news] if news else []
        dist.all_reduce(self._flag.fill_(bool(news)), group=self._group)
        if not self._flag.numpy()[0]:
            return []
        everyone: list[Any] = [None] * self.count
        dist.all_gather_object(everyone, news, group=self._group)
        return [*filter(None, everyone)]
