"""Sums a worker's weights in turn, for `weights.content`.

All sums are queued on the worker's own thread and stream, between its other calls, so they see no
update half done. They are read when an output has arrived.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from infersan.events.weights import Summed
from infersan.instrument.hooks import Guard
from infersan.instrument.kernels.weight_sums import BATCH_PARTS, Batch, Part, extent, parts
from infersan.instrument.recorder import Recorder
from infersan.patches import Call

RULES = ["weights.content"]
_TURN_SECONDS = 0.5
# The patrol takes the first share of the time, or up to the second to end a round in so long.
_USUAL_SHARE, _MOST_SHARE, _ROUND_SECONDS = 0.001, 0.01, 30.0
# Whole rounds, on either side of a chance for an update, may take this share and this burst.
_EXTRA_SHARE, _BURST_SECONDS = 0.001, 0.1
_LAUNCH_BYTES = 1 << 20  # what a part costs at least


class _Entry(NamedTuple):
    name: str
    module: "weakref.ref[Any]"  # an update must be able to free what it replaces
    key: str
    place: tuple[int, int]  # the tensor's address and extent
    part: Part


class Patrol:
    """An engine's hooks extend it: they tell it of each chance for an update, and give it turns."""

    def __init__(self, recorder: Recorder, *, is_on: bool) -> None:
        self.guard = Guard(recorder, "the patrol of the weights", RULES)
        self.guard.on = is_on
        self.due = math.inf  # of the next turn
        self.unread: deque[tuple[Batch, Summed]] = deque()
        self._recorder = recorder
        self._reading = threading.Lock()
        self._entries: list[_Entry] = []
        self._step = self._next = self._total = self._chances = self._loads = self._loading = 0
        self._planned = self._summed = (-1, -1)  # the chances and loads, at the last plan and round
        self._cost = self._owed = self._credit = self._paid = 0.0
        self._is_awake = True
        self.guard.on_trip += [self.unread.clear, lambda: setattr(self, "due", math.inf)]

    def _models(self) -> Iterator[tuple[str, Any]]:
        """Each with the prefix of its tensors' names."""
        raise NotImplementedError

    def _device_type(self) -> str:
        raise NotImplementedError

    def _moves_experts(self) -> bool:
        raise NotImplementedError

    def _is_shared(self) -> bool:
        """Whether the engine's caller holds the model."""
        return False

    def _begin(self, unwritten: dict[str, bool]) -> None:
        """Takes the first sums, measures what a round costs, and waits for the device."""
        self._chance()
        self._plan()
        if any(key == "weight" and not self._place(its) for _, _, key, its in self._tensors()):
            reason = "weights that are kept on another device, or in a library's own format"
            self._recorder.not_covered(RULES, reason)
        if not self._entries:
            return
        self._launch(1)  # the first use of a kernel loads it
        self._wait()
        began = monotonic()
        self._round()
        self._wait()
        self._paid = monotonic()
        self._cost, self._credit = self._paid - began, math.inf
        self.unread[-1][1].unwritten = unwritten

    def _chance(self) -> None:
        self._chances, self.due = self._chances + 1, 0

    def _on_load(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._loading, self._loads = self._loading + 1, self._loads + 1  # a turn may be under way
        try:
            return call(*args, **kwargs)
        finally:
            self._loading, self._loads = self._loading - 1, self._loads + 1
            self._chance()

    def complete(self) -> None:
        """One whole round, for `infersan.check`."""
        if self._is_awake and not self._loading:
            self.guard(self._round)
        self.guard(self._wait)

    def read(self) -> list[Summed]:
        """The sums that have arrived. On any thread."""
        return self.guard(lambda: [*self._read()]) or []

    def _read(self) -> Iterator[Summed]:
        with self._reading:
            while self.unread and self.unread[0][0].is_done():
                batch, summed = self.unread.popleft()
                summed.sums = batch.read()
                yield summed

    def _wait(self) -> None:
        for batch, _ in self.unread.copy():
            batch.wait()

    def _turn(self, *, wants_round: bool) -> None:
        now, cost = monotonic(), self._cost
        elapsed, self._paid, self.due = now - self._paid, now, now + _TURN_SECONDS
        if self._loading or not cost:  # which warm-up measures
            return
        period = max(min(cost / _USUAL_SHARE, _ROUND_SECONDS), cost / _MOST_SHARE, _TURN_SECONDS)
        self._owed += self._total * min(1, min(elapsed, _ROUND_SECONDS / 3) / period)
        self._credit = min(self._credit + elapsed * _EXTRA_SHARE, max(_BURST_SECONDS, 3 * cost))
        if self._summed[1] != self._loads or (wants_round and self._credit >= cost):
            self._credit = max(0, self._credit - cost)
            self._round()
            return
        self._plan()
        count, entries = 0, self._entries
        while self._owed > 0 and count < len(entries):
            self._owed -= _price(entries[(self._next + count) % len(entries)])
            count += 1
        self._launch(count)

    def _round(self) -> None:
        self._plan()
        if not self._launch(len(self._entries)):
            self._plan()
            self._launch(len(self._entries))
        self._summed, self._owed = (self._chances, self._loads), 0

    def _launch(self, count: int) -> bool:
        """False if a tensor has been replaced, which only code that means to can do."""
        entries = self._entries
        while count:
            chosen = []
            for n in range(min(count, BATCH_PARTS)):
                name, alive, key, place, part = entries[(self._next + n) % len(entries)]
                tensor = module._parameters.get(key) if (module := alive()) is not None else None
                if tensor is None or self._place(tensor) != place:
                    self._chance()
                    return False
                chosen.append((name, tensor, part))
            batch, is_shared = Batch(chosen), self._is_shared()
            summed = Summed(self._step, [], len(entries), self._chances, self._loads, is_shared)
            self.unread.append((batch, summed))
            self._next, count = (self._next + len(chosen)) % len(entries), count - len(chosen)
        return True

    def _plan(self) -> None:
        if self._planned == (self._chances, self._loads):
            return
        self._planned, self._entries, known = (self._chances, self._loads), [], set()
        for name, module, key, tensor in self._tensors():
            if (place := self._place(tensor)) and place not in known:
                known.add(place)
                alive = weakref.ref(module)
                self._entries += [_Entry(name, alive, key, place, part) for part in parts(tensor)]
        self._total = sum(map(_price, self._entries))

    def _tensors(self) -> Iterator[tuple[str, Any, str, Any]]:
        """Parameters only: a buffer may be a cache or a scale that is worked out while serving."""
        moves_experts = self._moves_experts()
        for root, model in self._models():
            for prefix, module in model.named_modules(prefix=root):
                for key, tensor in module._parameters.items():
                    name = f"{prefix}.{key}".lstrip(".")
                    is_moved = moves_experts and ".experts." in name
                    if not (tensor is None or is_moved or key == "workspace"):
                        yield name, module, key, tensor

    def _place(self, tensor: Any) -> tuple[int, int] | None:
        size = tensor.device.type == self._device_type() and extent(tensor)
        return (tensor.data_ptr(), size) if size else None


def _price(entry: _Entry) -> int:
    return entry.part.size + _LAUNCH_BYTES
