"""Hooks on a worker's half of any KV connector, through the interface that they all share."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from infersan.events import RequestId
from infersan.events.transfers import Completion, DigestOrder, LoadOrder, TransferReport
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.instrument.vllm.transfer import connectors
from infersan.instrument.vllm.transfer.layers import LayerWatch
from infersan.instrument.vllm.transfer.nixl import NixlWatch
from infersan.instrument.vllm.transfer.outbox import Outbox
from infersan.instrument.vllm.transfer.scheduler_side import ORDERS
from infersan.patches import Call, around

Pending = dict[int, Callable[[], list[Any] | None]]  # checksums, by the serial of their order


class WorkerConnector:
    def __init__(
        self, recorder: Recorder, rank: WorkerLink, guard: Guard, runner: Any, connector: Any
    ) -> None:
        self._recorder = recorder
        self._rank = rank
        self._guard = guard
        self._runner = runner
        self._loads: dict[RequestId, LoadOrder] = {}  # asynchronous, and not reported yet
        self._outbox = Outbox()
        self._outputs = itertools.count()
        self._after: list[DigestOrder] = []
        self._digests: Pending | None = None
        self._cache: Any = None
        self._layers: LayerWatch | None = None
        self._layers_guard = Guard(recorder, "the hook on layers' buffers", ["transfer.order"])
        self._gated = False
        self._relayed = True
        self._nixl = NixlWatch(recorder, connector, self._loads)
        table.CONNECTOR.patch(
            connector,
            register_kv_caches=guard.after(partial(self._registered, connector)),
            get_transfer_results=guard.after(self._reported),
            get_block_ids_with_load_errors=guard.after(self._failed),
            shutdown=around(self._on_shutdown),
        )

    def _on_shutdown(self, call: Call) -> Any:
        self._cache = self._layers = None  # they hold the cache's memory
        return call()

    def _failed(self, invalid: Any) -> None:
        if invalid:
            self._outbox.put(TransferReport(invalid=list(invalid)))

    def before_step(self, step: Any, relayed: bool) -> None:
        self._relayed = relayed
        if orders := getattr(step, ORDERS, None):
            self._guard(self._ordered, orders)

    def after_step(self) -> Callable[[], list[TransferReport]]:
        """Returns what to call when the step's output is ready."""
        if self._gated and self._layers:
            self._gated = False
            self._layers_guard(self._layers.after_step)
        while self._after:
            self._guard(self._digest, self._after.pop())
        digests, self._digests, output = self._digests, None, next(self._outputs)

        def reports() -> list[TransferReport]:
            whole = self._outbox.take(output)
            if digests is not None:
                read = {serial: sums for serial, ready in digests.items() if (sums := ready())}
                whole.append(TransferReport(digests=read))
            # The scheduler would take our silence for transfers that have not ended.
            return whole if self._guard.on else [TransferReport(retired=True)]

        return reports

    def _registered(self, connector: Any, _result: Any, kv_caches: Any, *_: Any, **__: Any) -> None:
        from infersan.instrument.vllm.transfer.buffers import CacheBuffers  # it needs torch

        runner, nixl = self._runner, self._nixl
        # The seal is the lease's, and the sample of the weights is the identity's.
        on_buffers = "transfer.content", "transfer.lease", "transfer.identity"
        guard = Guard(self._recorder, "the hook on the cache's buffers", on_buffers)
        self._cache = cache = CacheBuffers(runner, kv_caches, guard, nixl.is_plain)
        if connectors.label(connector) == connectors.NIXL or self._recorder.settings.deep:
            cache.prepare_checksums()
        nixl.registered(cache)
        self._outbox.put(TransferReport(cache=cache.report()))
        watched = self._recorder, self._rank, runner.vllm_config, connector, kv_caches
        self._layers = self._layers_guard(LayerWatch, *watched)

    def _ordered(self, orders: Any) -> None:
        self._digests = {}  # even none makes an answer, which the scheduler's checks wait for
        for request in [r for r, load in self._loads.items() if load.serial in orders.ended]:
            del self._loads[request]
        self._loads.update((load.request, load) for load in orders.loads if load.asynchronous)
        for order in orders.digests if self._relayed else ():
            if order.before:
                self._digest(order)
            else:
                self._after.append(order)
        if self._layers and (loads := [load for load in orders.loads if not load.asynchronous]):
            self._gated = True
            self._layers_guard(self._layers.before_step, loads)

    def _digest(self, order: DigestOrder) -> None:
        if self._digests is not None and self._cache and (read := self._cache.checksums(order)):
            self._digests[order.serial] = read

    def _reported(self, results: Any, *_: Any, **__: Any) -> None:
        settled = self._nixl.settled()
        ended = results.finished_recving or results.finished_sending or results.failed_recving
        if not (settled or ended):
            return
        report = TransferReport(settled=settled, sent=list(results.finished_sending))
        for request in results.failed_recving - results.finished_recving:
            if load := self._loads.get(request):  # it will be reported as finished later
                report.invalid += load.allowed
        for request in results.finished_recving:
            if load := self._loads.pop(request, None):
                failed, wire = request in results.failed_recving, self._nixl.landed(load)
                report.completions.append(Completion(load.serial, time.time_ns(), failed, wire))
        self._outbox.put(report)
