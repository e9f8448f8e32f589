"""Lets vLLM's CPU platform start from the CUDA wheel, and run as it does on a GPU."""

import os
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn.functional import gelu, silu

from lab.kernels.operators import supply


def register() -> None:
    supply(init_cpu_memory_env, silu_and_mul, gelu_tanh_and_mul, gelu_new, gelu_quick)
    _hide_instruction_sets()
    _keep_gpu_layout()
    _run_uncompiled()
    _use_every_core()
    _share_memory_nodes()
    wrapt.register_post_import_hook(_supply_stage_buffers, "vllm.v1.worker.gpu_model_runner")


def init_cpu_memory_env(*_: object) -> None:
    """Binds memory to a NUMA node, which only affects speed."""


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    """0.30 looks this up even with custom operators off."""
    gate, up = x.chunk(2, -1)
    out.copy_(silu(gate) * up)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> None:
    """And this, for Gemma."""
    gate, up = x.chunk(2, -1)
    out.copy_(gelu(gate, approximate="tanh") * up)


def gelu_new(out: Tensor, x: Tensor) -> None:
    """GPT-2 looks this up even with custom operators off."""
    out.copy_(gelu(x, approximate="tanh"))


def gelu_quick(out: Tensor, x: Tensor) -> None:
    """And Qwen2-VL this."""
    out.copy_(silu(1.702 * x) / 1.702)


def _hide_instruction_sets() -> None:
    """vLLM picks more compiled kernels on CPUs that have these; the lab runs alike on all."""
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False


def _keep_gpu_layout() -> None:
    """The CPU platform forces sync scheduling, a worker process and spawn; a GPU does not."""
    from vllm.platforms.cpu import CpuPlatform

    original = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: type, config: Any) -> None:
        asynchronous = config.scheduler_config.async_scheduling
        executor = config.parallel_config.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        original(cls, config)
        config.scheduler_config.async_scheduling = asynchronous
        config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def _run_uncompiled() -> None:
    """Everything runs as plain PyTorch, whatever the command line says.

    On a CPU, torch.compile needs a C++ compiler and takes ten seconds for the smallest helper.
    """
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    original = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: type, config: Any) -> None:
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.custom_ops = ["none"]
        original(cls, config)

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
    torch.compiler.set_stance("force_eager")


def _use_every_core() -> None:
    """On a CPU, the NIXL connector pins the workers of all servers to the same core."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.discover_numa_topology = classmethod(lambda _: [])


def _share_memory_nodes() -> None:
    """On a CPU, each data-parallel rank is assigned a NUMA node of its own, as if it were a GPU."""
    from vllm.utils import cpu_resource_utils

    if hasattr(cpu_resource_utils, "get_worker_memory_nodes"):
        visible = cpu_resource_utils.get_visible_memory_node
        cpu_resource_utils.get_visible_memory_node = lambda _=None: visible(None)


def _supply_stage_buffers(module: Any) -> None:
    """The V1 runner makes a later stage's input buffers in a profiling run, which a CPU skips."""

    def gather(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.model_config.dtype, runner.device
            )
        return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(
        module, "GPUModelRunner.sync_and_gather_intermediate_tensors", gather
    )
