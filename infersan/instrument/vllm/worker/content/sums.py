"""The checksums of one cache group's blocks, and their comparison."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from infersan.events import BlockId, CacheGroup
from infersan.events.content import Flaw
from infersan.instrument.kernels.checksums import BlockChecksums, Pending
from infersan.instrument.vllm import compat
from infersan.instrument.vllm.transfer.buffers import Layer

_KEY = 0x9E3779B97F4A7C15
_WRITE_EVERY_TOKEN = {"Attention", "MLAAttention"}
Flaws = Iterator[tuple[Flaw, BlockId, list[str]]]


class Launch(NamedTuple):
    filled: list[BlockId]
    written: list[bool]  # by a step, not by a connector
    reused: list[bool]  # the sums that are kept are those of the block's last use
    checked: list[BlockId]
    hit: list[BlockId]
    result: Pending


def layers_of(runner: Any, g: int, num_blocks: int) -> list[Layer] | None:
    """None if a block id does not say where the data is. A drafter's layers are left out: it
    rewrites them, and a fault there changes no token."""
    modules = runner.vllm_config.compilation_config.static_forward_context
    group, layers = runner.kv_cache_config.kv_cache_groups[g], []
    drafted = compat.draft_layers(compat.drafter_of(runner))
    for name in (name for name in group.layer_names if name not in drafted):
        bound = getattr(modules.get(name), "kv_cache", None)
        paged: Any = getattr(runner, "kv_caches_by_layer", {}).get(name, bound)
        layer = Layer(name, paged, tuple(bound) if isinstance(bound, tuple | list) else ())
        if layer.states:
            is_plain = all(len(state) == num_blocks for state in layer.states)
        else:
            is_plain = torch.is_tensor(paged) and paged.ndim == 4 and len(paged) % num_blocks == 0
        if not is_plain or getattr(group, "host_resident", False):
            return None
        layers.append(layer)
    return layers


def warm_up(device: torch.device) -> None:
    """One compiled kernel serves every shape."""
    BlockChecksums([torch.zeros((1, 1, 16), dtype=torch.uint8, device=device)])


class GroupSums:
    def __init__(self, runner: Any, layers: list[Layer], group: CacheGroup, blocks: int) -> None:
        config = runner.vllm_config
        views = [(layer, view) for layer in layers for view in layer.views(blocks)]
        self._names = [layer.name for layer, _ in views]
        self._checksums = BlockChecksums([view for _, view in views])
        self._blank = np.array([_blank(view.shape[1:], view.dtype) for _, view in views])
        modules = config.compilation_config.static_forward_context
        # Dummy weights are so small that their keys may round to zero.
        is_trained = config.load_config.load_format != "dummy"
        self._always_written = np.array(
            [
                is_trained
                and not _WRITE_EVERY_TOKEN.isdisjoint(c.__name__ for c in type(module).__mro__)
                and len(layer.cache) // blocks * layer.cache.shape[2] == group.block_size
                for layer, _ in views
                for module in [modules.get(layer.name)]
            ]
        )
        self._is_state = is_trained and group.kind == "recurrent"
        self.block_bytes = sum(view[0].numel() * view.element_size() for _, view in views)
        self.kept = np.zeros((blocks, len(views)), np.uint32)
        self._initial: Pending = lambda: np.zeros((len(views), 0), np.uint32)

    def note_initial(self, count: int) -> None:
        """Call before the first step. What the first blocks hold now counts as blank."""
        self._initial = cache(self.start([*range(count)]))

    def start(self, blocks: list[BlockId]) -> Pending:
        return self._checksums.start(range(len(self._names)), blocks, _KEY)

    def read(self, launch: Launch) -> Flaws:
        """Call in the order of the launches. A changed block keeps its old sums."""
        sums, count = launch.result().T, len(launch.filled)
        if count:
            new, written = sums[:count], self._always_written & np.array(launch.written)[:, None]
            blank = written & ((new == self._blank) | self._is_initial(launch.filled, new))
            same = written & (new == self.kept[launch.filled]) & np.array(launch.reused)[:, None]
            self.kept[launch.filled] = new
            yield from self._flaws("blank", launch.filled, blank)
            yield from self._flaws("unchanged", launch.filled, same & ~blank)
        if launch.checked:
            changed = sums[count:] != self.kept[launch.checked]
            yield from self._flaws("changed", launch.checked, changed)
        if self._is_state and launch.hit:
            # Only a hit says that a state was to be saved in this block.
            blank = self.kept[launch.hit] == self._blank
            yield from self._flaws("blank", launch.hit, blank)

    def _is_initial(self, blocks: list[BlockId], sums: NDArray[np.uint32]) -> NDArray[np.bool_]:
        initial, ids, same = self._initial().T, np.array(blocks), np.zeros(sums.shape, np.bool_)
        known = ids < len(initial)
        same[known] = sums[known] == initial[ids[known]]
        return same

    def is_blank(self, launch: Launch) -> bool:
        return bool((self._blank == launch.result().T).all())

    def accept(self, launch: Launch) -> None:
        """Takes the changed blocks as they are, so that each change is told once."""
        self.kept[launch.checked] = launch.result().T[len(launch.filled) :]

    def _flaws(self, flaw: Flaw, blocks: list[BlockId], marks: NDArray[np.bool_]) -> Flaws:
        for index in np.flatnonzero(marks.any(1)) if marks.any() else ():
            marked = [*zip(self._names, marks[index], strict=True)]
            names = {name: None for name, is_marked in marked if is_marked}
            # A part of a recurrent layer's state may be unused.
            for name in (n for n, is_marked in marked if flaw == "blank" and not is_marked):
                names.pop(name, None)
            if names:
                yield flaw, blocks[index], [*names]


@cache
def _blank(shape: torch.Size, dtype: torch.dtype) -> np.uint32:
    zeros = torch.zeros((1, *shape, dtype.itemsize), dtype=torch.uint8, device="cpu")
    return np.uint32(BlockChecksums([zeros]).start([0], [0], _KEY)()[0, 0])
