"""The rounding that the operator chose, which the yardstick run imitates."""

from typing import Any

import torch

from infersan.reference.grids import Grid
from infersan.reference.quantized import Weights
from infersan.reference.settings import Choices, NotCoveredError

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}
# The grids of the weights and of their inputs. FP8's error is relative, so a block of weights is
# taken a row at a time.
_AT_LOAD: dict[str, tuple[Grid | None, Grid | None]] = {
    "": (None, None),
    "fp8": (Grid("e4m3", "tensor"), Grid("e4m3")),
    "fp8_per_tensor": (Grid("e4m3", "tensor"), Grid("e4m3")),
    "fp8_per_channel": (Grid("e4m3"), Grid("e4m3")),
    "fp8_per_block": (Grid("e4m3", 128), Grid("e4m3", 128)),
}
_CACHES = {
    "fp8": Grid("e4m3", scale=1.0),
    "fp8_e4m3": Grid("e4m3", scale=1.0),
    "fp8_e5m2": Grid("e5m2", scale=1.0),
    "fp8_ds_mla": Grid("e4m3"),
    "fp8_per_token_head": Grid("e4m3"),
    "int8_per_token_head": Grid("int8"),
}
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_ELEMENTS_AT_A_TIME = 1 << 20


class Rounding:
    def __init__(self, choices: Choices, config: Any, weights: Weights) -> None:
        self.dtype = _dtype(choices.dtype.removeprefix("torch."), config)
        self._weights = weights
        at_load = "" if weights.schemes.all or weights.schemes.fp8_cache else choices.quantization
        if at_load not in _AT_LOAD:
            raise NotCoveredError(f"the rounding of the quantization {at_load} is not known")
        self._weight_grid, self._input_grid = _AT_LOAD[at_load]
        self._grids: dict[str, Grid | None] = {}

        cache = choices.kv_cache_dtype
        if cache == "auto" and weights.schemes.fp8_cache:
            cache = "fp8"
        if cache != "auto" and cache not in _CACHES and cache not in _DTYPES:
            raise NotCoveredError(f"the rounding of a KV cache in {cache} is not known")
        self._cache_dtype, self.cache = _DTYPES.get(cache, self.dtype), _CACHES.get(cache)
        if self.cache and self.cache.scale and weights.has_cache_scales:
            self.cache = Grid(self.cache.format, "tensor")  # as calibration would have found
        self._rounds_queries = cache in ("fp8", "fp8_e4m3")

    def weight(
        self, name: str, key: str, values: torch.Tensor, dtype: torch.dtype, matrix: bool
    ) -> None:
        """Rounds `values` in place, since a second copy of a layer would double the memory."""
        if not self._weights.fits(key, dtype):
            for block in values.view(-1).split(_ELEMENTS_AT_A_TIME):
                block.copy_(block.to(dtype))
        if matrix and self._weight_grid and _quantized_at_load(name):
            values.copy_(self._weight_grid.round(values))

    def inputs(self, name: str, key: str, values: torch.Tensor) -> torch.Tensor:
        """Rounds what is multiplied with the parameter `name`, which is stored as `key`."""
        if key not in self._grids:
            at_load = self._input_grid if _quantized_at_load(name) else None
            self._grids[key] = self._weights.inputs(key) or at_load
        grid = self._grids[key]
        return grid.round(values) if grid else values

    def cached(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds keys or values."""
        return self.cache.round(values) if self.cache else values.to(self._cache_dtype).float()

    def queries(self, values: torch.Tensor) -> torch.Tensor:
        """With an FP8 cache, FlashAttention and FlashInfer take their queries in FP8 too."""
        return self.cached(values) if self._rounds_queries else values


def _dtype(name: str, config: Any) -> torch.dtype:
    if name == "auto":
        saved = config.dtype or config.get_text_config().dtype
        # Servers run a float32 checkpoint in 16 bits unless told otherwise. This is the coarser.
        return torch.float16 if saved == torch.float16 else torch.bfloat16
    if name not in _DTYPES:
        raise NotCoveredError(f"the rounding of the dtype {name} is not known")
    return _DTYPES[name]


def _quantized_at_load(name: str) -> bool:
    """The layers' matrices are, but not the head or a router."""
    parts = name.split(".")
    return any(part.isdigit() for part in parts) and _ROUTERS.isdisjoint(parts)
