"""Looks at a worker's weights before it sleeps, and again before it next runs."""

from collections.abc import Iterator
from typing import Any

from infersan.events import WorkerSchedule
from infersan.events.weights import Woken
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.instrument.vllm.worker.runner import RunnerReader

RULES = ["weights.restored"]


class SleepWatch:
    """Reading memory that is asleep would kill the process. So this looks only where the model is
    known to be whole: ahead of a step with tokens, and at the first sleep after one."""

    def __init__(
        self, recorder: Recorder, worker: Any, reader: RunnerReader, rank: WorkerLink
    ) -> None:
        self.guard = Guard(recorder, "the hook on sleep", RULES)
        self.awaited: set[str] = set()  # tensors that must hold something when the model runs
        self._runner, self._rank = reader.runner, rank
        self._is_awake = True
        for row in (table.SLEEP, table.DISCARD) if RULES[0] in rank.rules else ():
            row.patch(worker, self.guard.before(self._remember))

    def _remember(self, *_: Any, **__: Any) -> None:
        if self._is_awake:
            self._is_awake = False
            self.awaited |= {name for name, tensor in self._tensors() if _holds_something(tensor)}

    def before_step(self, schedule: WorkerSchedule) -> None:
        """While something is blank, each step that admits a request looks at it again."""
        if not schedule.counts or (self._is_awake and not schedule.new_requests):
            return
        self._is_awake, examined = True, len(self.awaited)
        awaited = ((name, tensor) for name, tensor in self._tensors() if name in self.awaited)
        blank = [name for name, tensor in awaited if not _holds_something(tensor)]
        self.awaited = set(blank)
        self._rank.send(Woken([*schedule.counts], examined, blank))

    def _tensors(self) -> Iterator[tuple[str, Any]]:
        """Integer tensors may be counters, which are reset to zero."""
        import torch

        model = self._runner.get_model()
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            data = tensor.data
            is_plain = type(data) is torch.Tensor and data.layout == torch.strided
            if is_plain and data.is_floating_point() and data.untyped_storage().data_ptr():
                yield name, data.view(torch.uint8) if data.element_size() == 1 else data


def _holds_something(tensor: Any) -> bool:
    return bool(tensor.any())
