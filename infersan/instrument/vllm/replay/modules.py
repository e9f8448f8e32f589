"""Keeps a forward pass of vLLM's out of compiled code, for a look at each module."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm.forward_context import get_forward_context
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from infersan.instrument.replay import modules


class ModuleLook(modules.ModuleLook):
    @contextlib.contextmanager
    def hooked(self, *, reads: bool, jitters: bool) -> Iterator[None]:
        begin = self._model.register_forward_pre_hook(self._begin, with_kwargs=True)
        with begin, super().hooked(reads=reads, jitters=jitters):
            yield

    def _run(self, hook: Callable[..., Any], *args: Any) -> Any:
        with gpu_sync_allowed():
            return super()._run(hook, *args)

    def _begin(self, _: Any, __: Any, inputs: dict[str, Any]) -> None:
        get_forward_context().skip_compiled = True
        self._padded = inputs["positions"].shape[-1]
