"""Stands in for the graph runners: their real classes, with a replay that runs the model."""

from typing import Any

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
