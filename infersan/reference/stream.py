"""Streams a checkpoint through the passes of both runs, and holds only the weights in use."""

import ctypes
import math
from collections.abc import Callable

import torch

from infersan.reference.lockstep import Lockstep, Stop
from infersan.reference.sources import Sources

_BEFORE_EXPERTS, AFTER_EXPERTS = -1, math.inf
_LIBC = ctypes.CDLL(None)
_M_MMAP_THRESHOLD = -3


class Stream:
    """A stop is a layer, an expert and a run. At each, the exact passes go first, and the weights
    that they read are then rounded in place for the others."""

    def __init__(self, sources: Sources, on_layer: Callable[[int], None]) -> None:
        self.sources = sources
        self.lockstep = Lockstep(self._advance)
        self._stop: Stop = (-1, _BEFORE_EXPERTS, 0)
        # By parameter and first row: the values, and whether they have been rounded.
        self.layer: dict[tuple[str, int | None], tuple[torch.Tensor, bool]] = {}
        self.expert: dict[tuple[str, int | None], tuple[torch.Tensor, bool]] = {}
        self._on_layer = on_layer
        # By default glibc puts up to 32 MiB on a heap, where attention's blocks leave gaps that
        # no cost could foresee. This holds for the rest of the process.
        if hasattr(_LIBC, "mallopt"):
            _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)

    def at_layer(self, number: int, rounded: bool) -> None:
        self.lockstep.wait((number, _BEFORE_EXPERTS, rounded))

    def at_expert(self, number: float, rounded: bool) -> None:
        stop = (self._stop[0], number, rounded)
        if stop != self._stop:
            self.lockstep.wait(stop)

    def release(self) -> None:
        self.layer.clear()
        self.expert.clear()
        # glibc keeps what each thread has freed, and every pass has a thread.
        if hasattr(_LIBC, "malloc_trim"):
            _LIBC.malloc_trim(0)

    def _advance(self, stop: Stop) -> None:
        if stop[0] != self._stop[0]:
            self.release()
            self._on_layer(int(stop[0]))
        elif stop[1] != self._stop[1]:
            self.expert.clear()
        self._stop = stop
