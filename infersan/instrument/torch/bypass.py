"""Notices a default process group that was made past the hook on `init_process_group`."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from infersan.instrument.hooks import Guard, Row
from infersan.instrument.recorder import Recorder

_DEFAULT_GROUP = Row("torch.distributed.distributed_c10d", "_update_default_pg")


class Bypass:
    """A caller may have imported that function by name before `infersan.attach()` wrapped it."""

    def __init__(self, recorder: Recorder, guard: Guard) -> None:
        self._recorder = recorder
        self._is_expected = False
        _DEFAULT_GROUP.on_import(recorder, guard.before(self._look))

    @contextlib.contextmanager
    def expected(self) -> Iterator[None]:
        self._is_expected = True
        try:
            yield
        finally:
            self._is_expected = False

    def _look(self, pg: Any) -> None:
        # Some programs swap the default group for a while, by the same function.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if pg and not self._is_expected and "init_process_group" in callers and pg.size() > 1:
            self._recorder.open("rank")
            self._recorder.missed(
                ["collective.sequence", "collective.stall"],
                "init_process_group was imported by name before infersan.attach(); "
                "call attach() after it instead",
            )
