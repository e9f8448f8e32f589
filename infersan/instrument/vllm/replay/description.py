"""What the checker must know of a model to judge its audits."""

from typing import Any

from infersan.events.replay import NewAuditor, ServedCheckpoint
from infersan.instrument.links import SchedulerLink
from infersan.instrument.replay.description import dtype_of, obstacle_in_rope


def describe(config: Any, link: SchedulerLink) -> NewAuditor:
    model, cache = config.model_config, config.cache_config
    types = {_dtype(model), str(cache.cache_dtype)} - {"auto"}
    if has_states := any(group.kind == "recurrent" for group in link.layout.groups):
        types |= {str(cache.mamba_cache_dtype), str(cache.mamba_ssm_cache_dtype)} - {"auto"}
    dtype, is_coarse = dtype_of(types, config.device_config.device_type, has_states=has_states)
    has_choices = model.is_moe or getattr(model.hf_text_config, "index_topk", None)
    traits = bool(has_choices), is_coarse or bool(model.quantization), not model.enforce_eager
    checkpoint = _checkpoint(config) if "model.reference" in link.rules else None
    return NewAuditor(link.source, dtype, *traits, checkpoint)


def _dtype(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def _checkpoint(config: Any) -> ServedCheckpoint:
    model = config.model_config
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    is_own = getattr(model.hf_config, "quantization_config", None)
    choices = {
        "dtype": _dtype(model),
        "kv_cache_dtype": str(config.cache_config.cache_dtype),
        "quantization": "" if is_own else str(model.quantization or ""),
        "overrides": overrides,
        "trust_remote_code": bool(model.trust_remote_code),
    }
    return ServedCheckpoint(str(model.model), model.revision, choices, _obstacle(config))


def _obstacle(config: Any) -> str:
    model = config.model_config
    if str(config.load_config.load_format) == "dummy":
        return "the weights are made up, not loaded"
    if callable(model.hf_overrides) or model.hf_config_path:
        return "the model's configuration is changed by code, or read from elsewhere"
    return obstacle_in_rope(model.hf_text_config, "vLLM")
