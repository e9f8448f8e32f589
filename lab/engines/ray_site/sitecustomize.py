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
