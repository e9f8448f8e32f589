"""Runs a sampled step once without its graph, and leaves no trace of that run.

The run without goes first: the graph then writes the same slots of the KV cache over it.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from infersan.events import Prepared
from infersan.events.graphs import Shadowed
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.transfer import connectors
from infersan.instrument.vllm.worker.runner import RunnerReader

RULE = "graph.shadow"
_MOST_STATE_BYTES = 256 << 20
_ROUNDINGS, _LEAST_TOLERANCE = 16, 1e-3
# A rounding can send a token to another expert, or to another value of a coarse type.
_COARSE_TOLERANCE = 0.5
_RESTORABLE = "AttentionSpec", "WindowSpec", "MambaSpec"


class Call(NamedTuple):
    """The model's call in a full graph's capture. Its tensors are the graph's own buffers."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: Any
    output: Any


class Shadow:
    def __init__(self, recorder: Recorder, reader: RunnerReader, rank: WorkerLink) -> None:
        self.is_due = self.is_capturing = False
        self._recorder, self._reader, self._rank = recorder, reader, rank
        self._guard = Guard(recorder, "the run without a graph", [RULE])
        self._guard.on_trip.append(lambda: setattr(reader, "shadows", 0))
        self._has_peers = reader.runner.vllm_config.parallel_config.world_size > 1
        self._model: Any = None
        self._call: Call | None = None
        self._batch: Prepared | None = None

    def prepare(self) -> None:
        """Call ahead of the captures."""
        settings, config = self._recorder.settings, self._reader.runner.vllm_config
        if self._model is not None or not settings.deep or RULE not in self._rank.rules:
            return
        if reason := obstacle(self._reader.runner):
            self._recorder.not_covered([RULE], reason)
        else:
            cls = type(self._reader.runner.get_model())
            self._guard(table.MODEL_CALL.patch, cls, self._on_call)
            self._reader.shadows = config.parallel_config.world_size * self._guard.on

    def take_call(self) -> Call | None:
        call, self._call = self._call, None
        return call

    def around_replay(self, call: Call, replay: Callable[[], Any]) -> Any:
        context = copy.copy(call.context)
        context.attn_metadata = self._reader.metadata
        expected = self._without_graph(call.args, call.kwargs, context)
        result = replay()
        self._compare("full", expected, call.output)
        return result

    def _on_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """On the class, outside whatever is compiled. A hook on the module would be traced."""
        from vllm.forward_context import get_forward_context
        from vllm.utils.torch_utils import weak_ref_tensor

        runner, shadow = self._reader.runner, weakref.ref(self)
        self._model = lambda *args, **kwargs: call(runner.get_model(), *args, **kwargs)
        identity = id(runner.get_model())

        def remember(self: Shadow, args: Any, kwargs: Any, output: Any) -> None:
            context = copy.copy(get_forward_context())
            context.attn_metadata = None
            # A real reference would keep the graphs from sharing that memory.
            self._call = Call(args, kwargs, context, weak_ref_tensor(_hidden(output)))

        def on_call(module: Any, *args: Any, **kwargs: Any) -> Any:
            self = shadow()
            if self is None or id(module) != identity or not (self.is_due or self.is_capturing):
                return call(module, *args, **kwargs)
            if self.is_capturing:
                output = call(module, *args, **kwargs)
                if self.is_capturing:
                    self._guard(remember, self, args, kwargs, output)
                return output
            context = get_forward_context()
            if context.cudagraph_runtime_mode.name != "PIECEWISE":
                return call(module, *args, **kwargs)
            expected = self._without_graph(args, kwargs, copy.copy(context))
            output = call(module, *args, **kwargs)
            self._compare("piecewise", expected, output)
            return output

        return on_call

    def _without_graph(self, args: Any, kwargs: Any, context: Any) -> Any:
        self.is_due, self._batch = False, self._reader.live
        saved = self._batch and self._guard(self._save, self._batch)
        if saved is None and not self._has_peers:
            return None
        if saved is None:
            # The other ranks wait in the second run's collectives. Without metadata, as in vLLM's
            # memory profiling, no layer touches its state.
            context.attn_metadata = None
        try:
            return self._run(args, kwargs, context, saved)
        except Exception as error:
            self._guard.trip(error)
            return None

    def _save(self, batch: Prepared) -> list[tuple[Any, Any, Any]] | None:
        states = list(self._states(batch))
        if sum(len(blocks) * state[0].nbytes for state, blocks in states) > _MOST_STATE_BYTES:
            self._recorder.not_covered([RULE], "steps with over 256 MiB of recurrent state")
            return None
        return [(state, blocks, state.index_select(0, blocks)) for state, blocks in states]

    def _run(self, args: Any, kwargs: Any, context: Any, saved: Any) -> Any:
        from vllm.config import CUDAGraphMode
        from vllm.forward_context import override_forward_context

        context.cudagraph_runtime_mode, context.moe_layer_index = CUDAGraphMode.NONE, 0
        args, kwargs = map(_spare, args), {name: _spare(value) for name, value in kwargs.items()}
        device = self._reader.runner.device
        try:
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                override_forward_context(context),
            ):
                hidden = _hidden(self._model(*args, **kwargs))
        finally:
            for state, blocks, rows in saved or ():
                state.index_copy_(0, blocks, rows)
        if saved is None or self._batch is None:
            return None
        return hidden[: sum(self._batch.counts)].clone()

    def _states(self, batch: Prepared) -> Iterator[tuple[Any, Any]]:
        """Each recurrent buffer, with the rows of it that the step may write."""
        runner = self._reader.runner
        modules = runner.vllm_config.compilation_config.static_forward_context
        for g, group in enumerate(runner.kv_cache_config.kv_cache_groups):
            caches = (getattr(modules.get(name), "kv_cache", None) for name in group.layer_names)
            states = [state for cache in caches if isinstance(cache, tuple) for state in cache]
            if states:
                tables = (self._reader.read(slot).tables[g] for slot in batch.slots)
                ids = sorted({0, *(block for table in tables for block in table)})
                blocks = torch.tensor(ids, pin_memory=states[0].is_cuda)
                blocks = blocks.to(states[0].device, non_blocking=True)
                yield from ((state, blocks) for state in states)

    def _compare(self, path: str, expected: Any, output: Any) -> None:
        if expected is not None and self._batch is not None:
            self._guard(self._judge, path, expected, _hidden(output), self._batch)

    def _judge(self, path: str, expected: Any, found: Any, batch: Prepared) -> None:
        from vllm import envs
        from vllm.utils.gpu_sync_debug import gpu_sync_allowed

        tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(expected.dtype).eps)
        config = self._reader.runner.vllm_config
        model = config.model_config
        if model.is_moe or model.quantization or "8" in config.cache_config.cache_dtype:
            tolerance = _COARSE_TOLERANCE
        one, other = expected.float().flatten(1), found[: len(expected)].float().flatten(1)
        distances = (one - other).norm(dim=1) / one.norm(dim=1).clamp_min(1e-30)
        # A NaN on both sides is `device.finite`'s.
        distances = torch.where(one.isnan().any(1), 0.0, distances.nan_to_num(float("inf")))
        with gpu_sync_allowed():
            by_token = distances.cpu().numpy()
        by_row = np.maximum.reduceat(by_token, np.cumsum([0, *batch.counts[:-1]])).tolist()
        tolerance = 0.0 if envs.VLLM_BATCH_INVARIANT else tolerance
        self._rank.send(Shadowed(path, batch.requests, by_row, tolerance))


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _spare(value: Any) -> Any:
    """A model may add its first residual into its input."""
    return value.clone() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def obstacle(runner: Any) -> str:
    """What `options` cannot tell from the configuration."""
    transfer, groups = runner.vllm_config.kv_transfer_config, runner.kv_cache_config.kv_cache_groups
    specs = {type(spec).__name__ for group in groups for spec in compat.layer_specs(group)}
    # From 0.35 on a spec gives only the layout, and a ring's is that of plain attention.
    managers = {getattr(group, "manager_cls", object).__name__ for group in groups}
    if transfer and (connectors.NIXL not in transfer.kv_connector.upper() or "MambaSpec" in specs):
        return "a KV connector, which the second run would disturb"
    if "CircularBufferManager" in managers or not all(s.endswith(_RESTORABLE) for s in specs):
        return "caches whose state cannot be put back"
    if any(hasattr(module, "deepstack_input_embeds") for module in runner.get_model().modules()):
        return "a model whose forward pass uses up its deepstack buffers"
    if getattr(getattr(runner, "cudagraph_manager", None), "use_breakable_cg", False):
        return "breakable graphs"
    return ""
