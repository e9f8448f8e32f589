"""Finds the first module at which an engine departs from the reference."""

import re
from collections.abc import Mapping
from itertools import takewhile
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from infersan.events.replay import AHEAD, EMBEDDED, Replayed
from infersan.invariants.model.tolerance import LIMIT, distance

_IN_LAYER = re.compile(r"(\w+\.\d+)((?:\..*)?)$")
_IN_FIRST = re.compile(rf"\w\.0(\.[\w.]+)?{AHEAD}")
_FLOOR, _MOST = 1e-3, 2.0
_ERROR = itemgetter(1)
_OTHER_MEANING = 0.3  # an error that the next layer could not hide


class _Module(NamedTuple):
    name: str
    layer: str  # empty outside the layers
    role: str  # within it
    error: float
    departs: bool


class Comparison(NamedTuple):
    blamed: str
    errors: list[tuple[str, float]]  # of each layer's worst module


def compare_modules(
    engine: Replayed,
    exact: Mapping[str, Any],
    rounded: Mapping[str, Any],
    widths: Mapping[str, int],
) -> Comparison:
    """The last three are by transformers' module. Modules that only one side has, or that a rank
    has a shard of, are left out."""
    theirs, modules = {_split(name)[0]: name for name in exact}, []
    for own, outputs in engine.modules.items():
        short, layer, role = _split(own)
        name = theirs.get(short, "")
        if name in rounded and widths.get(name) == engine.widths.get(own) and "rotary" not in name:
            # vLLM's layers leave the sum with the residual to the next, and its experts include
            # the shared ones, which transformers adds in their parent.
            ours = (outputs[:, 0], outputs.sum(axis=1))
            parent = name.removesuffix(".experts")
            targets = [exact[name], exact.get(parent, exact[name])]
            error = min(_apart(each, target) for each in ours for target in targets)
            modules.append(_Module(short, layer, role, error, error > _limit(name, exact, rounded)))
    others = _of_other_meaning(modules)
    if (scale := _scale_of_embeddings(engine, exact, rounded)) is not None:
        ahead = [*takewhile(lambda each: not each.layer, modules)]
        if scale != 1:
            name = ahead[0].name if ahead else "the embedding"
            blamed = f"{name}; the first layer gets it at {scale:.3g} times transformers' scale"
            return Comparison(blamed, worst_by_layer({m.name: m.error for m in modules}))
        others |= {(False, each.role) for each in ahead if each.departs}
    modules = [each for each in modules if (bool(each.layer), each.role) not in others]
    return Comparison(_first(modules), worst_by_layer({m.name: m.error for m in modules}))


def worst_by_layer(errors: Mapping[str, float]) -> list[tuple[str, float]]:
    worst: dict[str, tuple[str, float]] = {}
    for name, error in errors.items():
        short, layer, _ = _split(name.partition(AHEAD)[0])
        error = min(error, _MOST) if error == error else _MOST
        worst[layer or short] = max(
            worst.get(layer or short, ("", -1.0)), (short, error), key=_ERROR
        )
    return [*worst.values()]


def _first(modules: list[_Module]) -> str:
    for before, module in zip([None, *modules], modules, strict=False):
        if module.departs:
            return module.name + (f"; the last that agrees is {before.name}" if before else "")
    return f"the output head; the last that agrees is {modules[-1].name}" if modules else ""


def _apart(ours: Any, theirs: Any) -> float:
    return float(np.median(distance(ours, theirs)))


def _limit(name: str, exact: Mapping[str, Any], rounded: Mapping[str, Any]) -> float:
    return LIMIT * max(_apart(rounded[name], exact[name]), _FLOOR)


def _scale_of_embeddings(
    engine: Replayed, exact: Mapping[str, Any], rounded: Mapping[str, Any]
) -> float | None:
    """The factor by which the first layer's input is off, which that layer's norm would hide. It is
    1 if the input agrees, and None if no factor explains it."""
    inputs = (its for name, its in engine.modules.items() if _IN_FIRST.search(name))
    if (outputs := next(inputs, None)) is None or EMBEDDED not in rounded:
        return None
    ours, theirs, limit = outputs[:, 0], exact[EMBEDDED], _limit(EMBEDDED, exact, rounded)
    if _apart(ours, theirs) <= limit:
        return 1
    scale = float(np.linalg.norm(ours) / (np.linalg.norm(theirs) + 1e-30))
    return scale if _apart(ours, scale * theirs) <= limit else None


def _split(name: str) -> tuple[str, str, str]:
    """Its name without what the model is wrapped in, its layer, and its role."""
    if found := _IN_LAYER.search(name):
        return found[0], found[1], found[2]
    return (last := name.rpartition(".")[2]), "", last


def _of_other_meaning(modules: list[_Module]) -> set[tuple[bool, str]]:
    """Two implementations may apply a scale on either side of a module's end, or order its columns
    differently. It is far off in the first layer that has it, while what encloses it agrees, or the
    next layer begins right."""
    agreeing = {each.name for each in modules if not each.departs}
    firsts: dict[tuple[bool, str], int] = {}
    starts: dict[str, int] = {}
    for index, each in enumerate(modules):
        firsts.setdefault((bool(each.layer), each.role), index)
        if each.layer:
            starts.setdefault(each.layer, index)

    def is_healed(index: int) -> bool:
        following = next((modules[start] for start in starts.values() if start > index), None)
        parent = modules[index].name.rpartition(".")[0]
        return parent in agreeing or bool(following and not following.departs)

    return {key for key, i in firsts.items() if modules[i].error > _OTHER_MEANING and is_healed(i)}
