"""Follows how far a GPU has come through the work that its rank has queued.

The device writes a mark to pinned memory ahead of each collective, and after each step. Reading
one needs no call of CUDA, which could block behind a stuck launch or spoil a graph's capture.
"""

import ctypes
from collections.abc import Callable
from functools import partial

import torch

from infersan.events.collectives import Backlog
from infersan.instrument.collectives.branch import Branch
from infersan.trace.journal import Lane

_LANES = 127
_STEPS = 256  # more ends than an engine queues
_LOW = 0xFFFF_FFFF


class Marks:
    """A lane's word has a sequence number in its high half. A graph counts on from there in the
    low half. The first word counts the ends of steps."""

    def __init__(self, device: int, give_up: Callable[[str], None], *, in_graphs: bool) -> None:
        driver = ctypes.CDLL("libcuda.so.1")
        self._write = driver.cuStreamWriteValue64_v2
        self._write.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint
        self._stream = partial(torch._C._cuda_getCurrentRawStream, device)
        self._give_up = give_up
        with torch.inference_mode(False):
            self._memory = torch.zeros(1 + _LANES, dtype=torch.int64, device="cpu", pin_memory=True)
        self._words, self._address = self._memory.numpy().view("uint64"), self._memory.data_ptr()
        self._lanes: list[Lane] = []
        self._ends, self._steps = 0, [0] * _STEPS
        self._is_on = True
        self.branch: Branch | None = None
        reason = "its graphs are saved for another process"
        if in_graphs:
            try:
                self.branch = Branch(driver, device, self._memory.view(torch.int32))
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
        if not self.branch:
            give_up(f"which GPU has stopped inside a graph: {reason}")

    def follow(self, lane: Lane) -> None:
        """Call before the lane's first entry."""
        if self._is_on and len(self._lanes) < _LANES:
            self._lanes.append(lane)
            lane.mark = partial(self._mark, self._address + 8 * len(self._lanes))
            if self.branch:
                lane.mark_in_graph = partial(self.branch.write, 2 * len(self._lanes))

    def end(self, step: int, stream: int | None = None) -> None:
        """`stream` is the handle of the one that the step ran on, unless that is the current."""
        self._steps[self._ends % _STEPS] = step
        self._mark(self._address, self._ends + 1, stream)
        self._ends += 1

    def read(self) -> Backlog | None:
        """On any thread."""
        ends, *words = self._words[: 1 + len(self._lanes)].tolist()
        behind = []
        for lane, word in zip(self._lanes, words, strict=False):
            count = lane.count
            left = (count - (word >> 32) - (word & _LOW)) & _LOW
            # A graph that is launched past torch marks calls that were never counted.
            if 0 < left < _LOW // 2 and lane.listing.group:
                behind.append((lane.listing.group, count - left))
        left = (self._ends - (ends >> 32)) & _LOW
        step = self._steps[(ends >> 32) % _STEPS] if 0 < left <= _STEPS else None
        return Backlog(behind, step) if self._is_on else None

    def _mark(self, address: int, number: int, stream: int | None = None) -> None:
        stream = self._stream() if stream is None else stream
        if self._is_on and (error := self._write(stream, address, number << 32, 0)):
            self._is_on = False
            self._give_up(f"how far the GPU has come: its driver refused a mark with error {error}")
