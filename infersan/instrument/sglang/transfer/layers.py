"""Follows the waits and the reads of an SGLang step whose cache is loaded layer by layer."""

import re
import weakref
from functools import lru_cache
from typing import Any

import torch

from infersan.events.layers import BufferRead, LayerStep, LayerWait, Restoration
from infersan.events.transfers import LoadOrder
from infersan.fixes.gating import sglang_load
from infersan.fixes.gating.sglang_pools import LayerBuffers
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import table
from infersan.instrument.sglang.transfer import accessors, host_tier
from infersan.patches import Call, around, undo

RULES, _OUTCOME = ["transfer.order"], ["transfer.outcome"]
_ROWS = {row.methods: row for row in (table.LAYER_COUNTER, table.LAYER_EVENT, table.PREFILL_GRAPHS)}
# Kept for each layer, but a request's own scratch, which no load fills.
_NOT_LOADED = re.compile(
    r"_tail|key_state|rope_position|intermediate|replayssm|workspace|staging|request_window"
)
_UNSEEN = (
    "a read ahead of a layer's wait: through a tensor or pointer kept outside the pool, by a "
    "native kernel on a raw buffer, of all layers' recurrent state at once, or on another stream"
)


def attach(recorder: Recorder, scheduler: Any, rank: WorkerLink) -> "LayerWatch | None":
    if {*RULES, *_OUTCOME} <= {*recorder.settings.skip}:
        return None
    guard = Guard(recorder, "the hook on layer-wise loads", [*RULES, *_OUTCOME])
    if not guard(_loads, recorder, scheduler):
        return None
    watch: LayerWatch | None = guard(LayerWatch, recorder, scheduler, rank, guard)
    return watch


def _loads(recorder: Recorder, scheduler: Any) -> bool:
    if getattr(scheduler, "enable_unified_cache_external_linker", False):
        return True  # a linker can be attached while the server runs
    pool = sglang_load.runner_of(scheduler).token_to_kv_pool
    counter = getattr(pool, "layer_transfer_counter", None)
    if counter is not None and type(counter).__name__.startswith("FlexKV"):
        recorder.not_covered(RULES, "FlexKV's layer-wise loads, which no batch announces")
        return False
    return counter is not None


def _host_tier(scheduler: Any) -> Any:
    controller = getattr(getattr(scheduler, "tree_cache", None), "cache_controller", None)
    return getattr(controller, "mem_pool_host", None)


class LayerWatch:
    """Its hooks are on only from `begin` to `end` of a step that loads."""

    def __init__(self, recorder: Recorder, scheduler: Any, rank: WorkerLink, guard: Guard) -> None:
        self._recorder, self._rank, self._guard = recorder, rank, guard
        self._scheduler = weakref.ref(scheduler)
        self._survey = Guard(recorder, "the survey of HiCache's host pools", _OUTCOME)
        self._step: _Step | None = None
        self._host = _host_tier(scheduler)
        self._left_out: set[str] | None = None  # known from the first load on

    def begin(self, batch: Any) -> None:
        if self._step is not None:  # a step that raised had no end
            self._take_off()
        self._guard(self._begin, batch)

    def end(self) -> None:
        if self._step is not None:
            self._guard(self._judge, self._take_off())

    def _begin(self, batch: Any) -> None:
        if batch.hicache_consumer_index < 0:
            return
        runner = sglang_load.runner_of(self._scheduler())
        if sglang_load.is_loading(runner, batch) and batch.forward_mode.is_extend():
            self._step = step = _Step(runner, batch, self._recorder, self._guard)
            if self._host is not None:
                host, self._host = self._host, None
                self._left_out = self._survey(host_tier.left_out, host, step.containers)
                if self._left_out is None:
                    self._recorder.not_covered(_OUTCOME, "which buffers HiCache's host pools copy")
            step.left_out = {*(self._left_out or ())}
            step.open()

    def _take_off(self) -> "_Step | None":
        step, self._step = self._step, None
        try:
            if step is not None:
                step.close()  # even if the guard has tripped
        except Exception as error:
            self._guard.trip(error)
        return step

    def _judge(self, step: "_Step") -> None:
        self._recorder.not_covered(RULES, _UNSEEN)
        if step.is_visible:
            self._rank.send(step.event())
            if self._left_out is not None:
                self._rank.send(step.restoration())


class _Step(sglang_load.Load):
    def __init__(self, runner: Any, batch: Any, recorder: Recorder, guard: Guard) -> None:
        super().__init__(runner, batch, guard.trip)
        self.is_visible = True
        self._recorder = recorder
        self._replayed = False
        self._requests = list(batch.reqs)
        decoding = {id(request) for request in getattr(batch, "decoding_reqs", None) or ()}
        self._loading = [
            r for r in batch.reqs if id(r) not in decoding and r.needs_host_load_back()
        ]
        self._accesses: list[LayerWait | BufferRead] = []
        self._arrived: set[int] = set()
        self._loans: list[tuple[int, str, accessors.Loan]] = []
        self.containers = [s for s in self.survey.containers if not _NOT_LOADED.search(s.name)]
        self._loaded = {container.name for container in self.containers}
        self.left_out: set[str] = set()  # those that the load does not fill, until they are read
        self._unfilled: list[BufferRead] = []

    def _around(self, owner: Any, name: str, hook: Call) -> None:
        self._hooks.callback(undo, _ROWS[name].patch(owner, around(hook)))

    def fetched(self, container: LayerBuffers, place: int | None, buffer: Any) -> Any:
        if container.name not in self._loaded or not isinstance(buffer, torch.Tensor):
            return None
        if (
            container.name in self.left_out
            and not (by := accessors.taker(self.survey.holders)).stores
        ):
            self.left_out.remove(container.name)
            self._unfilled.append(BufferRead(container.name, by.accessor or by.caller))
        if container.recurrent and (place is None or self._replayed):
            return None  # a breakable graph waits for recurrent state in nodes of its own
        layer = self._layer(container, place)
        if layer is None:
            reason = f"reads of the pool's {container.name}, whose layer cannot be told"
            self._recorder.not_covered(RULES, reason)
        if layer is None or layer in self._arrived:
            return None
        by = accessors.taker(self.survey.holders)
        if by.stores:
            return None
        # One call hands out all of a layer's state, whichever part its caller is after.
        loan = accessors.Loan(
            by._replace(is_getter=False) if container.recurrent else by, self.safely
        )
        lent = loan.lend(buffer)
        self._loans.append((layer, self._name(container, layer), loan))
        return lent

    def waited(self, layer: int) -> None:
        layer %= self.layers
        if layer not in self._arrived:
            self._arrived.update(range(layer + 1) if self.in_order else (layer,))
            self._settle(everything=False)
            self._accesses.append(LayerWait(str(layer)))

    def replays(self, breakable: bool) -> None:
        self._replayed, self.is_visible = True, breakable
        where = "the captured pieces of a breakable graph" if breakable else "a graph replay"
        self._recorder.not_covered(RULES, f"the order of waits and reads in {where}")
        if self.left_out:
            self._recorder.not_covered(_OUTCOME, f"reads of {min(self.left_out)} in {where}")

    def event(self) -> LayerStep:
        self._settle(everything=True)
        gates = {
            self._name(container, layer): _covering(layer, self.layers, self.in_order)
            for container in self.containers
            if container.orders
            for place in container.orders[0]
            if (layer := self._layer(container, place)) is not None
        }
        # A request cannot attend to what it loads without reading it, seen or not.
        reads_all = bool(self._loading) and not (self._arrived or self._replayed)
        suspect = reads_all or any(isinstance(access, BufferRead) for access in self._accesses)
        loads = [
            LoadOrder(r.rid, False, ()) for r in (self._readers() if suspect else self._loading)
        ]
        loader = "HiCache" if self.in_order else "the cache linker"
        return LayerStep(loads, loader, gates, self._accesses, False, reads_all)

    def restoration(self) -> Restoration:
        loads = [LoadOrder(r.rid, False, ()) for r in self._readers()] if self._unfilled else []
        return Restoration(loads, "HiCache", len(self.containers), self._unfilled)

    def _readers(self) -> list[Any]:
        """A request admitted after one that loads can hit the same slots, as if they were there."""

        def shares(request: Any, loader: Any) -> bool:
            there = loader.prefix_len - loader.host_loaded_length
            head = slice(max(there, 0) + 1)
            return bool(
                request.prefix_len > there
                and request.extra_key == loader.extra_key
                and request.origin_input_ids[head] == loader.origin_input_ids[head]
            )

        loading = self._loading
        others = [r for r in self._requests if all(r is not loader for loader in loading)]
        return loading + [r for r in others if not loading or any(shares(r, o) for o in loading)]

    def _settle(self, *, everything: bool) -> None:
        loans, self._loans = self._loans, []
        for layer, name, loan in loans:
            if not everything and layer not in self._arrived:
                self._loans.append((layer, name, loan))
            elif by := loan.settle():
                self._accesses.append(BufferRead(name, by))

    def _layer(self, container: LayerBuffers, place: int | None) -> int | None:
        """The earliest that it may be, so that a doubt raises no alarm."""
        if place is None:
            return None
        layer = min((order.get(place, -1) for order in container.orders), default=-1)
        return layer if 0 <= layer < self.layers else None

    def _name(self, container: LayerBuffers, layer: int) -> str:
        return f"layers.{layer + self.pool.start_layer}.{container.name}"


@lru_cache(maxsize=1024)
def _covering(layer: int, layers: int, in_order: bool) -> frozenset[str]:
    return frozenset(map(str, range(layer, layers if in_order else layer + 1)))
