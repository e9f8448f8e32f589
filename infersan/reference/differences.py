"""Refuses models that transformers and a healthy server compute differently.

`python -m lab.architectures` finds these.
"""

import sys
from typing import Any, NamedTuple

from infersan.reference.settings import NotCoveredError

_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAPS = ("final_logit_softcapping", "output_logit_soft_cap")


class Reach(NamedTuple):
    tokens: int  # the most that a passage may have
    reason: str


def check(config: Any, longest: int) -> None:
    text = config.get_text_config()
    _check_rotary(text)
    if getattr(text, "prefix_lm", False):
        raise NotCoveredError("the model's attention is not causal within a prompt")
    if text.model_type == "deepseek_v2" and getattr(text, "norm_topk_prob", False):
        raise NotCoveredError("transformers' DeepSeek-V2 ignores the config's norm_topk_prob")
    if (found := reach(config)) and longest > found.tokens:
        raise NotCoveredError(f"beyond {found.tokens:,} tokens, {found.reason}")


def _check_rotary(config: Any) -> None:
    rotary = getattr(config, "rope_parameters", None) or {}
    for one in (rotary, *rotary.values()):
        if isinstance(one, dict) and one.get("rope_type") in ("dynamic", "longrope"):
            raise NotCoveredError(
                f"transformers scales the rotary type {one['rope_type']} by each sequence's "
                "length and servers by their longest, so the two differ by design"
            )


def reach(config: Any) -> Reach | None:
    """How far the two agree, if only up to some length."""
    text = config.get_text_config()
    if text.model_type == "llama4_text":
        return Reach(int(text.floor_scale), "vLLM scales attention only if its context is long")
    window = getattr(text, "sliding_window", None)
    if not isinstance(window, int) or window <= 0 or not getattr(text, "use_sliding_window", True):
        return None
    if text.model_type in ("cohere2", "cohere2_moe"):
        return Reach(window, "vLLM's window is by design one token wider than transformers'")
    # vLLM gives any model the window that its config names.
    if not (hasattr(type(text), "sliding_window") or hasattr(type(text), "layer_types")):
        return Reach(window, "transformers ignores the config's sliding_window")
    return None


def check_class(model: Any) -> None:
    """Servers choose their code by the config's `architectures`, and transformers by its type."""
    named = model.config.architectures
    if not named or model.config.is_remote_code():
        return
    family = {_spelling(name) for name in vars(sys.modules[type(model).__module__])}
    if family.isdisjoint(map(_spelling, named)):
        raise NotCoveredError(
            f"the config names {named[0]}, but transformers would run {type(model).__name__}"
        )


def _spelling(name: str) -> str:
    return name.lower().replace("_", "").replace("ministral", "mistral")


def head_setting(config: Any) -> str:
    """The setting, if any, by which the language model scales or caps its logits.

    Servers apply it also within a model that can see. Many of transformers' have a plain head.
    """
    settings = vars(config.get_text_config())
    names = [name for name in _SCALES if settings.get(name) != 1] + [*_CAPS]
    return next((name for name in names if settings.get(name)), "")
