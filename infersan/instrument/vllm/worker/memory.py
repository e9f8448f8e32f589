"""Notices that a worker's weights were changed, or its KV cache emptied, between two steps.

It goes by the memory itself, so the route does not matter. It looks only after a chance for such a
change, and only ahead of a step with tokens, when all memory must be awake. The sums are queued on
the device before the step's own work, and read when an output has arrived.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from infersan.events import MemoryChange, WorkerSchedule
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.values.samples import as_integers, sample
from infersan.instrument.vllm import table
from infersan.patches import Call, around

RULES = ["kv.written", "kv.identity"]


class _Look(NamedTuple):
    step: int
    weights: list[Any]  # see `_sums`
    is_lost: Callable[[], bool]
    copied: Any  # an event, or None on a CPU


class MemoryWatch:
    def __init__(self, recorder: Recorder, worker: Any, runner: Any) -> None:
        """`runner` is a weak proxy."""
        self.guard = Guard(recorder, "the hook on weights and cache memory", RULES)
        self.is_due = True
        self.is_reporting = False
        self._look: _Look | None = None  # of the step that is running
        self._unread: deque[_Look] = deque()
        self._reading = threading.Lock()
        self._recorder, self._runner = recorder, runner
        self._is_followed = self._is_awake = self._is_cache_due = self._is_released = False
        self._before: list[Any] = []  # the cache's sums, ahead of a call that may discard it
        self._last: tuple[int, list[list[int]]] | None = None  # a step, and the weights' sums
        self._changed_at = 0  # the last step that was the first on its weights
        for row in table.SLEEP, table.DISCARD, table.NEW_CACHE:
            row.patch(worker, around(self._on_change, self._may_discard))

    def _on_change(self, before: Call | None, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if before:
            self.guard(before)
        try:
            return call(*args, **kwargs)
        finally:
            self.is_due = self.guard.on

    def _may_discard(self) -> None:
        """Whether a sleep keeps the cache depends on its backend, so compare."""
        is_awake, self._is_awake, self._is_cache_due = self._is_awake, False, True
        if is_awake:
            self._before = [_block_sums(cache).cpu() for cache in self._caches()]

    def _released(self) -> None:
        self._is_awake, self._is_released = False, True

    def before_step(self, schedule: WorkerSchedule) -> None:
        import torch

        self._is_cache_due |= schedule.header.touched == "memory"
        self.is_due = not schedule.counts
        if self.is_due:
            return
        if not self._is_followed:
            self._follow()
        weights = [*map(_to_host, self._sums())]
        is_lost = self._look_at_cache()
        copied = None if self._runner.device.type == "cpu" else torch.Event()
        if copied is not None:
            copied.record()
        self._look = _Look(schedule.header.step, weights, is_lost, copied)
        self._is_awake = self.is_reporting = True

    def _sums(self) -> list[Any]:
        """A tensor for each device, and last the output head's, which no KV depends on."""
        import torch

        sums: dict[Any, list[Any]] = {}
        for weight in self._weights():
            sums.setdefault(weight.device, []).append(sample(weight).sum())
        head = getattr(getattr(self._runner.get_model(), "lm_head", None), "weight", None)
        is_plain = head is not None and type(head.data) is torch.Tensor and head.data_ptr()
        of_head = sample(head.data).sum() if head is not None and is_plain else torch.zeros(())
        return [*(torch.stack(each) for each in sums.values()), of_head]

    def now(self) -> list[Any]:
        """The weights' sums. It waits for the device."""
        return [each.tolist() for each in self._sums()]

    def has_changed_since(self, step: int) -> bool:
        """Whether the weights may not be those that this step ran on."""
        now = self.now()
        with self._reading:
            looks = [(look.step, [its.tolist() for its in look.weights]) for look in self._unread]
            looks = [self._last, *looks] if self._last else looks
            return self._changed_at > step or any(sums != now for _, sums in looks)

    def after_step(self) -> Callable[[], list[MemoryChange]]:
        """Call the result, on any thread, once this step's output has arrived.

        A pipeline stage may answer before it has run. Its look then goes with a later output.
        """
        look, self._look, self.is_reporting = self._look, None, False

        def changes() -> list[MemoryChange]:
            with self._reading:
                self._unread += [look] if look else []
                found = [*self._read()]
                if self._unread:
                    self.is_reporting = True
                return found

        return lambda: self.guard(changes) or []

    def _read(self) -> Iterator[MemoryChange]:
        while self._unread and ((copied := self._unread[0].copied) is None or copied.query()):
            look = self._unread.popleft()
            sums = [each.tolist() for each in look.weights]
            since, last = self._last or (0, sums)
            self._last = look.step, sums
            self._changed_at = look.step if sums != last else self._changed_at
            change = MemoryChange(look.step, since if sums[:-1] != last[:-1] else 0, look.is_lost())
            if change.weights_since or change.cache_lost:
                yield change

    def _follow(self) -> None:
        self._is_followed = True
        table.WEIGHT_LOAD.patch(self._runner.get_model(), around(self._on_change, None))
        if (extensible := getattr(self._runner, "extensible_kv_cache", None)) is not None:
            table.CACHE_RELEASE.patch(extensible, around(self._on_change, self._released))

    def _look_at_cache(self) -> Callable[[], bool]:
        """A step has written it, so it is lost if it is blank, or if most of it has changed."""
        is_released, before = self._is_released, self._before
        caches = self._caches() if self._is_cache_due and not is_released else []
        self._is_cache_due, self._is_released, self._before = False, False, []
        if not caches:
            return lambda: is_released
        if before:
            after = [_to_host(_block_sums(cache)) for cache in caches]
            return lambda: any(map(_mostly_differs, before, after))
        holds = [_to_host(as_integers(cache).any()) for cache in caches]
        return lambda: not any(holds)

    def _caches(self) -> list[Any]:
        """The first layer's and the last's. An extensible cache's may reach past its memory."""
        import torch

        extensible = getattr(self._runner, "extensible_kv_cache", None)
        caches = [
            cache
            for cache in self._runner.kv_caches
            if type(cache) is torch.Tensor and cache.ndim > 1 and cache.numel()
            if extensible is None or len(cache) == extensible.num_committed_blocks
        ]
        return caches[:1] + caches[1:][-1:]

    def _weights(self) -> Iterator[Any]:
        """Those that the cache depends on, less any that the engine itself moves about."""
        import torch

        config = self._runner.vllm_config
        if _rotates_weights(config):
            reason = "changes to prefetched weights, other than by vLLM's own update calls"
            self._recorder.not_covered(["kv.identity"], reason)
            return
        left_out = ("lm_head", "experts") if config.parallel_config.enable_eplb else ("lm_head",)
        for name, weight in self._runner.get_model().named_parameters():
            data = weight.data
            is_plain = type(data) is torch.Tensor and data.layout == torch.strided
            if is_plain and data.data_ptr() and not any(part in name for part in left_out):
                yield data


def _rotates_weights(config: Any) -> bool:
    """The prefetching offloader has several layers take turns in one buffer."""
    prefetch = getattr(getattr(config, "offload_config", None), "prefetch", None)
    return bool(getattr(prefetch, "offload_group_size", 0))


def _block_sums(cache: Any) -> Any:
    """They wrap around: a wider type would have torch copy the cache."""
    data = as_integers(cache)
    return data.sum(tuple(range(1, data.ndim)), dtype=data.dtype)


def _mostly_differs(before: Any, after: Any) -> bool:
    """A dummy run or a connector's load may change a few blocks of a cache that was kept."""
    if before.shape != after.shape:
        return True
    used = before != 0
    return bool(2 * (before != after)[used].sum() > used.sum())


def _to_host(tensor: Any) -> Any:
    return tensor.to("cpu", non_blocking=True)
