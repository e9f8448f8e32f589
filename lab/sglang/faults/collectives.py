"""Defects in the collectives of one of SGLang's ranks. `LAB_FAULT_RANK` picks it; default 1.

`install` puts all of them in. Each strikes a request whose id contains "victim" and the fault's
name, once, in its first step; in its first decode step if the id also contains "decoding".
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from lab.faults import collectives as shared
from lab.faults import named, patch
from lab.faults.link import strike

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"


def left_early(_: Callable[..., Tensor], x: Tensor, dim: int = -1) -> Tensor:
    """Leaves out the step's last collective, and goes on to wait for requests."""
    return torch.cat([x, x], dim)


def lingering(process: Callable[..., Any], *args: Any) -> Any:
    """Is slow between two steps."""
    time.sleep(float(os.environ["LAB_FAULT_SECONDS"]))
    return process(*args)


def cold_gemm(all_reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    """Not a defect: SGLang's first use of a DeepGEMM shape, with a compiler that sleeps."""
    from sglang.srt.layers.deep_gemm_wrapper import compile_utils

    with mock.patch.multiple(
        compile_utils,
        _ENABLE_JIT_DEEPGEMM_PRECOMPILE=True,
        _DO_COMPILE_ALL=True,
        _local_rank_compile_lock=lambda *_: contextlib.nullcontext(),
        _compile_deep_gemm_one_type_all=lambda **_: lingering(int),
    ):
        kind = next(iter(compile_utils.DeepGemmKernelType))
        with compile_utils.deep_gemm_execution_hook(1, 8, 8, 1, kind):
            return all_reduce(x)


DEPTHS = {
    shared.skipped: f"{_GROUP}.all_reduce",
    shared.mis_sized: f"{_GROUP}.all_reduce",
    shared.transposed: f"{_GROUP}.all_reduce",
    shared.partial_sum: f"{_GROUP}.all_reduce",
    shared.slow: f"{_GROUP}.all_reduce",
    shared.killed: f"{_GROUP}.all_reduce",
    shared.compiling: f"{_GROUP}.all_reduce",
    cold_gemm: f"{_GROUP}.all_reduce",
    left_early: f"{_GROUP}.all_gather",
    lingering: f"{_SCHEDULER}.process_batch_result",
}


def install() -> None:
    armed = shared.placed(DEPTHS)
    spent: set[str] = set()

    @patch(f"{_SCHEDULER}.run_batch")
    def _(run: Any, _: Any, args: Any, kwargs: Any) -> Any:
        victim = _due(args[0], spent)
        armed.update({fault: victim for fault in DEPTHS if fault.__name__ in victim})
        return run(*args, **kwargs)


def on_device() -> None:
    """`stuck` stops the GPU ahead of the victim's forward pass, and `stuck_inside` within it."""
    from lab.faults import spin

    spent: set[str] = set()

    @patch("sglang.srt.managers.tp_worker:TpModelWorker.forward_batch_generation")
    def _(forward: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if "stuck" in (victim := _due(args[0], spent)):
            strike("stuck", f"{victim} at {time.time_ns()}")
            spin.stick_later() if "stuck_inside" in victim else spin.stick()
        return forward(*args, **kwargs)

    @patch(f"{_GROUP}.all_reduce")
    def _(all_reduce: Any, _: Any, args: Any, kwargs: Any) -> Any:
        spin.count_down()
        return all_reduce(*args, **kwargs)


def unhurried() -> None:
    """Not a defect: one rank takes `LAB_FAULT_SECONDS` more to start, and to flush its cache."""

    def late(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if _is_ours():
            strike("unhurried", call.__name__)
            time.sleep(float(os.environ["LAB_FAULT_SECONDS"]))
        return result

    for name in ("__init__", "flush_cache"):
        patch(f"{_SCHEDULER}.{name}")(late)


def paddable() -> None:
    """Not a defect: lets torch run the padded and empty batches of data-parallel attention."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1

    @patch("sglang.srt.layers.rotary_embedding.base:RotaryEmbedding.forward_native")
    def _(rotate: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return rotate(*args, **kwargs) if len(args[0]) else args[1:3]


def _due(batch: Any, spent: set[str]) -> str:
    victim = named({request.rid for request in batch.reqs} - spent)
    if victim and ("decoding" not in victim or batch.forward_mode.is_decode()) and _is_ours():
        spent.add(victim)
        return victim
    return ""


def _is_ours() -> bool:
    return dist.get_rank() == int(os.environ.get("LAB_FAULT_RANK", "1"))
