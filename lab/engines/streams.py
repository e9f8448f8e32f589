"""Stands in for CUDA streams under vLLM's `SimpleCPUOffloadConnector`, in this process.

A step's writes to the cache count as queued until the engine takes its output. A copy that has not
waited for them runs first: it reads what was there before, and they land on top of what it wrote.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor
from vllm.config import KVTransferConfig

from lab.faults import patch
from lab.faults.scheduler import SCHEDULER

OFFLOAD = "vllm.v1.simple_kv_offload"
_Write = tuple[Tensor, Tensor, Tensor]  # a region, where in it, and the values that are not there


class Compute:
    """The writes that the compute stream has been given and has not carried out."""

    def __init__(self) -> None:
        self._memory: list[tuple[Tensor, Tensor]] = []  # each region, and how it last looked
        self._steps: dict[int, list[_Write]] = {}

    def watch(self, regions: list[Tensor]) -> None:
        words = (region.view(torch.int32) for region in regions)
        self._memory = [(region, region.clone()) for region in words]

    def begin(self, step: object) -> None:
        self._note()
        self._steps[id(step)] = []

    def end(self, step: object) -> None:
        self._note()
        self._steps.pop(id(step), None)

    def drain(self) -> None:
        self._note()
        self._steps = {step: [] for step in self._steps}

    def overtake(self, copy: Callable[[], None]) -> None:
        self._note()
        queued = [write for writes in self._steps.values() for write in writes]
        _swap(queued[::-1])
        copy()
        _swap(queued)
        for region, last in self._memory:
            last.copy_(region)

    def writes(self, blocks: list[int]) -> bool:
        self._note()
        return any(where[blocks].any() for its in self._steps.values() for _, where, _ in its)

    def _note(self) -> None:
        newest = next(reversed(self._steps.values()), [])
        for region, last in self._memory:
            where = region != last
            newest.append((region, where, last[where]))
            last.copy_(region)


def _swap(writes: list[_Write]) -> None:
    for region, where, values in writes:
        there = region[where]
        region[where] = values
        values.copy_(there)


def config(**extra: Any) -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector="SimpleCPUOffloadConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 24, **extra},
    )


def install(on_race: Callable[[], None] = lambda: None) -> None:
    """Call before the engine starts. `on_race` hears of each copy that overtakes a write."""
    from vllm.v1.simple_kv_offload import copy_backend, worker

    compute = Compute()

    class Stream:
        priority_range = staticmethod(lambda: (0, 0))

        def __init__(self, priority: int = 0) -> None:
            pass

        def wait_event(self, _: object) -> None:
            compute.drain()

    def event() -> Any:
        return SimpleNamespace(record=lambda _: None, query=lambda: True, synchronize=lambda: None)

    class Torch(wrapt.ObjectProxy):
        cuda = SimpleNamespace(Stream=Stream, current_stream=Stream)
        Event = staticmethod(event)

    on_device: list[dict[str, Tensor]] = []

    @torch.inference_mode()
    def copy_blocks(sources: list[int], targets: list[int], ends: Any) -> None:
        def copy() -> None:
            for name, region in ends[0].items():
                ends[1][name][targets] = region[sources]

        if compute.writes(sources if ends[0] is on_device[0] else targets):
            on_race()
        compute.overtake(copy)

    worker.torch = copy_backend.torch = Torch(torch)
    copy_backend.build_params = lambda sources, targets, *_, **__: (sources, targets)
    copy_backend.copy_blocks = copy_blocks

    @patch(f"{OFFLOAD}.copy_backend:DmaCopyBackend.init")
    def _(init: Any, _: Any, args: Any, kwargs: Any) -> Any:
        on_device.append(args[0])
        compute.watch(list(args[0].values()))
        return init(*args, **kwargs)

    @patch(f"{OFFLOAD}.copy_backend:DmaCopyBackend.launch_copy")
    def _(launch: Any, backend: Any, args: Any, kwargs: Any) -> None:
        """The copying thread is waited for, so that every run is the same."""
        before = len(kwargs["events_list"])
        launch(*args, **kwargs)
        while len(kwargs["events_list"]) == before:
            if not backend._thread.is_alive():
                raise RuntimeError("the copying thread has died")
            time.sleep(0.001)

    @patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
    def _(execute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        compute.begin(args[0])
        return execute(*args, **kwargs)

    @patch(f"{SCHEDULER}.update_from_output")
    def _(update: Any, _: Any, args: Any, kwargs: Any) -> Any:
        compute.end(args[0])
        return update(*args, **kwargs)
