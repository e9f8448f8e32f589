"""A checkpoint's files: its config, and where each tensor lies."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from infersan.reference.settings import NotCoveredError

_EXPERT = re.compile(r"experts\.(?:[a-z_]+)?(\d+)\.")


class Entry(NamedTuple):
    """A tensor in a safetensors file."""

    file: Path
    offset: int
    size: int  # in bytes
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def expert_number(name: str) -> int | None:
    """The expert that a tensor's name gives, where experts are stored one by one."""
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise NotCoveredError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise NotCoveredError(f"{path} is not valid JSON") from error
    if not isinstance(content, dict):
        raise NotCoveredError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. A folder may hold other copies of the weights."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        names = set(read_json(index).get("weight_map", {}).values())
        if names:
            return [folder / name for name in sorted(names)]
    raise NotCoveredError(f"{folder} has no weights in transformers' safetensors format")


def entries(files: Iterable[Path]) -> dict[str, Entry]:
    """Reads the headers. The safetensors package gives no offsets, and maps the whole file."""
    found = {}
    for file in files:
        try:
            size = file.stat().st_size
            with file.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                if length > min(size, 100_000_000):  # the format's limit
                    raise ValueError(length)
                header = json.loads(stream.read(length))
            header.pop("__metadata__", None)
            for name, fields in header.items():
                first, last = fields["data_offsets"]
                if 8 + length + last > size:
                    raise NotCoveredError(f"{file} is cut short")
                shape = tuple(fields["shape"])
                found[name] = Entry(file, 8 + length + first, last - first, fields["dtype"], shape)
        except OSError as error:
            raise NotCoveredError(f"{file} cannot be read: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise NotCoveredError(f"{file} is not a safetensors file") from error
    return found
