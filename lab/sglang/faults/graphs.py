"""Faults of SGLang's CUDA graphs. They strike as those of `lab.sglang.faults.kv` do."""

from typing import Any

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

    @patch(f"{_GRAPHS}._make_graph_key")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return (
            call(1, *args[1:], **kwargs) if too_small and too_small.pop() else call(*args, **kwargs)
        )
