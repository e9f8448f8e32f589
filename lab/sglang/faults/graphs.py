"""Faults of SGLang's CUDA graphs. They strike as those of `lab.sglang.faults.kv` do."""

from typing import Any
from unittest import mock

from lab.faults import patch
from lab.sglang.faults.kv import _victim

_GRAPHS = "sglang.srt.model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"


def install() -> None:
    old_memory, too_small = [], []

    @patch("sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        batch, runner = args[:2]
        if batch.forward_mode.is_decode():
            if _victim(batch.reqs, "moved_weight"):  # as a reload may
                weight = next(p for n, p in runner.model.named_parameters() if "down_proj" in n)
                old_memory.append(weight.data)
                weight.data = weight.data.clone()
                old_memory[-1].zero_()
            if len(batch.reqs) > 1 and _victim(batch.reqs, "small_graph"):
                too_small.append(True)
        return call(*args, **kwargs)

    @patch(f"{_GRAPHS}.execute")
    def _(call: Any, graphs: Any, args: Any, kwargs: Any) -> Any:
        if not (too_small and too_small.pop()):
            return call(*args, **kwargs)
        captured = graphs.backend._graphs
        smallest = captured[min(captured, key=lambda key: key.size)]
        with mock.patch.dict(captured, dict.fromkeys(captured, smallest)):
            return call(*args, **kwargs)
