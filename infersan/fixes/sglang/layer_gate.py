"""Makes whatever takes a layer's buffer from an SGLang pool wait for that layer's load.

SGLang leaves the wait to each accessor. This moves it to the containers that all of them read.
"""

from types import SimpleNamespace
from typing import Any

import torch

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.gating import sglang_load
from infersan.fixes.gating.sglang_pools import LayerBuffers
from infersan.fixes.patching import Hook, with_stand_in

FIX = Fix(
    name="layer-gate",
    defect="A pool's accessor hands out a layer's memory without waiting for its load",
    cost="In a step with a layer-wise load, each fetch of a buffer passes through Python, and a "
    "graph replay waits for all layers first",
    engines=("sglang",),
)
_open: list["_Gate"] = []  # at most one: a process has one scheduler


class _Counter(SimpleNamespace):
    """Unlike its base, it can be referred to weakly, as the owner of a hook must."""


class _Scheduler(SimpleNamespace):
    """Stands in for SGLang's, which cannot run a batch without a model."""

    def run_batch(self, _batch: Any) -> float:
        return float(sglang_load.runner_of(self).token_to_kv_pool.kv_buffer[0].sum())


def present() -> bool:
    """Whether a pool that has a counter lets a new accessor read a layer ahead of its load."""
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

    buffer = torch.zeros(1, 1)
    counter = _Counter(num_layers=1, consumer_index=0, wait_until=lambda _: buffer.fill_(1))
    # The constructor needs the server's arguments, which are not parsed yet.
    pool = object.__new__(MLATokenToKVPool)
    vars(pool).update(device="cpu", start_layer=0, layer_num=1, kv_buffer=[buffer])
    pool.register_layer_transfer_counter(counter)
    runner = SimpleNamespace(token_to_kv_pool=pool)
    scheduler = _Scheduler(tp_worker=SimpleNamespace(model_runner=runner))
    is_early = not scheduler.run_batch(SimpleNamespace(hicache_consumer_index=0))
    if _open:
        raise RuntimeError("the gate outlived its step")
    return is_early


def hooks() -> list[Hook]:
    scheduler = "sglang.srt.managers.scheduler:Scheduler"
    return with_stand_in(_Scheduler, Hook(scheduler, "run_batch", _before_step, _after_step))


def _before_step(scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
    _after_step()  # a step that raised had no end
    if batch.hicache_consumer_index < 0:
        return
    runner = sglang_load.runner_of(scheduler)
    if sglang_load.is_loading(runner, batch):
        gate = _Gate(runner, batch)
        try:
            gate.open()
        except Exception:
            gate.close()
            raise
        _open.append(gate)


def _after_step(*_: Any, **__: Any) -> None:
    if _open:
        gate = _open.pop()
        gate.close()
        if gate.errors:
            raise gate.errors[0]  # here it switches the fix off, and is reported


class _Gate(sglang_load.Load):
    def __init__(self, runner: Any, batch: Any) -> None:
        self.errors: list[Exception] = []
        super().__init__(runner, batch, self.errors.append)
        # A batch keeps the index of its load through its decodes, when that is long over.
        self._is_prefill = lambda: batch.forward_mode.is_extend()
        self._done: set[tuple[Any, int]] = set()  # a wait holds up one stream only
        # Until the worker says which load is this step's, a wait is for the last step's or none.
        # The worker of an embedding model never says.
        if self.counter.consumer_index != self.index:
            self.counter.set_consumer(self.index)

    def fetched(self, container: LayerBuffers, place: int | None, buffer: Any) -> None:
        if place is None and container.recurrent:
            return  # most prefills begin by clearing their new slots in all layers at once
        last = self.layers - 1
        layers = [last if place is None else order.get(place, last) for order in container.orders]
        self._through(min(max(layers, default=last), last))

    def waited(self, layer: int) -> None:
        self._done.add((self.device.current_stream(), layer))

    def replays(self, breakable: bool) -> None:
        self._through(self.layers - 1)  # what a graph has captured fetches nothing

    def _through(self, last: int) -> None:
        stream = self.device.current_stream()
        for layer in range(max(last, 0) if self.in_order else 0, last + 1):
            if (stream, layer) not in self._done:
                self.counter.wait_until(layer)
                interventions.count(FIX, when=self._is_prefill, per=self)
