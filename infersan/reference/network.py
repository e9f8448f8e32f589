"""transformers' model for a checkpoint, built with no weights."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from infersan.reference.files import read_json
from infersan.reference.settings import Choices, NotCoveredError


@contextlib.contextmanager
def failures_not_covered(action: str) -> Iterator[None]:
    """transformers fails in many ways on what it does not support."""
    try:
        yield
    except NotCoveredError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise NotCoveredError(
            f"transformers could not {action}: {type(error).__name__}: {reason}"
        ) from error


@failures_not_covered("read the config")
def configure(folder: Path, choices: Choices) -> Any:
    """The checkpoint's config with the operator's overrides."""
    settings = read_json(folder / "config.json")
    kind = choices.overrides.get("model_type", settings.get("model_type"))
    if kind == "mistral" and "layer_types" in settings | choices.overrides:
        kind = "ministral"  # as AutoConfig has it: Mistral's code gives every layer the window
    if kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
    elif "AutoConfig" not in settings.get("auto_map", {}):
        version = transformers.__version__
        raise NotCoveredError(f"transformers {version} does not know the model type {kind}")
    elif not choices.trust_remote_code:
        raise NotCoveredError("the model needs its own code, and remote code is not trusted")
    else:
        options = {"trust_remote_code": True, "local_files_only": True}
        config_class = type(transformers.AutoConfig.from_pretrained(folder, **options))
    # Through transformers, which decodes the infinities that JSON cannot hold.
    settings, _ = config_class.get_config_dict(folder, local_files_only=True)
    config = config_class.from_dict(_overridden(settings, choices.overrides))
    config.name_or_path = str(folder)
    return config


def _overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, a nested config is updated and any other value is replaced."""
    result = dict(settings)
    for key, value in copy.deepcopy(overrides).items():
        nested = key.endswith("_config") and key != "quantization_config"
        if nested and isinstance(value, dict) and isinstance(result.get(key), dict):
            value = _overridden(result[key], value)
        result[key] = value
    # The rotary settings have an old and a new spelling, and the checkpoint may use the other.
    saved = settings.get("rope_parameters") or {}
    if "rope_scaling" in overrides or "rope_parameters" in overrides:
        old, new = result.pop("rope_scaling", None), result.pop("rope_parameters", None)
        result["rope_parameters"] = (new if "rope_parameters" in overrides else old) or {}
        for key in saved.keys() & {"rope_theta", "partial_rotary_factor"}:
            result["rope_parameters"].setdefault(key, saved[key])
    if "rope_theta" in overrides and result.get("rope_parameters"):
        result["rope_parameters"] = result["rope_parameters"] | {"rope_theta": result["rope_theta"]}
    return result


@failures_not_covered("build the model")
def build(config: Any, dtype: torch.dtype, device: str) -> Any:
    """Parameters stay on the meta device. Buffers that no checkpoint holds are computed."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    options: dict[str, Any] = {"dtype": dtype, "experts_implementation": "eager"}
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
        options["trust_remote_code"] = False
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
        options["trust_remote_code"] = False
    else:
        auto = transformers.AutoModelForCausalLM
        # Only a config that `configure` was trusted to load has a class from outside transformers.
        options["trust_remote_code"] = config.is_remote_code()
        if not options["trust_remote_code"]:
            raise NotCoveredError(f"transformers has no causal model of type {config.model_type}")
    if config.is_encoder_decoder:
        raise NotCoveredError("the model has an encoder and a decoder")
    with torch.device("meta"):
        model = auto.from_config(config, **options).eval()
    for name, buffer in list(model.named_non_persistent_buffers()):
        owner, _, leaf = name.rpartition(".")
        # A buffer that transformers does not fill in must not pass for a real one.
        unset = torch.nan if buffer.is_floating_point() else 0
        setattr(model.get_submodule(owner), leaf, torch.full_like(buffer, unset, device=device))
    model.initialize_weights()
    return model


def decoder(model: Any) -> Any:
    """The part between the tokens and the head."""
    found = model.get_decoder()
    if found is model.get_output_embeddings():  # some models call their head the decoder
        return model.base_model
    # For some models, such as Llama 4, transformers finds the wrapper that holds the head.
    return getattr(found, "model", found) if hasattr(found, "lm_head") else found


def layers(model: Any) -> list[torch.nn.Module]:
    """The decoder's layers: its list of modules with the most parameters."""
    lists = [m for m in decoder(model).modules() if isinstance(m, torch.nn.ModuleList)]
    if not lists:
        raise NotCoveredError(f"{type(model).__name__} has no list of layers")
    return list(max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters())))
