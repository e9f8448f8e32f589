"""Makes every use of a layer's buffers wait for that layer's load.

vLLM waits only inside its attention operators. The sparse indexer runs before them, and recurrent
layers and full graphs never reach them.
"""

import contextlib
import threading
import weakref
from functools import partial
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.gating import access_hooks, vllm_layers, vllm_loaders
from infersan.fixes.gating.gate import LayerGate
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat.v1_dispatch import RUNNER
from infersan.fixes.vllm.support.probing import Blank
from infersan.patches import Call, Patch, around

FIX = Fix(
    name="layer-gate",
    defect="Sparse indexers, recurrent layers and full graphs do not wait for a layer-wise load",
    cost="In a step with such a load, the model waits one attention layer ahead; a full graph "
    "waits for all layers",
    cures=(("transfer.order", "a layer read before its layer-wise load"),),
)
_RUNNERS = RUNNER, "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_gated: "weakref.WeakKeyDictionary[Any, _GatedConnector]" = weakref.WeakKeyDictionary()


def present() -> bool:
    """Whether a buffer that vLLM has bound to a layer can be read, in a step, ahead of its load."""
    name, buffer, layer = "layers.0.indexer.k_cache", torch.zeros(1), torch.nn.Module()
    AttentionLayerBase.bind_kv_cache(layer, buffer)

    class Loader:
        _kv_cache_config = Blank(kv_cache_groups=[Blank(layer_names=[name])])

        def start_load_kv(self, _: Any) -> None:
            buffer.zero_()

        def wait_for_layer_load(self, _: str) -> None:
            buffer.fill_(1)

        def wait_for_save(self) -> None:
            self.wait_for_layer_load(name)

    def step(_: Any) -> float:
        loader.start_load_kv(Blank(attn_metadata={}, cudagraph_runtime_mode=Blank(name="NONE")))
        read = float(layer.kv_cache.sum())
        loader.wait_for_save()
        return read

    loader = Loader()
    config = Blank(compilation_config=Blank(static_forward_context={name: layer}))
    wrapper = mock.Mock(vllm_config=config, worker=Blank(execute_model=step))
    with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", loader):
        return not WorkerWrapperBase.execute_model(wrapper, Blank(has_sync_kv_loads=True))


def hooks() -> list[Hook]:
    return [_around_step(WorkerWrapperBase), Hook(WorkerBase, "__init__", finds=_under_ray)]


def _around_step(owner: Any) -> Hook:
    return Hook(owner, "execute_model", before=_before_step, after=_after_step)


def _under_ray(_worker: Any, vllm_config: Any, *_: Any, **__: Any) -> list[Hook]:
    """Ray's compiled graph steps the model runner itself. A step may pass both hooks."""
    return [*map(_around_step, _RUNNERS)] if vllm_config.parallel_config.use_ray else []


def _before_step(stepped: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
    connector = kv_transfer_state._KV_CONNECTOR_AGENT
    if connector is None:
        return
    if connector in _gated:
        _gated[connector].release()  # a step that raised had no end
    if scheduler_output.has_sync_kv_loads:
        if connector not in _gated:
            _gated[connector] = _GatedConnector(stepped.vllm_config, connector)
        _gated[connector].due = True


def _after_step(*_: Any, **__: Any) -> None:
    connector = kv_transfer_state._KV_CONNECTOR_AGENT
    if connector is not None and (gated := _gated.get(connector)):
        gated.release()
        if gated.error:
            raise gated.error  # here it switches the fix off, and is reported


class _GatedConnector:
    """Takes over a connector's waits, from the start of a step's loads to the end of its model."""

    def __init__(self, config: Any, connector: Any) -> None:
        self.due = False
        self.error: Exception | None = None
        self._gates: list[LayerGate[int]] = []
        self._undo = contextlib.ExitStack()
        if not vllm_loaders.layerwise(connector):
            return
        modules = config.compilation_config.static_forward_context
        self._can_hook = vllm_layers.can_hook(config)
        groups = connector._kv_cache_config.kv_cache_groups
        names = [name for group in groups for name in group.layer_names]
        for name, module in modules.items():
            if getattr(module, "kv_sharing_target_layer_name", None):
                names.append(name)
        self._layers = vllm_layers.of(config, names)
        self._places = {name: n for n, layer in enumerate(self._layers) for name in layer.buffers}
        # This table outlives an engine, so it must not lead back to the connector or the model.
        self._modules = weakref.WeakValueDictionary({n: modules[n] for n in self._places})

        def on_start(start: Call, forward_context: Any, *args: Any, **kwargs: Any) -> Any:
            started = start(forward_context, *args, **kwargs)
            if self.due:
                self.due = False
                self._close(connector, forward_context)
            return started

        def on_save(save: Call, *args: Any, **kwargs: Any) -> Any:
            self._open(len(self._layers) - 1)
            self.release()
            return save(*args, **kwargs)

        Patch(connector, "start_load_kv", around(on_start))
        Patch(connector, "wait_for_save", around(on_save))

    def release(self) -> None:
        self.due, self._gates = False, []
        self._undo.close()

    def _close(self, connector: Any, forward_context: Any) -> None:
        self._thread = threading.get_ident()
        self._waiting = False
        is_hooked = False
        try:
            for loader in vllm_loaders.layerwise(connector):
                self._take_over(loader)
            in_turn = not (
                vllm_layers.is_full_graph(forward_context) or forward_context.ubatch_slices
            )
            if in_turn and self._can_hook:
                for name, place in self._places.items():
                    watched = access_hooks.on(self._modules[name])
                    listener = access_hooks.Listener(before=partial(self._used, place))
                    self._undo.callback(watched.remove, listener)
                    watched.add(listener)
                is_hooked = True
        except Exception as error:
            self.error = error
        interventions.count(FIX)
        self._reached(-1 if is_hooked else len(self._layers))

    def _take_over(self, loader: vllm_loaders.Loader) -> None:
        wait = getattr(loader.connector, vllm_loaders.WAIT)

        def wait_for(place: int) -> None:
            layer = self._layers[place]
            for name in layer.buffers[:1] if loader.counts else layer.buffers:
                try:
                    wait(name)
                except (LookupError, StopIteration):
                    # It need not know of a buffer or a layer that vLLM would never have named.
                    ours = not layer.attends or name != layer.buffers[0]
                    if not (ours or (loader.counts and not all(e.attends for e in self._layers))):
                        raise

        def on_wait(layer_name: str) -> None:
            if layer_name in self._places and not self._waiting:
                self._reached(self._places[layer_name])
            else:
                wait(layer_name)

        self._gates.append(LayerGate(range(len(self._layers)), wait_for).__enter__())
        self._undo.callback(Patch(loader.connector, vllm_loaders.WAIT, lambda _: on_wait).undo)

    def _used(self, place: int) -> None:
        if threading.get_ident() == self._thread and not self._waiting:  # else it is the loader
            self._reached(place)

    def _reached(self, place: int) -> None:
        """Waits as far as the next attention layer, the next place where host code is sure to run.

        What lies between may be a captured graph, or may hold a pointer that no access hook sees.
        """
        last = len(self._layers) - 1
        self._open(next((n for n in range(place + 1, last) if self._layers[n].attends), last))

    def _open(self, place: int) -> None:
        self._waiting = True
        try:
            for gate in self._gates if self._layers else ():
                gate.wait(place)
        finally:
            self._waiting = False
