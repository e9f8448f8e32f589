"""Which of a checkpoint's tensors make each parameter, by transformers' own conversion rules."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from infersan.reference import network
from infersan.reference.files import expert_number
from infersan.reference.quantized import Weights
from infersan.reference.settings import NotCoveredError
from infersan.reference.tensors import ALL

_IN_LAYER = re.compile(r"(.+?\.\d+)\..+\.(?:weight|bias)")


@dataclass
class _Recipe:
    target: str
    converter: Any
    parts: list[tuple[str, str | None]] = field(default_factory=list)  # key and matched pattern


class Sources:
    def __init__(self, model: Any, weights: Weights) -> None:
        """Refuses a checkpoint that lacks a weight, or has it in another shape."""
        self._model, self._weights = model, weights
        self._state = model.state_dict()
        layers = network.layers(model)
        self._layers = {name for name, module in model.named_modules() if module in layers}
        rules = get_model_conversion_mapping(model)
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._recipes: dict[str, tuple[_Recipe, str]] = {}
        shapes = {}
        for recipe in self._plan():
            for name, tensor in self._convert(recipe, recipe.parts, weights.empty).items():
                self._recipes[name], shapes[name] = (recipe, name), tensor.shape
        for pair in model.all_tied_weights_keys.items():
            self._tie(*pair)
        missing = [name for name in self._state if name not in self._recipes]
        if missing:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise NotCoveredError(f"the checkpoint lacks {missing[0]}{others}")
        for name, tensor in self._state.items():
            saved = shapes[self._recipes[name][1]]
            if saved != tensor.shape:
                raise NotCoveredError(
                    f"{name} has the shape {list(saved)} in the checkpoint, "
                    f"but its config asks for {list(tensor.shape)}"
                )

    def rename(self, key: str) -> tuple[str, str | None]:
        """The parameter that a checkpoint's key goes into, and the converter's pattern, if any."""
        context = self._model.base_model_prefix, self._state
        name, pattern = rename_source_key(key, self._renamings, self._converters, *context)
        return (key, None) if name not in self._state and key in self._state else (name, pattern)

    def key(self, name: str, rows: slice) -> str:
        """The first of the checkpoint's tensors that hold these rows."""
        parts, _, _ = self._parts(self._recipes[name][0], rows)
        return str(parts[0][0])

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        """The parameter, or a range of its rows or experts, in float32."""
        recipe, output = self._recipes[name]
        parts, before, after = self._parts(recipe, rows)
        tensor = self._convert(recipe, parts, lambda key: self._weights.read(key, before))[output]
        return tensor if after == ALL else tensor[after].clone()

    def _parts(self, recipe: _Recipe, rows: slice) -> tuple[list[Any], slice, slice]:
        """The tensors that hold `rows`, and what to take before and after they are converted."""
        if rows == ALL or recipe.converter is None:
            return recipe.parts, rows, ALL
        if self._state[recipe.target].ndim != 3:
            return recipe.parts, ALL, rows
        if expert_number(recipe.parts[0][0]) is not None:
            wanted = range(rows.start, rows.stop)
            return [part for part in recipe.parts if expert_number(part[0]) in wanted], ALL, ALL
        return recipe.parts, rows, ALL

    def _plan(self) -> list[_Recipe]:
        converters = {p: rule for rule in self._converters for p in rule.source_patterns}
        recipes: dict[str, _Recipe] = {}
        for key in sorted(self._weights.names, key=dot_natural_key):
            name, pattern = self.rename(key)
            if name not in self._state:
                self._check_unused(key, name)
                continue
            converter = converters.get(pattern)
            # Such an operation transposes unless the shape is right, which a slice's never is.
            optional = converter and all(
                getattr(operation, "check_dims", False) for operation in converter.operations
            )
            if optional and self._weights.empty(key).shape == self._state[name].shape:
                converter = None
            recipes.setdefault(name, _Recipe(name, converter)).parts.append((key, pattern))
        return list(recipes.values())

    def _check_unused(self, key: str, name: str) -> None:
        """A server may have a place for a layer's weight where transformers has none."""
        layer = _IN_LAYER.fullmatch(name)
        if not layer or layer[1] not in self._layers or self._weights.empty(key).ndim > 3:
            return  # a drafter's layer, or a mask that old checkpoints hold
        expected = self._model._keys_to_ignore_on_load_unexpected or ()
        if not any(re.search(pattern, name) for pattern in expected):
            raise NotCoveredError(f"transformers has no use for the checkpoint's {key}")

    def _convert(
        self, recipe: _Recipe, parts: list[Any], read: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if recipe.converter is None:
            return {recipe.target: read(parts[0][0])}
        converter = copy.deepcopy(recipe.converter)
        for key, pattern in parts:
            converter.add_tensor(recipe.target, key, pattern, read(key))
        try:
            made = converter.convert(recipe.target, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError) as error:
            reason = f"the checkpoint's parts of {recipe.target} are missing or do not fit together"
            raise NotCoveredError(reason) from error
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    def _tie(self, copied: str, original: str) -> None:
        """A checkpoint may hold either of two tied weights, or both."""
        if original not in self._recipes:
            copied, original = original, copied
        if original not in self._recipes:
            return
        if copied not in self._recipes:
            self._recipes[copied] = self._recipes[original]
        elif self._recipes[copied] != self._recipes[original]:
            sample = slice(0, 64)
            if not torch.allclose(self.read(copied, sample), self.read(original, sample)):
                raise NotCoveredError(
                    f"the config ties {copied} to {original}, but the checkpoint holds two "
                    "different tensors, and implementations differ on which counts"
                )
