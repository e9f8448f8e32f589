"""Tells when a CUDA graph is about to read memory that no longer holds the tensor it captured."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from infersan.instrument.kernels import pointers
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch.captured_tensors import CapturedTensors

RULES = ["graph.addresses"]
# Between two looks at every weight: in seconds, and as a multiple of one look's cost.
_LEAST_PAUSE, _PAUSE_RATIO = 0.25, 2000


class Capture(NamedTuple):
    number: int
    addresses: Any  # sorted; None if the driver does not tell

    def reads(self, start: int, end: int) -> bool:
        return self.addresses is not None and _any_within(self.addresses, start, end)


class AddressWatch:
    def __init__(
        self, recorder: Recorder, roots: Callable[[], Mapping[str, Any]], device: str
    ) -> None:
        """`roots` are the objects from which the engine's long-lived tensors are found."""
        self.is_stirred = False  # something has run that may move a weight
        self.may_have_freed = False  # code on the host may have grown a buffer
        self._recorder, self._roots, self._device = recorder, roots, device
        self._tensors: CapturedTensors | None = None
        self._captures = 0
        self._read: list[Any] | None = []  # by all graphs since the long-lived tensors were found
        self._looked_in = self._sound_at = self._told_in = 0
        self._look_at = 0.0

    def start_over(self) -> None:
        self._tensors, self._read, self.is_stirred = None, [], True

    def capturing(self) -> None:
        """By the first capture, a warm-up has made the buffers that are made on first use."""
        if self._tensors is None:
            self._tensors = CapturedTensors(self._roots, self._device)

    def captured(self) -> Capture:
        """Call just before the capture ends."""
        try:
            addresses = pointers.captured_by(torch.cuda.current_stream().cuda_stream)
        except pointers.DriverError:
            addresses = None
            reason = "which buffers a graph reads, on this driver"
            self._recorder.not_covered([*RULES, "graph.batch"], reason)
        if self._tensors is not None:
            self._tensors.look_for_freed(self._captures)
        self._captures += 1
        if self._read is not None and addresses is not None:
            self._read.append(addresses)
        return Capture(self._captures, addresses)

    def lost(self, capture: Capture, step: int) -> tuple[dict[str, str], int] | None:
        """Once a step: the fates of the graph's lost tensors, and the first step that may have
        run so. A piecewise step has a graph for each layer, and only its first needs a look."""
        if (tensors := self._tensors) is None:
            return None
        since = step
        if self._looked_in != step:
            self._looked_in = step
            if self.is_stirred or time.monotonic() > self._look_at:
                # With nothing to explain it, a move may be as old as the last look.
                was_sound = not (self.is_stirred or tensors.losses)
                since = self._sound_at + 1 if was_sound else since
                self._look(tensors)
            elif self.may_have_freed:
                tensors.look_for_freed(self._captures)
            self.may_have_freed = False
        if not tensors.losses or self._told_in == step:
            return None
        fates = {
            loss.name: loss.fate
            for loss in tensors.losses
            if capture.number <= loss.noticed and capture.reads(loss.start, loss.end)
        }
        self._told_in = step if fates else self._told_in
        return (fates, since) if fates else None

    def _look(self, tensors: CapturedTensors) -> None:
        if self._read is not None:
            read, self._read = self._read, None
            every = np.unique(np.concatenate([np.zeros(0, np.int64), *read]))
            tensors.keep(lambda start, end: _any_within(every, start, end))
        began = time.monotonic()
        tensors.look_for_freed(self._captures)
        tensors.look_for_moved(self._captures)
        self._look_at = began + max(_LEAST_PAUSE, _PAUSE_RATIO * (time.monotonic() - began))
        self.is_stirred, self._sound_at = False, self._looked_in
        self._recorder.add(f"checks/{RULES[0]}", len(tensors))


def _any_within(addresses: Any, start: int, end: int) -> bool:
    at = int(np.searchsorted(addresses, start))
    return at < len(addresses) and int(addresses[at]) < end
