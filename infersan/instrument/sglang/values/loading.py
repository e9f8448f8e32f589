"""Watches SGLang's default loader until the scheduler has started."""

from functools import partial
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import table
from infersan.patches import Call, around

_RULES = ["weights.content"]


class _Watch:
    """A process has one scheduler."""

    first_load: Any = None
    is_over = False


def install(recorder: Recorder) -> None:
    guard = Guard(recorder, "the hook on the first load", _RULES)

    def begin() -> Any:
        from infersan.instrument.values.loading import FirstLoad  # it needs torch

        _Watch.first_load = _Watch.first_load or FirstLoad(guard)
        return _Watch.first_load

    def on_load(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        load = partial(call, *args, **kwargs)
        if _Watch.is_over or not (first_load := guard(begin)):
            return load()
        return first_load.load(args[0] if args else kwargs.get("model"), load)

    if _RULES[0] not in recorder.settings.skip:
        table.LOADER.on_import(recorder, around(on_load))


def unwritten(model: Any) -> dict[str, bool]:
    """None is known to be read: some of SGLang's modes build layers that they never use."""
    first_load, _Watch.first_load, _Watch.is_over = _Watch.first_load, None, True
    return dict.fromkeys(first_load.unwritten(model) if first_load else (), False)
