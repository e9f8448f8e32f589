"""Follows the waits and the reads of a step whose cache is loaded layer by layer."""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from infersan.events.layers import BufferRead, LayerStep, LayerWait
from infersan.events.transfers import LoadOrder
from infersan.fixes.gating import reads, vllm_layers, vllm_loaders
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.patches import Call, Patch, around

if TYPE_CHECKING:
    from infersan.fixes.gating.access_hooks import LayerHooks, Listener, Use
    from infersan.instrument.vllm.transfer.loaded_states import LoadedStates

RULES = ["transfer.order"]


class LayerWatch:
    """Its hooks are on only from `before_step` to `after_step`: other steps pay nothing."""

    def __init__(
        self,
        recorder: Recorder,
        rank: WorkerLink,
        config: Any,
        connector: Any,
        kv_caches: Mapping[str, Any],
    ) -> None:
        self._recorder, self._rank, self._config = recorder, rank, weakref.proxy(config)
        self._guard = Guard(recorder, "the hook on layer-wise loads", RULES)
        self._connector = weakref.ref(connector)
        self._loads: Sequence[LoadOrder] = ()
        self._patches: list[Patch] = []
        self._listening: dict[str, tuple[LayerHooks, Listener]] = {}
        self._layers: list[vllm_layers.Layer] = []
        self._states: dict[int, tuple[str, Any]] = {}  # by group, if their loads can be checked
        if RULES[0] not in recorder.settings.skip:
            self._guard(self._survey, connector, kv_caches)

    def before_step(self, loads: Sequence[LoadOrder]) -> None:
        if any(load.moves for load in loads) and not self._states:
            reason = "recurrent state that prefix caching copies before a synchronous load starts"
            self._recorder.not_covered(RULES, reason)
        if self._layers or self._states:
            self._guard(self._begin, loads)

    def after_step(self) -> None:
        if not self._loads:
            return
        loads, self._loads = self._loads, ()
        try:
            self._detach()  # even if the guard has tripped
        except Exception as error:
            self._guard.trip(error)
        self._guard(self._judge, loads)

    def _survey(self, connector: Any, kv_caches: Mapping[str, Any]) -> None:
        config = self._config
        modules = config.compilation_config.static_forward_context
        groups = getattr(getattr(connector, "_kv_cache_config", None), "kv_cache_groups", ())
        self._groups = {name: g for g, group in enumerate(groups) for name in group.layer_names}
        if not vllm_loaders.layerwise(connector):
            for name, group in self._groups.items() if self._recorder.settings.deep else ():
                if hasattr(modules.get(name), "get_state_shape"):
                    self._states[group] = name, modules[name].kv_cache
            return
        self._layers = vllm_layers.of(config, kv_caches)
        self._mains = {layer.buffers[0] for layer in self._layers if layer.attends}
        self._gates = {
            name: {name, layer.buffers[0]} if layer.attends else set(layer.buffers)
            for layer in self._layers
            for name in layer.buffers
        }
        for name, waits in self._gates.items():
            target = getattr(modules[name], "kv_sharing_target_layer_name", None)
            waits.update(self._gates.get(target or "", ()))

        unseen = ["through a pointer or tensor kept outside its layer"]
        if config.compilation_config.mode:
            unseen.append("fused into compiled code")
        if config.compilation_config.cudagraph_mode.name != "NONE":
            unseen.append("inside a piecewise graph")
        if config.parallel_config.use_ubatching:
            unseen.append("in a micro-batch")
        reason = f"a read ahead of a layer's wait, if the wait does come: {', '.join(unseen)}"
        self._recorder.not_covered(RULES, reason)

    def _begin(self, loads: Sequence[LoadOrder]) -> None:
        self._detach()  # a step that raised had no end
        self._loads = loads
        self._accesses: list[LayerWait | BufferRead] = []
        self._waited: set[str] = set()
        self._loading: list[Any] = []
        self._full_graph = self._in_connector = False
        self._thread = threading.get_ident()
        connector = self._connector()
        for loader in vllm_loaders.layerwise(connector):
            on_wait = around(self._on_wait, iter(self._layers if loader.counts else ()))
            self._patches += table.CONNECTOR.patch(loader.connector, wait_for_layer_load=on_wait)
        self._patches += table.CONNECTOR.patch(connector, start_load_kv=around(self._on_start))

    def _on_start(self, call: Call, /, forward_context: Any, *args: Any, **kwargs: Any) -> Any:
        states = self._guard(self._before_start) if self._states else None
        started = call(forward_context, *args, **kwargs)
        if states and (left := self._guard(states.left_behind)):
            self._guard(self._rank.send, left)
        self._guard(self._started, forward_context)
        return started

    def _before_start(self) -> "LoadedStates":
        from infersan.instrument.vllm.transfer.loaded_states import LoadedStates  # it needs torch

        return LoadedStates(self._loads, self._states)

    def _on_wait(self, in_turn: Iterator[vllm_layers.Layer], call: Call, layer_name: str) -> Any:
        outer, self._in_connector = self._in_connector, True
        try:
            return call(layer_name)
        finally:
            self._in_connector = outer
            self._guard(self._arrived, layer_name)
            if layer := next(in_turn, None):
                self._guard(self._arrived, layer.buffers[0])

    def _started(self, forward_context: Any) -> None:
        """Not earlier: what a connector fetches as it starts, it may keep."""
        from infersan.fixes.gating import access_hooks

        connector = self._connector()
        self._loading = [loader.connector for loader in vllm_loaders.layerwise(connector)]
        if len(vllm_loaders.members(connector)) > 1:  # the load may be another member's
            self._loading = [member for member in self._loading if _has_orders(member)]
        self._full_graph = vllm_layers.is_full_graph(forward_context)
        if not self._loading or self._full_graph or not vllm_layers.can_hook(self._config):
            return
        modules = self._config.compilation_config.static_forward_context
        for name, waits in self._gates.items():
            if self._waited.isdisjoint(waits) and name not in self._listening:
                hooks = access_hooks.on(modules[name])
                listener = access_hooks.Listener(after=partial(self._guard, self._used, name))
                self._listening[name] = hooks, listener
                hooks.add(listener)

    def _arrived(self, layer: str) -> None:
        if layer not in self._waited:
            self._waited.add(layer)
            self._accesses.append(LayerWait(layer))
            for name in [name for name in self._listening if layer in self._gates[name]]:
                self._stop_listening(name)

    def _used(self, name: str, use: "Use") -> None:
        if self._in_connector or threading.get_ident() != self._thread:
            return
        access = reads.judge(use) if name in self._listening else None
        if access is None:
            return
        # Models fuse the write of new tokens into kernels of any name, ahead of vLLM's attention.
        if access.kind == "unknown" and name in self._mains:
            reason = f"whether {access.by} reads the cache before its layer's wait, or only writes"
            self._recorder.not_covered(RULES, reason)
        else:
            self._accesses.append(BufferRead(name, access.by))
            self._stop_listening(name)

    def _stop_listening(self, name: str) -> None:
        hooks, listener = self._listening.pop(name)
        hooks.remove(listener)

    def _detach(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        for name in list(self._listening):
            self._stop_listening(name)

    def _judge(self, loads: Sequence[LoadOrder]) -> None:
        loading, self._loading = self._loading, []
        if not loading:
            return
        untouched = {
            group
            for group in set(self._groups.values())
            if all(group < len(load.blocks) and not load.blocks[group] for load in loads)
        }
        gates = {n: w for n, w in self._gates.items() if self._groups.get(n) not in untouched}
        names = " and ".join(type(member).__name__ for member in loading)
        self._rank.send(LayerStep(loads, names, gates, self._accesses, self._full_graph))


def _has_orders(connector: Any) -> bool:
    metadata = getattr(connector, "_connector_metadata", None)
    fields = getattr(metadata, "__dict__", None)
    if not fields:
        return metadata is not None
    return not all(isinstance(v, list | tuple | dict | set) and not v for v in fields.values())
