"""Wrong arithmetic that no rule of bookkeeping sees. They need no particular attention backend, and
those inside the model are captured into its graphs."""

import os
import time
from typing import Any

import torch

from lab.faults import patch

_ATTENTION = "sglang.srt.layers.radix_attention:RadixAttention.forward"
MISREAD = "layers.1.post_attention_layernorm"


def _scale() -> float:
    return float(os.environ.get("LAB_FAULT_SCALE", "1.5"))


def _batch(args: Any, kwargs: Any) -> Any:
    return kwargs["forward_batch"] if "forward_batch" in kwargs else args[3]


def decode_off() -> None:
    """The second layer's attention is too large by `LAB_FAULT_SCALE`, in decodes and for drafts."""

    @patch(_ATTENTION)
    def _(attend: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        output, mode = attend(*args, **kwargs), _batch(args, kwargs).forward_mode
        is_struck = layer.layer_id == 1 and (mode.is_decode() or mode.is_target_verify())
        return output * _scale() if is_struck else output


def not_causal() -> None:
    """In a prefill, each token's attention takes in a part of that of the token after it."""

    @patch(_ATTENTION)
    def _(attend: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        output = attend(*args, **kwargs)
        if not _batch(args, kwargs).forward_mode.is_extend_without_speculative():
            return output
        return output.lerp(torch.cat([output[1:], output[-1:]]), 0.5)


def stuck_replay() -> None:
    """A forward pass that is no customer's never ends."""

    @patch("sglang.srt.model_executor.model_runner:ModelRunner._forward_raw")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        time.sleep(3600 * ("replay" in args[0].rids[0]))
        return call(*args, **kwargs)


def misread_weight() -> None:
    """The loader gets the weight named in `LAB_FAULT_WEIGHT` wrong: it takes a norm's for an offset
    from 1, as Gemma's are, and reads a matrix from its second row on."""
    wanted = os.environ.get("LAB_FAULT_WEIGHT", MISREAD)

    def misread(weight: Any) -> Any:
        return weight + 1 if weight.ndim == 1 else weight.roll(-1, 0)

    @patch("sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights")
    def _(read: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return ((n, misread(its) if wanted in n else its) for n, its in read(*args, **kwargs))
