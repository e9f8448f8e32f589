"""Stands in for CUDA graphs on a CPU, for the V2 runner of an engine in this process.

Nothing is captured: a replay calls the model again, and `frozen` may alter what it returns. That
drives infersan's hooks and its scheduler's decisions; `scripts/gpu` shows them on real graphs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from infersan.events.graphs import GraphKey
from lab.engines import driver
from lab.faults import patch

ROWS = 8
DECODES = GraphKey(ROWS, ROWS, 1, True, 0)


class Graph:
    def capture_begin(self) -> None:
        pass

    def capture_end(self) -> None:
        pass

    def replay(self) -> None:
        self.run()


def start(
    model: str,
    frozen: Callable[[Any], Any] | None = None,
    *,
    key: GraphKey = DECODES,
    before_capture: Callable[[Any], None] | None = None,
    **options: Any,
) -> Any:
    """Each batch whose rows have one token replays a full graph, unless it is told to run eagerly.

    `before_capture` is given the runner. The result has the `graph`, and infersan's `watch` on it.
    """
    from vllm.plugins import load_general_plugins

    from infersan.instrument.torch import graphs
    from infersan.instrument.vllm import compat
    from infersan.instrument.vllm.worker import steps as worker
    from infersan.instrument.vllm.worker.graphs import GraphWatch

    load_general_plugins()
    graphs.hook(Graph)
    watches: list[GraphWatch] = []
    worker._follow_graphs = lambda *args: watches.append(GraphWatch(*args)) or watches[-1]
    compat.graph_key = lambda *_: key
    mock.patch("vllm.utils.torch_utils.weak_ref_tensor", lambda tensor: tensor).start()
    llm = driver.start(model, **options)
    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    network, llm.graph, llm.watch = runner.get_model(), (graph := Graph()), watches[0]
    llm.watch._starting_captures()
    if before_capture:
        before_capture(runner)
    with mock.patch("torch.cuda.current_stream", lambda: SimpleNamespace(cuda_stream=0)):
        graph.capture_begin()
        runner._dummy_run(ROWS, uniform_decode=True)
        graph.capture_end()
    dispatch, dispatched = runner.cudagraph_manager.dispatch, []

    def on_dispatch(rows: int, tokens: int, *args: Any, **kwargs: Any) -> Any:
        dispatched[:] = [rows] * (rows == tokens)
        return dispatch(rows, tokens, *args, **kwargs)

    runner.cudagraph_manager.dispatch = on_dispatch

    @patch(f"{type(network).__module__}:{type(network).__name__}.__call__")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not dispatched:
            return call(*args, **kwargs)
        from vllm.forward_context import get_forward_context

        from infersan.instrument.vllm.worker.graph_shadow import Call

        output = torch.empty(dispatched.pop(), network.config.hidden_size)
        graph._infersan_captured.call = Call(args, kwargs, get_forward_context(), output)
        forward = network.forward  # below infersan's hook on the call, as a graph is
        graph.run = lambda: output.copy_((frozen or (lambda x: x))(forward(*args, **kwargs)))
        graph.replay()
        return output

    return llm


def in_halves(runner: Any) -> None:
    """For `before_capture`: decodes get metadata for each of vLLM's two micro-batches of the padded
    batch, and the graph reads its block tables. The first half's metadata serves the whole pass."""
    from vllm.v1.worker.gpu.ubatch_utils import create_ubatch_slices

    build, tables = runner.model_state.prepare_attn, runner.block_tables.input_block_tables
    rows = np.array([row.data_ptr() for row in tables[0]])
    mock.patch("infersan.instrument.kernels.pointers.captured_by", lambda _: rows).start()
    patch("vllm.v1.worker.utils:AttentionGroup.get_metadata_builder")(lambda get, *_: get())

    def on_build(batch: Any, mode: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        if batch.num_tokens > batch.num_reqs:
            return build(batch, mode, given, *args, **kwargs)
        padded = SimpleNamespace(
            num_scheduled_tokens=batch.num_scheduled_tokens,
            num_reqs=batch.num_reqs,
            num_reqs_after_padding=ROWS,
            num_tokens_after_padding=ROWS,
        )
        firsts = [half.request_slice.start for half in create_ubatch_slices(padded, 2)]
        halves = [
            build(batch, mode, [t[first:] for t in tables], *args, **kwargs, ubatch_idx=index)
            for index, first in enumerate(firsts)
        ]
        return halves[0]

    runner.model_state.prepare_attn = on_build
