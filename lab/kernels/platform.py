"""Lets vLLM's CPU platform start from the CUDA wheel, and schedule as it does on a GPU."""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from lab.kernels.operators import supply


def register() -> None:
    supply(init_cpu_memory_env, silu_and_mul)
    _keep_async_scheduling()


def init_cpu_memory_env(*_: object) -> None:
    """Binds memory to a NUMA node, which only affects speed."""


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    """0.30 looks this up even with custom operators off."""
    gate, up = x.chunk(2, -1)
    out.copy_(silu(gate) * up)


def _keep_async_scheduling() -> None:
    """The CPU platform switches async scheduling off; on a GPU it is the default."""
    from vllm.platforms.cpu import CpuPlatform

    original = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: type, config: Any) -> None:
        wanted = config.scheduler_config.async_scheduling
        original(cls, config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
