"""Carries each sampled step's fingerprints to a group's first rank, before the step's tokens leave.

Fingerprints derive from users' data and go into no file. They have a gloo connection of their own:
on one of the engine's, a rank that had fallen out of step would take them for requests.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from infersan.events.channel import decode, encode
from infersan.events.collectives import Fingerprint
from infersan.instrument.torch.runs import default_store

_SIZE, _HEADER = 1 << 20, 8
_MOST_PENDING = 8
_PATIENCE = timedelta(seconds=2)  # after that a finding comes late
_MEETING, _TIMEOUT = timedelta(minutes=2), timedelta(minutes=30)


class OutOfStepError(Exception):
    """The ranks do not sample the same steps, or one of them is gone."""


class FingerprintExchange:
    """Every member makes one at the same point, and waits there for the others."""

    def __init__(self, members: Sequence[int]) -> None:
        self._members = members
        self._place = place = members.index(dist.get_rank())
        store = dist.PrefixStore(f"infersan/fingerprints/{members[0]}", default_store())
        self._gloo = dist.ProcessGroupGloo(store, place, len(members), _MEETING)
        self._pending: deque[tuple[int, Any, list[Any]]] = deque()

    def swap(
        self, step: int, fingerprints: list[Fingerprint]
    ) -> Iterator[tuple[int, dict[int, list[Fingerprint]]]]:
        """On the first rank, yields each step for which all have now been heard."""
        inboxes = [_blank() for _ in self._members] if self._place == 0 else []
        options = dist.GatherOptions()
        options.rootRank, options.timeout = 0, _TIMEOUT
        work = self._gloo.gather([inboxes] if inboxes else [], [_pack(step, fingerprints)], options)
        self._pending.append((step, work, inboxes))
        if inboxes:
            with contextlib.suppress(RuntimeError):  # the wait ends, and the call goes on
                work.wait(_PATIENCE)
        while self._pending and self._pending[0][1].is_completed():
            step, work, inboxes = self._pending.popleft()
            try:
                work.wait()
            except RuntimeError as error:
                raise OutOfStepError from error
            if inboxes:
                letters = zip(self._members, inboxes, strict=True)
                yield step, {rank: _unpack(step, letter) for rank, letter in letters}
        if len(self._pending) > _MOST_PENDING:
            raise OutOfStepError


def _blank() -> Any:
    return torch.zeros(_SIZE, dtype=torch.uint8, device="cpu")


def _pack(step: int, fingerprints: list[Fingerprint]) -> Any:
    """If not all fit, those before the last give way: a wrong result spoils what follows it."""
    items = fingerprints
    while len(data := encode((step, items))) > _SIZE - _HEADER:
        items = [*items[: len(items) * 3 // 4 - 1], items[-1]]
    letter = _blank()
    data = len(data).to_bytes(_HEADER, "little") + data
    letter.numpy()[: len(data)] = np.frombuffer(data, np.uint8)
    return letter


def _unpack(step: int, letter: Any) -> list[Fingerprint]:
    memory = letter.numpy().data
    data = memory[_HEADER : _HEADER + int.from_bytes(memory[:_HEADER], "little")]
    its_step, items = decode(data, tuple[int, list[Fingerprint]])
    if its_step != step:
        raise OutOfStepError
    return list(items)
