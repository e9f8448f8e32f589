"""What a checkpoint's `quantization_config` prescribes."""

import re
from dataclasses import dataclass
from typing import Any

from infersan.reference.grids import Format, Grid
from infersan.reference.settings import NotCoveredError

_FORMATS = {
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
}
_NUMBERS: dict[tuple[str, int], Format] = {
    ("float", 8): "e4m3",
    ("int", 8): "int8",
    ("float", 4): "e2m1",
}


@dataclass(frozen=True)
class Scheme:
    targets: tuple[str, ...] = ()
    bits: int = 8
    block: tuple[int, ...] = ()  # the rows and columns of a weight that share a scale
    inputs: Grid | None = None
    static: bool = False  # the inputs' scale is in the checkpoint


class Schemes:
    def __init__(self, config: Any) -> None:
        settings = getattr(config, "quantization_config", None) or getattr(
            config.get_text_config(), "quantization_config", {}
        )
        settings = settings or {}
        method = settings.get("quant_method")
        self.fp8_cache = bool(settings.get("kv_cache_scheme"))
        self.all: list[Scheme] = []
        if method == "fp8":
            self.all = [_fp8(settings)]
        elif method == "compressed-tensors":
            self.all = _compressed(settings)
        elif settings:
            raise NotCoveredError(
                f"the checkpoint is quantized with {method or 'an unnamed method'}, "
                "and only fp8 and compressed-tensors can be read"
            )

    def of(self, module: str) -> Scheme:
        """The scheme of a module that has scales. A target by name comes before one by class."""
        named = [s for s in self.all if any(_names(target, module) for target in s.targets)]
        found = named or [s for s in self.all if "Linear" in s.targets or len(self.all) == 1]
        if not found:
            raise NotCoveredError(f"{module} is quantized, but config.json does not say how")
        return found[0]


def _names(target: str, module: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module


def _fp8(settings: dict[str, Any]) -> Scheme:
    block = tuple(settings.get("weight_block_size") or ())
    inputs = Grid("e4m3", block[1] if block else "row")
    return Scheme(block=block, inputs=inputs, static=settings.get("activation_scheme") == "static")


def _compressed(settings: dict[str, Any]) -> list[Scheme]:
    if settings.get("transform_config"):
        raise NotCoveredError("the checkpoint's weights are rotated by a transform_config")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise NotCoveredError("the checkpoint's weights are stored sparsely")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        layout = group.get("format") or settings.get("format", "dense")
        if layout not in _FORMATS:
            raise NotCoveredError(f"the compressed-tensors format {layout} cannot be read")
        weights, inputs = group.get("weights") or {}, group.get("input_activations")
        schemes.append(
            Scheme(
                targets=tuple(group.get("targets", ())),
                bits=weights.get("num_bits", 8),
                block=tuple(weights.get("block_structure") or (1, weights.get("group_size") or 1)),
                inputs=_grid(inputs) if inputs else None,
                static=bool(inputs) and not inputs.get("dynamic"),
            )
        )
    return schemes


def _grid(inputs: dict[str, Any]) -> Grid:
    kind, bits = inputs.get("type", "int"), inputs.get("num_bits", 8)
    if (kind, bits) not in _NUMBERS:
        raise NotCoveredError(f"the checkpoint asks for activations in {kind}{bits}")
    if inputs.get("strategy") == "tensor":
        return Grid(_NUMBERS[kind, bits], "tensor")
    return Grid(_NUMBERS[kind, bits], inputs.get("group_size") or "row")
