"""Counts the times that a fix changes what its engine would have done. Nothing here raises."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from infersan.catalog import Fix
from infersan.records import INTERVENTIONS


class Recorder(Protocol):
    @property
    def is_open(self) -> bool: ...

    def add(self, counter: str) -> None: ...


_recorder: Recorder | None = None
_lasting: set[str] = set()
_probing: set[int] = set()  # threads


def record_with(recorder: Recorder) -> None:
    global _recorder
    _recorder = recorder


def count(fix: Fix, *, when: Callable[[], object] | None = None, per: object = None) -> bool:
    """Call it where the fix acts. `when` tells whether the engine would have done otherwise, if the
    fix itself need not know. With `per`, such as a request, that object counts only once."""
    mark = f"_infersan_counted_{fix.name}"
    with contextlib.suppress(Exception):
        # Until the engine has given the recorder its role, only self-tests run.
        if not (_recorder and _recorder.is_open) or threading.get_ident() in _probing:
            return False
        if hasattr(per, mark) or (when and not when()):
            return False
        if per is not None:
            setattr(per, mark, True)
        _recorder.add(INTERVENTIONS + fix.name)
        return True
    return False


def count_once(fix: Fix) -> None:
    """For what a fix does always, or cannot tell from doing nothing: once in each process."""
    if fix.name not in _lasting and count(fix):
        _lasting.add(fix.name)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For a probe, whose imports may start another."""
    thread = threading.get_ident()
    is_outermost = thread not in _probing
    _probing.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _probing.discard(thread)
