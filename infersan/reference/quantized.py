"""A checkpoint's weights in float32, however they are quantized.

transformers' quantizers work on a whole model, and those for FP8 need a GPU.
"""

import dataclasses
import math
from typing import Any

import torch

from infersan.reference.grids import Grid
from infersan.reference.schemes import Scheme, Schemes
from infersan.reference.settings import NotCoveredError
from infersan.reference.tensors import ALL, Tensors, dtype_of

_SCALES = ("_scale", "_scale_inv")  # both are multiplied with the stored value
_COMPANIONS = (*_SCALES, "_zero_point", "_shape", "_g_idx", "_global_scale")


class Weights:
    def __init__(self, tensors: Tensors, config: Any) -> None:
        self.schemes = Schemes(config)
        self._tensors, self._entries = tensors, tensors.entries
        names = {name.removesuffix("_packed") for name in self._entries}
        self._scales = {n: n + end for n in names for end in _SCALES if n + end in names}
        self.names = names - {name + end for name in self._scales for end in _COMPANIONS}
        self.has_cache_scales = any(name.endswith((".k_scale", ".kv_scale")) for name in names)

    def empty(self, name: str) -> torch.Tensor:
        """A tensor of the weight's shape, with no values."""
        entry = self._entries.get(name) or self._entries[name + "_packed"]
        narrow = entry.dtype.startswith(("F8", "I8")) or name not in self._entries
        if narrow and name not in self._scales:
            raise NotCoveredError(f"the checkpoint lacks the scale of {name}")
        return torch.empty(self._shape(name), device="meta")

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        if name not in self._scales:
            tensor = self._tensors.read(name, rows)
            return tensor.float() if tensor.is_floating_point() else tensor
        shape, scheme = self._shape(name), self._scheme(name)
        values, scale = self._steps(name, rows, scheme), self._tensors.read(self._scales[name])
        if not scale.is_floating_point():
            raise NotCoveredError(f"the scale of {name} is stored as an exponent")
        if values.element_size() > 1 and name in self._entries:
            raise NotCoveredError(f"{name} has a scale, but was saved without being compressed")
        values, scale = values.float(), scale.float()
        order = self._optional(name + "_g_idx")
        if (overall := self._optional(name + "_global_scale")) is not None:
            scale /= overall.float()
        if (zero := self._optional(name + "_zero_point")) is not None:
            if zero.dtype == torch.int32:
                zero = _unpack(zero, scheme.bits, scale.shape, 0)
            values -= _spread(name, zero.float(), shape, rows, scheme.block, order)
        return values.mul_(_spread(name, scale, shape, rows, scheme.block, order))

    def fits(self, name: str, dtype: torch.dtype) -> bool:
        """Whether `dtype` holds the weight with no rounding."""
        return name not in self._scales and dtype_of(self._entries[name]) == dtype

    def inputs(self, name: str) -> Grid | None:
        """How the checkpoint asks for this weight's inputs to be quantized."""
        if name not in self._scales:
            return None
        scheme, module = self._scheme(name), name.rpartition(".")[0]
        if scheme.inputs is None or not scheme.static:
            return scheme.inputs
        scale = self._optional(module + ".input_scale")
        zero = self._optional(module + ".input_zero_point")
        if scale is None:
            raise NotCoveredError(f"the checkpoint lacks {module}.input_scale")
        offset = 0.0 if zero is None else float(zero.float().max())
        return dataclasses.replace(scheme.inputs, scale=float(scale.max()), zero=offset)

    def _scheme(self, name: str) -> Scheme:
        return self.schemes.of(name.rpartition(".")[0])

    def _optional(self, name: str) -> torch.Tensor | None:
        return self._tensors.read(name) if name in self._entries else None

    def _shape(self, name: str) -> tuple[int, ...]:
        if name in self._entries:
            return self._entries[name].shape
        if (saved := self._optional(name + "_shape")) is not None:
            return tuple(saved.tolist())
        packed = self._entries[name + "_packed"]
        each = 8 * packed.size // packed.elements // self._scheme(name).bits
        return (*packed.shape[:-1], packed.shape[-1] * each)

    def _steps(self, name: str, rows: slice, scheme: Scheme) -> torch.Tensor:
        """The stored values, before they are scaled."""
        if name in self._entries:
            return self._tensors.read(name, rows)
        packed = self._tensors.read(name + "_packed", rows)
        return _unpack(packed, scheme.bits, (len(packed), *self._shape(name)[1:]), 1)


def _unpack(packed: torch.Tensor, bits: int, shape: tuple[int, ...], axis: int) -> torch.Tensor:
    try:
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    except ImportError as error:
        raise NotCoveredError("packed weights need compressed-tensors 0.17 or later") from error
    if packed.dtype == torch.int32:
        return unpack_from_int32(packed, bits, torch.Size(shape), packed_dim=axis)
    # Its helper is compiled on first use, which would need a compiler.
    with torch.compiler.set_stance("force_eager"):
        return unpack_fp4_from_uint8(packed, *shape, dtype=torch.float32)


def _spread(
    name: str,
    scale: torch.Tensor,
    shape: tuple[int, ...],
    rows: slice,
    block: tuple[int, ...],
    order: torch.Tensor | None,
) -> torch.Tensor:
    """Gives each of the weight's elements in `rows` its block's scale."""
    scale = scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
    steps = (*[1] * (len(shape) - len(block)), *block)
    for axis, (size, count, step) in enumerate(zip(shape, scale.shape, steps, strict=True)):
        if count == 1:
            continue
        if count != size and count != math.ceil(size / step):
            raise NotCoveredError(f"the scales of {name} do not fit its quantization_config")
        places = torch.arange(size, device=scale.device) // (1 if count == size else step)
        if axis == 0:
            places = places[rows]
        elif order is not None and order.min() >= 0:  # columns were grouped by their activations
            places = order.long()
        scale = scale.index_select(axis, places)
    return scale
