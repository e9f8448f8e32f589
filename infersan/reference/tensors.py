"""Reads tensors, or some of their rows, from safetensors files."""

from collections.abc import Iterable
from pathlib import Path

import torch

from infersan.reference.files import Entry, entries
from infersan.reference.settings import NotCoveredError

ALL = slice(None)
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Tensors:
    """It reads and does not map, since mapped pages count as the process's memory, and a file
    that is rewritten under a mapping kills the process."""

    def __init__(self, files: Iterable[Path], device: str) -> None:
        self.entries = entries(files)
        self.device = device

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        entry = self.entries[name]
        shape, offset = entry.shape, entry.offset
        if rows != ALL:
            first, last, _ = rows.indices(shape[0])
            offset += first * (entry.size // shape[0])
            shape = (last - first, *shape[1:])
        tensor = torch.empty(shape, dtype=dtype_of(entry))
        with entry.file.open("rb") as stream:
            stream.seek(offset)
            if stream.readinto(tensor.view(-1).view(torch.uint8).numpy()) != tensor.nbytes:
                raise NotCoveredError(f"{entry.file} changed while it was being read")
        return tensor.to(self.device)


def dtype_of(entry: Entry) -> torch.dtype:
    if entry.dtype not in _DTYPES:
        raise NotCoveredError(f"{entry.file.name} has tensors of type {entry.dtype}")
    return _DTYPES[entry.dtype]
