"""Hooks on torch.distributed, for engines and for plain programs alike."""

import sys
import traceback
from types import ModuleType
from typing import Any

from infersan.catalog import COLLECTIVE_RULES
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.recorder import Recorder
from infersan.patches import Call, Patch, Wrapper, around, when_imported

_DEFAULT_GROUP = Row("torch.distributed.distributed_c10d", "_update_default_pg")
_guards: list[Guard] = []


def patch_distributed(name: str, wrapper: Wrapper) -> None:
    """Hooks a function of torch.distributed under each of its names, once that is imported."""

    def attach(module: Any) -> None:
        if hasattr(module, name):
            for owner in module, module.distributed_c10d, getattr(module, "device_mesh", None):
                if hasattr(owner, name):
                    Patch(owner, name, wrapper)

    when_imported(attach, "torch.distributed")


def stand_down() -> None:
    """An engine's hooks follow the groups that it makes."""
    for guard in _guards:
        guard.on = False


def install(recorder: Recorder) -> None:
    """For a program that is no engine: follows each default process group from now on."""
    guard = Guard(recorder, "the hook on torch.distributed", COLLECTIVE_RULES)
    _guards.append(guard)

    def begin() -> None:
        from infersan.instrument.torch import groups

        groups.follow_program(recorder)

    def on_init(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        guard(begin)
        return result

    def on_import(module: ModuleType) -> None:
        if module.is_available() and module.is_initialized():
            guard(begin)

    def notice_bypass(pg: Any) -> None:
        """A caller may have imported `init_process_group` by name before it was wrapped. Some
        programs also swap the default group for a while, by the same function."""
        callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        is_init = any(code.co_name == "init_process_group" for code in callers)
        if pg and is_init and on_init.__code__ not in callers and pg.size() > 1:
            recorder.open("rank").missed(
                ["collective.sequence", "collective.stall"],
                "init_process_group was imported by name before infersan.attach(); "
                "call attach() after it instead",
            )

    _DEFAULT_GROUP.on_import(recorder, guard.before(notice_bypass))
    patch_distributed("init_process_group", around(on_init))
    when_imported(on_import, "torch.distributed")
