"""Finds the first module at which an engine departs from the reference."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from infersan.events.replay import Replayed
from infersan.invariants.model.tolerance import LIMIT, distance

_IN_LAYER = re.compile(r"(\w+\.\d+)((?:\..*)?)$")
_FLOOR = 1e-3
_OTHER_MEANING = 0.3  # an error that the next layer could not hide


class _Module(NamedTuple):
    name: str
    layer: str  # empty outside the layers
    role: str  # within it
    error: float
    departs: bool


def first_departure(
    engine: Replayed,
    exact: Mapping[str, Any],
    rounded: Mapping[str, Any],
    widths: Mapping[str, int],
) -> str:
    """The last three are by transformers' module. Modules that only one side has, or that a rank
    has a shard of, are left out."""
    theirs, modules = {_split(name)[0]: name for name in exact}, []
    for own, outputs in engine.modules.items():
        short, layer, role = _split(own)
        name = theirs.get(short, "")
        if name in rounded and widths.get(name) == engine.widths.get(own) and "rotary" not in name:
            # vLLM's layers leave the sum with the residual to the next.
            ours = (outputs[:, 0], outputs.sum(axis=1))
            error = min(float(np.median(distance(each, exact[name]))) for each in ours)
            noise = max(float(np.median(distance(rounded[name], exact[name]))), _FLOOR)
            modules.append(_Module(short, layer, role, error, error > LIMIT * noise))
    others = _of_other_meaning(modules)
    modules = [each for each in modules if (bool(each.layer), each.role) not in others]
    for before, module in zip([None, *modules], modules, strict=False):
        if module.departs:
            return module.name + (f"; the last that agrees is {before.name}" if before else "")
    return f"the output head; the last that agrees is {modules[-1].name}" if modules else ""


def _split(name: str) -> tuple[str, str, str]:
    """Its name without what the model is wrapped in, its layer, and its role."""
    if found := _IN_LAYER.search(name):
        return found[0], found[1], found[2]
    return (last := name.rpartition(".")[2]), "", last


def _of_other_meaning(modules: list[_Module]) -> set[tuple[bool, str]]:
    """Two implementations may apply a scale on either side of a module's end. Such a module is far
    off from the start, while the next layer begins right."""
    found, layers = set(), [*dict.fromkeys(each.layer for each in modules if each.layer)]
    for layer in layers[:2]:
        index = next(i for i, each in enumerate(modules) if each.layer == layer)
        if not modules[index].departs:
            earlier = (each for each in modules[:index] if each.error > _OTHER_MEANING)
            found |= {(bool(each.layer), each.role) for each in earlier}
    return found
