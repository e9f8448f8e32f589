"""Faults in the model's arithmetic, which only an audit sees. Install them before the engine
starts: a graph then captures them. They work on a CPU and on a GPU."""

import copy
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from lab.faults import patch

LAYER = "layers.1."
_ATTENTION = "vllm.model_executor.layers.attention:Attention.__init__"


def in_attention(change: Callable[..., Any], layer: str = LAYER) -> None:
    """`change(run, metadata)` replaces the kernel of the layers so named."""

    @patch(_ATTENTION)
    def _(init: Any, module: Any, args: Any, kwargs: Any) -> None:
        init(*args, **kwargs)
        forward = module.impl.forward

        def changed(*its: Any, **named: Any) -> Any:
            def run(metadata: Any) -> Any:
                return forward(*its[:5], metadata, *its[6:], **named)

            return forward(*its, **named) if its[5] is None else change(run, its[5])

        if layer in module.layer_name:
            module.impl.forward = changed


def not_causal() -> None:
    """A prefill's tokens attend to those that follow them."""

    def change(run: Any, metadata: Any) -> Any:
        if metadata.max_query_len > 1:
            metadata = copy.copy(metadata)
            metadata.causal = False
            metadata.scheduler_metadata = None  # FlashAttention 3's plan is for a causal mask
        return run(metadata)

    in_attention(change, "layers.")


def decode_kernel(error: Any = 0.05, layer: str = LAYER) -> None:
    """The decode kernel's result is too large by this share, which may be a tensor."""

    def change(run: Any, metadata: Any) -> Any:
        output = run(metadata)
        return output.mul_(1 + error) if metadata.max_query_len == 1 else output

    in_attention(change, layer)


def rotary_in_decode() -> None:
    """Decodes are rotated for the next position. It takes a model that is not compiled."""
    from vllm.forward_context import get_forward_context

    def shift(_: Any, args: Any, kwargs: Any) -> Any:
        metadata = get_forward_context().attn_metadata
        if metadata and next(iter(metadata.values())).max_query_len == 1:
            return args, kwargs | {"positions": kwargs["positions"] + 1}
        return None

    @patch("vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model")
    def _(load: Any, _: Any, args: Any, kwargs: Any) -> Any:
        model = load(*args, **kwargs)
        model.register_forward_pre_hook(shift, with_kwargs=True)
        return model


def misread_weight(name: str = "model.layers.1.mlp.down_proj.weight") -> None:
    """The loader applies a scale that it should not."""

    @patch("vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights")
    def _(weights: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return ((n, its * 1.5 if n == name else its) for n, its in weights(*args, **kwargs))


def nan_in_decode() -> None:
    decode_kernel(torch.nan)


def slow_replays() -> None:
    """Each step of a replay takes `LAB_FAULT_SECONDS` more."""

    @patch("infersan.instrument.vllm.replay.turns:Turns._ask")
    def _(ask: Any, _: Any, args: Any, kwargs: Any) -> Any:
        time.sleep(float(os.environ["LAB_FAULT_SECONDS"]))
        return ask(*args, **kwargs)
