"""Reads which LoRA slot the kernels are sent to for each row, and what an adapter holds."""

import weakref
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from infersan.events import Prepared
from infersan.events.adapters import Route, Routing
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import table
from infersan.instrument.vllm.scheduler.requests import host_bytes
from infersan.instrument.vllm.worker.runner import RunnerReader

_BASE = Route(-1, 0)


def follow(reader: RunnerReader, guard: Guard) -> None:
    """Both runners activate a step's adapters before they build its attention metadata."""
    routes, rank = RouteReader(reader.runner, guard), reader.rank

    def check(batch: Prepared) -> None:
        if routing := routes.read(batch):
            rank.send(routing)

    reader.on_metadata(lambda _, batch: guard(check, batch))


class _Told(NamedTuple):
    """The device's table is each token's adapter id, looked up in the slots of that moment."""

    ids: Sequence[int]
    slots: list[int | None]

    def route(self, token: int, held: list[int | None]) -> Route:
        if token >= len(self.ids) or self.ids[token] <= 0:
            return _BASE
        slot = self.slots.index(self.ids[token])
        return Route(slot, held[slot] or 0)


class RouteReader:
    """vLLM keeps the table from step to step, so this follows its writes and not the requests
    for one."""

    def __init__(self, runner: Any, guard: Guard) -> None:
        manager = runner.lora_manager._adapter_manager
        self._manager = weakref.proxy(manager)
        self._told: _Told | None = None
        self._seen: object = None
        for kernels in set(manager.punica_wrapper_mapping.values()):
            table.ADAPTER_SLOTS.patch(kernels, guard.after(self._updated))

    def _updated(
        self, _result: Any, mapping: Any, lora_index_to_id: Any, *_: Any, **__: Any
    ) -> None:
        if mapping.type.name == "LANGUAGE":  # an encoder's tokens are not the batch's
            self._told, self._seen = _Told(mapping.index_mapping, [*lora_index_to_id]), None

    def read(self, batch: Prepared) -> Routing | None:
        """None if nothing has changed."""
        told, held = self._told, self._manager.lora_index_to_id
        if told is None or (batch.requests, batch.counts, held) == self._seen:
            return None
        self._seen = [*batch.requests], [*batch.counts], [*held]
        rows = zip(batch.requests, batch.counts, accumulate(batch.counts), strict=True)
        return Routing(
            {
                request: {told.route(end - count, held), told.route(end - 1, held)}
                for request, count, end in rows
                if count
            }
        )


def digest_of(adapter: Any) -> int:
    """Of the weights as they were read, on the host, so the same files give the same digest."""
    digest = 0
    modules = {**adapter.loras, **getattr(adapter, "modules_to_save", {})}
    for _, module in sorted(modules.items()):
        for name, value in sorted(vars(module).items()):
            data = host_bytes(value) if hasattr(value, "numpy") else f"{name}={value}".encode()
            digest = zlib.crc32(data, digest)
    return digest
