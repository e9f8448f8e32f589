"""One SGLang step with a layer-wise load, as the check and the fix both follow it.

All that it sets on the engine's objects is taken off again when the step ends, so the loader,
which starts between steps, and every other step meet the engine as it was.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from infersan.fixes.gating import buffer_proxies, sglang_pools
from infersan.fixes.gating.sglang_pools import LayerBuffers
from infersan.patches import Patch, around

_GRAPH_RUNNERS = ("prefill_cuda_graph_runner", "decode_cuda_graph_runner")


def runner_of(scheduler: Any) -> Any:
    return scheduler.tp_worker.model_runner


def is_loading(runner: Any, batch: Any) -> bool:
    return (
        batch.hicache_consumer_index >= 0
        and getattr(runner.token_to_kv_pool, "layer_transfer_counter", None) is not None
    )


class Load:
    """A subclass hears the step's fetches, waits and graph replays, but none of the loader's."""

    def __init__(self, runner: Any, batch: Any, on_error: Callable[[Exception], None]) -> None:
        self.pool = runner.token_to_kv_pool
        self.counter = self.pool.layer_transfer_counter
        self.index: int = batch.hicache_consumer_index
        self.layers: int = self.counter.num_layers
        # Events are recorded in turn on one stream. A linker's futures resolve in any order.
        self.in_order = hasattr(self.counter, "events")
        self.device = torch.get_device_module(self.pool.device)
        self.survey = sglang_pools.survey(self.pool, self.layers)
        self._runner, self._on_error = runner, on_error
        self._thread: int | None = threading.get_ident()
        self._waiting = False
        self._hooks, self._stand_ins = contextlib.ExitStack(), contextlib.ExitStack()

    def fetched(self, container: LayerBuffers, place: int | None, buffer: Any) -> Any:
        """Returns what the caller is to get."""
        raise NotImplementedError

    def waited(self, layer: int) -> None:
        raise NotImplementedError

    def replays(self, breakable: bool) -> None:
        """Only a breakable graph has plain host code between its pieces."""
        raise NotImplementedError

    def open(self) -> None:
        for container in self.survey.containers:
            table: Any = (
                container.holder if isinstance(container.holder, list) else vars(container.holder)
            )
            stand_in = buffer_proxies.watched(table[container.key], partial(self._fetch, container))
            _put(self._stand_ins, table, container.key, stand_in)
        self._around(self.counter, "wait_until", self._wait)
        if self.in_order:  # a speculative worker goes straight to the events
            self._around(self.counter.events[self.index], "wait", partial(self._wait, direct=True))
        for name in _GRAPH_RUNNERS:
            graphs = getattr(self._runner, name, None)
            if graphs is not None and graphs is not getattr(self._runner, "eager_runner", None):
                breakable = "Breakable" in type(getattr(graphs, "backend", None)).__name__
                self._around(graphs, "execute", partial(self._execute, breakable))

    def close(self) -> None:
        self._thread = None  # for a stand-in that someone has kept
        self._stand_ins.close()
        self._hooks.close()

    def hears(self) -> bool:
        if torch.compiler.is_compiling() or self._waiting or threading.get_ident() != self._thread:
            return False
        return not getattr(self.device, "is_current_stream_capturing", bool)()

    def safely(self, listener: Callable[..., Any], *args: Any) -> Any:
        try:
            return listener(*args) if self._thread and self.hears() else None
        except Exception as error:
            self._thread = None
            self._on_error(error)
            return None

    def _around(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        self._hooks.callback(Patch(owner, name, around(hook)).undo)

    def _fetch(self, container: LayerBuffers, place: int | None, buffer: Any) -> Any:
        if torch.compiler.is_compiling():
            return buffer
        other = self.safely(self.fetched, container, place, buffer)
        return buffer if other is None else other

    def _wait(self, wait: Any, *args: Any, direct: bool = False, **kwargs: Any) -> Any:
        if self._waiting or threading.get_ident() != self._thread:
            return wait(*args, **kwargs)
        self._waiting = True  # a linker fills and broadcasts buffers from within its wait
        try:
            result = wait(*args, **kwargs)
        finally:
            self._waiting = False
        # With another consumer set, that was a wait for some other load, or for none.
        if direct or getattr(self.counter, "consumer_index", None) == self.index:
            self.safely(self.waited, *args, *kwargs.values())
        return result

    def _execute(self, breakable: bool, execute: Any, *args: Any, **kwargs: Any) -> Any:
        self.safely(self.replays, breakable)
        if not breakable:  # compiled code must find the types that it was traced with
            self._stand_ins.close()
            self._hooks.close()
        return execute(*args, **kwargs)


def _put(undo: contextlib.ExitStack, table: Any, key: str | int, value: Any) -> None:
    """Sets `table[key]` until `undo` closes, unless the engine sets it to something else first."""
    before = table[key]

    def restore() -> None:
        if (table.get(key) if isinstance(table, dict) else table[key]) is value:
            table[key] = before

    table[key] = value
    undo.callback(restore)
