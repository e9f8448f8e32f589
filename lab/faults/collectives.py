"""Defects in the collectives of one rank. `LAB_FAULT_RANK` picks the rank; default 1.

`install` puts all of them in. Each strikes a request whose id contains "victim" and the fault's
name, once, in its first step; in its first decode step if the id also contains "decoding". They sit
at three depths of the call, because a hook sees a fault above it differently from one below.
"""

import os
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.faults import named, patch
from lab.faults.link import strike

AllReduce = Callable[[Tensor], Tensor]

_LAYER = "vllm.model_executor.layers.linear:tensor_model_parallel_all_reduce"
_GROUP = "vllm.distributed.parallel_state:GroupCoordinator.all_reduce"
_DEVICE = "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator.all_reduce"


def skipped(_: AllReduce, x: Tensor) -> Tensor:
    return x


def mis_sized(all_reduce: AllReduce, x: Tensor) -> Tensor:
    """Sends a row of padding that no other rank has."""
    return all_reduce(torch.nn.functional.pad(x, (0, 0, 0, 1)))[..., :-1, :]


def retyped(all_reduce: AllReduce, x: Tensor) -> Tensor:
    """As many bytes as the other ranks send, so the transport notices nothing."""
    return all_reduce(x.view(torch.int32)).view(x.dtype).nan_to_num(0, 0, 0).clamp(-9, 9)


def transposed(all_reduce: AllReduce, x: Tensor) -> Tensor:
    """As many bytes as the other ranks send, so the transport notices nothing."""
    return all_reduce(x.mT.contiguous()).mT.contiguous()


def partial_sum(all_reduce: AllReduce, x: Tensor) -> Tensor:
    """Takes part, but keeps its own term in place of the sum."""
    all_reduce(x.clone())
    return x


def slow(all_reduce: AllReduce, x: Tensor) -> Tensor:
    _dawdle()
    return all_reduce(x)


def killed(all_reduce: AllReduce, x: Tensor) -> Tensor:
    signal.raise_signal(signal.SIGKILL)
    return all_reduce(x)


def frozen(all_reduce: AllReduce, x: Tensor) -> Tensor:
    signal.raise_signal(signal.SIGSTOP)
    return all_reduce(x)


def compiling(all_reduce: AllReduce, x: Tensor) -> Tensor:
    """Not a defect: a real torch.compile, whose backend takes as long as `slow` does."""

    def backend(graph: Any, _: Any) -> Any:
        _dawdle()
        return graph.forward

    with torch.compiler.set_stance("default"):
        x = torch.compile(lambda x: x * 1, backend=backend, fullgraph=True)(x)
    return all_reduce(x)


def overfull(all_gatherv: Callable[..., Any], tensors: list[Tensor], **declared: Any) -> Any:
    """Under expert parallelism, dispatches one row more than the rank has declared."""
    return all_gatherv([torch.cat([x, x[:1]]) for x in tensors], **declared)


DEPTHS = {
    skipped: _LAYER,
    mis_sized: _GROUP,
    retyped: _LAYER,
    transposed: _DEVICE,
    partial_sum: _DEVICE,
    slow: _GROUP,
    killed: _DEVICE,
    frozen: _LAYER,
    compiling: _LAYER,
    overfull: "vllm.distributed.parallel_state:GroupCoordinator.all_gatherv",
}


def install() -> None:
    armed = placed(DEPTHS)
    spent: set[str] = set()

    @patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
    def _(execute: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        step = args[0]
        victim = named(set(step.num_scheduled_tokens) - spent)
        due = victim and ("decoding" not in victim or step.num_scheduled_tokens[victim] == 1)
        if due and worker.rank == int(os.environ.get("LAB_FAULT_RANK", "1")):
            spent.add(victim)
            armed.update({fault: victim for fault in DEPTHS if fault.__name__ in victim})
        return execute(*args, **kwargs)


def placed(depths: Mapping[Callable[..., Any], str]) -> dict[Any, str]:
    """Puts each fault around its target. It strikes once when the result names a victim for it."""
    armed: dict[Any, str] = {}

    def around(fault: Callable[..., Any], call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if victim := armed.pop(fault, None):
            strike(fault.__name__, f"{victim} at {time.time_ns()}")
            return fault(call, *args, **kwargs)
        return call(*args, **kwargs)

    for fault, target in depths.items():
        patch(target)(partial(around, fault))
    return armed


def _dawdle() -> None:
    time.sleep(float(os.environ["LAB_FAULT_SECONDS"]))
