"""Watches vLLM's default loader during a worker's first load."""

from functools import partial
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.values.loading import FirstLoad
from infersan.instrument.vllm import table
from infersan.patches import Call, around, undo


class LoadWatch(FirstLoad):
    def __init__(self, worker: Any, guard: Guard) -> None:
        super().__init__(guard)
        table.MODEL_LOAD.patch(worker, around(self._on_load_model))

    def _on_load_model(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        patches = self._guard(self._hook_loader) or []
        try:
            return call(*args, **kwargs)
        finally:
            try:
                undo(patches)  # even if the guard is off by now
            except Exception as error:
                self._guard.trip(error)

    def _hook_loader(self) -> Any:
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        return table.CHECKPOINT_LOAD.patch(DefaultModelLoader, around(self._on_load))

    def _on_load(self, call: Call, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        return self.load(model, partial(call, loader, *args, **kwargs))
