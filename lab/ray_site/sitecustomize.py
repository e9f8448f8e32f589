"""Runs as each process of a Ray cluster starts: an actor asks for its device before any plugin."""

import os
from typing import Any

import wrapt


@wrapt.when_imported("vllm.envs")
def _hide_gpus(_: Any) -> None:
    # Or vLLM switches Triton off. Ray must not see this as it starts, or it has no GPU to offer.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@wrapt.when_imported("vllm.platforms.cpu")
def _name_a_resource(module: Any) -> None:
    # vLLM's CPU platform names no resource for Ray to place workers by. The cluster's are nominal.
    module.CpuPlatform.ray_device_key = "GPU"
    module.CpuPlatform.ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]


@wrapt.when_imported("ray.experimental.channel.accelerator_context")
def _keep_channels_on_the_host(module: Any) -> None:
    def devices(_: Any) -> list[Any]:
        import torch

        return [torch.device("cpu")]

    module.AcceleratorContext.get_accelerator_devices = devices


@wrapt.when_imported("vllm.v1.worker.gpu_model_runner")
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
