"""Checks that a recurrent state that is loaded within a step reaches the slot that the step reads.

With prefix caching, vLLM copies the state there before it starts the load. This waits for the
device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from infersan.events.transfers import LeftBehind, LoadOrder


class LoadedStates:
    """Make it just before the load starts. `layers` has one layer's name and states a group."""

    def __init__(
        self, loads: Sequence[LoadOrder], layers: Mapping[int, tuple[str, Sequence[Any]]]
    ) -> None:
        self._layers = layers
        self._moves = [
            (load, group, loaded, running, self._read(group, running))
            for load in loads
            for group, loaded, running in load.moves
            if group in layers
        ]

    def left_behind(self) -> LeftBehind | None:
        """Call once the load is over. A connector may have filled the running slot itself."""
        loads, names = {}, {}
        for load, group, loaded, running, before in self._moves:
            if self._read(group, running) == before != self._read(group, loaded):
                loads[load.request], names[group] = load, self._layers[group][0]
        return LeftBehind([*loads.values()], [*names.values()]) if loads else None

    def _read(self, group: int, block: int) -> list[bytes]:
        with gpu_sync_allowed():
            states = [state[block].cpu() for state in self._layers[group][1]]
        return [state.flatten().view(torch.uint8).numpy().tobytes() for state in states]
