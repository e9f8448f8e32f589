"""Takes infersan's hooks out of a running engine, and puts them back."""

import gc
import inspect
from typing import Any

import torch
import wrapt


class Switch:
    def __init__(self) -> None:
        self._hooks: list[tuple[Any, str, Any, Any]] = []
        gc.unfreeze()
        for owner in gc.get_objects():
            is_shared = isinstance(owner, type) or inspect.ismodule(owner)
            home = type(owner).__module__
            if is_shared:
                home = owner.__module__ if isinstance(owner, type) else owner.__name__
            if (
                isinstance(home, str)
                and home.startswith("vllm")
                and type(owner) is not wrapt.FunctionWrapper
            ):
                for name, value in list(getattr(owner, "__dict__", {}).items()):
                    self._note(owner, name, value, is_shared)
        gc.freeze()
        replay = torch.cuda.CUDAGraph.replay
        if _is_ours(replay):
            stock = inspect.getclosurevars(replay).nonlocals["replay"]
            self._hooks.append((torch.cuda.CUDAGraph, "replay", replay, stock))

    def _note(self, owner: Any, name: str, value: Any, is_shared: bool) -> None:
        if type(value) is wrapt.FunctionWrapper:
            if _is_ours(value._self_wrapper):
                self._hooks.append((owner, name, value, value.__wrapped__))
        elif _is_ours(value) and not is_shared:
            self._hooks.append((owner, name, value, None))

    def names(self) -> list[str]:
        return sorted({name for _, name, _, _ in self._hooks})

    def turn(self, on: bool) -> None:
        for owner, name, hook, stock in self._hooks:
            if on or stock is not None:
                setattr(owner, name, hook if on else stock)
            elif name in vars(owner):
                delattr(owner, name)


def _is_ours(value: Any) -> bool:
    is_code = inspect.isfunction(value) or inspect.ismethod(value)
    return is_code and value.__module__.startswith("infersan")
