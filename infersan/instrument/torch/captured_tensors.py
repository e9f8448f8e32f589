"""Finds the long-lived tensors of an engine, and tells later which of them have gone elsewhere."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_MOST_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 24, 1024, 200_000
_REGISTERS = ("_parameters", "_buffers")
_UNNAMED = ("_modules", *_REGISTERS)
_expired, _WEAK = torch.UntypedStorage._expired, attrgetter("reference.cdata")
Steps = tuple[Callable[[Any], Any], ...]


class Place(NamedTuple):
    """The way to a tensor from the roots. Holding the tensor would keep it where it is."""

    name: str
    steps: Steps
    address: int
    end: int


class Loss(NamedTuple):
    name: str
    fate: str
    start: int
    end: int
    noticed: int  # how many graphs had been captured by then; later ones may reuse the memory


class _Storage:
    def __init__(self, storage: Any) -> None:
        self.reference = StorageWeakRef(storage)
        self.start, self.size = storage.data_ptr(), storage.nbytes()
        self.places: list[Place] = []


class CapturedTensors:
    """A weight must stay at its address. Any other attribute may be pointed elsewhere, as long as
    the memory that it had stays allocated."""

    def __init__(self, roots: Callable[[], Mapping[str, Any]], device: str) -> None:
        self._roots = roots
        self._weights: list[Place] = []
        self._storages: dict[int, _Storage] = {}
        self.losses: list[Loss] = []
        for name, steps, tensor, is_weight in _walk(roots()):
            if tensor.device.type != device or tensor.layout != torch.strided or not tensor.numel():
                continue
            with contextlib.suppress(RuntimeError):  # a subclass with no storage of its own
                storage, address = tensor.untyped_storage(), tensor.data_ptr()
                place = Place(name, steps, address, address + _span(tensor))
                if is_weight:
                    self._weights.append(place)
                else:
                    self._storages.setdefault(storage._cdata, _Storage(storage)).places.append(
                        place
                    )

    def __len__(self) -> int:
        return len(self._weights) + len(self._storages)

    def keep(self, is_used: Callable[[int, int], bool]) -> None:
        """Stops looking at what no graph reads."""
        self._weights = [place for place in self._weights if is_used(place.address, place.end)]
        storages = self._storages.items()
        self._storages = {
            key: its for key, its in storages if is_used(its.start, its.start + its.size)
        }

    def look_for_freed(self, captures: int) -> None:
        """It runs after every step that had no full graph, so its loop stays out of Python."""
        for key in [*compress(self._storages, map(_expired, map(_WEAK, self._storages.values())))]:
            lost, roots = self._storages.pop(key), self._roots()
            found = ((place, _find(roots, place)) for place in lost.places)
            # An engine may make new views of the same memory.
            again = next((t for p, t in found if t is not None and t.data_ptr() == p.address), None)
            if again is None:
                name = lost.places[0].name
                self.losses.append(
                    Loss(name, "freed", lost.start, lost.start + lost.size, captures)
                )
            else:
                lost.reference = StorageWeakRef(again.untyped_storage())
                self._storages[again.untyped_storage()._cdata] = lost

    def look_for_moved(self, captures: int) -> None:
        """Weights may come back to their place, so each look judges them anew."""
        self.losses = [loss for loss in self.losses if loss.fate == "freed"]
        roots = self._roots()
        for place in self._weights:
            tensor = _find(roots, place)
            if tensor is None or tensor.data_ptr() != place.address:
                self.losses.append(Loss(place.name, "moved", place.address, place.end, captures))
        for key, storage in self._storages.items():
            tensor = _find(roots, place := storage.places[0])
            now = tensor.untyped_storage() if tensor is not None else None
            if now is not None and now._cdata == key and now.data_ptr() != storage.start:
                end = storage.start + storage.size
                self.losses.append(Loss(place.name, "resized", storage.start, end, captures))


def _find(roots: Any, place: Place) -> Any:
    try:
        for step in place.steps:
            roots = step(roots)
    except (AttributeError, LookupError, TypeError):
        return None
    return roots if isinstance(roots, torch.Tensor) else None


def _span(tensor: Any) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


def _walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Steps, Any, bool]]:
    """Breadth first, so that each tensor gets its shortest name."""
    queue: deque[tuple[Any, str, Steps, bool]] = deque([(roots, "", (), False)])
    seen = {id(roots)}
    while queue and len(seen) < _MOST_OBJECTS:
        owner, name, steps, holds_weights = queue.popleft()
        for key, step, child in _children(owner) if len(steps) < _MOST_DEPTH else ():
            its_name = name if key in _UNNAMED else f"{name}.{key}".lstrip(".")
            if isinstance(child, torch.Tensor):
                yield its_name, (*steps, step), child, holds_weights
            elif id(child) not in seen:
                seen.add(id(child))
                queue.append((child, its_name, (*steps, step), key in _REGISTERS))


def _children(owner: Any) -> Iterator[tuple[Any, Callable[[Any], Any], Any]]:
    if isinstance(owner, dict | list | tuple):
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        for key, child in list(items) if len(owner) <= _MOST_ITEMS else ():
            if isinstance(key, str | int) and _may_hold_tensors(child):
                yield key, itemgetter(key), child
    else:
        for key, child in list(getattr(owner, "__dict__", {}).items()):
            if _may_hold_tensors(child) and "." not in key:
                yield key, attrgetter(key), child


def _may_hold_tensors(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor | torch.nn.Module):
        return True
    if issubclass(kind, dict | list | tuple):
        return len(value) > 0
    module = kind.__module__
    is_engines = module.startswith(("vllm", "sglang", "flashinfer"))
    return is_engines and not any(part in module for part in (".config", ".compilation"))
