"""Hooks on torch.distributed, for engines and for plain programs alike."""

from importlib import metadata
from types import ModuleType
from typing import Any

import wrapt

from infersan.catalog import COLLECTIVE_RULES
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch.bypass import Bypass

_guards: list[Guard] = []


def describe() -> dict[str, str]:
    try:
        return {"engine": "torch", "engine_version": metadata.version("torch")}
    except metadata.PackageNotFoundError:
        return {"engine": "torch", "engine_version": "unknown"}


def around(name: str, wrapper: Any) -> None:
    """Wraps a function of torch.distributed under each of its names, once that is imported."""

    def attach(module: ModuleType) -> None:
        if hasattr(module, name):
            wrapped = wrapt.FunctionWrapper(getattr(module, name), wrapper)
            setattr(module, name, wrapped)
            setattr(module.distributed_c10d, name, wrapped)
            if hasattr(mesh := getattr(module, "device_mesh", None), name):
                setattr(mesh, name, wrapped)

    wrapt.register_post_import_hook(attach, "torch.distributed")


def stand_down() -> None:
    """An engine's hooks follow the groups that it makes."""
    for guard in _guards:
        guard.on = False


def install(monitor: Recorder) -> None:
    """For a program that is no engine: follows each default process group from now on."""
    guard = Guard(monitor, "the hook on torch.distributed", COLLECTIVE_RULES)
    _guards.append(guard)

    def begin() -> None:
        from infersan.instrument.torch import groups

        groups.follow_program(monitor)

    def on_init(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with bypass.expected():
            result = wrapped(*args, **kwargs)
        guard(begin)
        return result

    def on_import(module: ModuleType) -> None:
        if module.is_available() and module.is_initialized():
            guard(begin)

    bypass = Bypass(monitor, guard)
    around("init_process_group", on_init)
    wrapt.register_post_import_hook(on_import, "torch.distributed")
