"""Stands in for the graph runners: their real classes, with a replay that runs the model."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from lab.faults import patch

ROWS, TOKENS = 4, 128  # the sizes of the only decode graph and the only prefill graph


def install() -> None:
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from sglang.srt.model_executor.runner.eager_runner import EagerRunner
    from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
    from sglang.srt.model_executor.runner_backend import breakable_cuda_graph_backend

    eagerly = EagerRunner.execute  # as it is before infersan's hook

    def replay(graphs: Any, batch: Any, **_: Any) -> Any:
        return eagerly(graphs.model_runner.eager_runner, batch)

    DecodeCudaGraphRunner.execute = PrefillCudaGraphRunner.execute = replay

    def make(base: type, **attributes: Any) -> Any:
        """Under a platform's own name."""
        attributes["can_run_graph"] = lambda _, batch: len(batch.input_ids) <= TOKENS
        return object.__new__(type("PlatformGraphRunner", (base,), attributes))

    @patch("sglang.srt.managers.scheduler:Scheduler.__init__")
    def _(build: Any, scheduler: Any, args: Any, kwargs: Any) -> None:
        build(*args, **kwargs)
        runner = scheduler.tp_worker.model_runner
        backend = object.__new__(breakable_cuda_graph_backend.BreakableCudaGraphBackend)
        runner.decode_cuda_graph_runner = make(
            DecodeCudaGraphRunner, model_runner=runner, bs=ROWS, captured_req_width=1
        )
        runner.prefill_cuda_graph_runner = make(
            PrefillCudaGraphRunner,
            model_runner=runner,
            backend=backend,
            capture_num_tokens=[TOKENS],
        )


def captured() -> None:
    """With `install`: decode graphs of 1 and `ROWS` rows are captured and replayed through
    infersan's hooks. They read every weight, and run nothing."""
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
    from sglang.srt.model_executor.runner.shape_key import ShapeKey

    from infersan.instrument.sglang import coverage
    from infersan.instrument.torch import graphs

    class Graph:
        def capture_begin(self) -> None: ...

        def capture_end(self) -> None: ...

        def replay(self) -> None: ...

    made, execute = {ShapeKey(size): Graph() for size in (1, ROWS)}, DecodeCudaGraphRunner.execute

    def capture(executor: Any) -> None:
        weights = np.sort([each.data_ptr() for each in executor.model_runner.model.parameters()])
        with (
            mock.patch("torch.cuda.current_stream", lambda: SimpleNamespace(cuda_stream=0)),
            mock.patch("infersan.instrument.kernels.pointers.captured_by", lambda _: weights),
        ):
            for key in made:
                executor.capture_one_shape(key.size)
        executor.backend = SimpleNamespace(_graphs=made)

    def capture_one_shape(_: Any, size: int) -> None:
        made[ShapeKey(size)].capture_begin()
        made[ShapeKey(size)].capture_end()

    def replay(executor: Any, batch: Any, **_: Any) -> Any:
        made[ShapeKey(1 if batch.batch_size == 1 else ROWS)].replay()
        return execute(executor, batch)

    graphs.hook(Graph)
    coverage._of_graphs = lambda *_: ["graph.shadow", "graph.invariance"]
    DecodeCudaGraphRunner.capture, DecodeCudaGraphRunner.execute = capture, replay
    DecodeCudaGraphRunner.capture_one_shape = capture_one_shape
    DecodeCudaGraphRunner.ragged_verify_mode = DecodeCudaGraphRunner.is_dllm = False

    @patch("sglang.srt.managers.scheduler:Scheduler.__init__")
    def _(build: Any, scheduler: Any, args: Any, kwargs: Any) -> None:
        build(*args, **kwargs)
        scheduler.tp_worker.model_runner.decode_cuda_graph_runner.capture()
