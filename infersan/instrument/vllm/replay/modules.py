"""Runs one forward pass without compiled code, and looks at what each module returns."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from infersan.events.replay import FirstNaN
from infersan.instrument.vllm.replay.recordings import project


class ModuleLook:
    def __init__(self, model: Any, guard: Callable[..., Any], rows: slice, tokens: int) -> None:
        """Of a pass with so many `tokens`, it reads `rows`. An error goes to `guard`: one raised
        inside the model would leave the other ranks waiting."""
        self._model, self._guard, self._rows, self._tokens = model, guard, rows, tokens
        self._padded = 0
        self._calls: Counter[Any] = Counter()
        self._seen: dict[str, Any] = {}
        self._bad_rows: dict[str, Any] = {}

    @contextlib.contextmanager
    def hooked(self, *, reads: bool, jitters: bool) -> Iterator[None]:
        names = defaultdict(list)  # layers share some modules, such as their rotary embedding
        for name, module in self._model.named_modules(remove_duplicate=False):
            names[module].append(name)
        with contextlib.ExitStack() as hooks:
            begin = self._model.register_forward_pre_hook(self._begin, with_kwargs=True)
            hooks.enter_context(begin)
            for module, its in names.items():
                kind = type(module).__name__
                if jitters and "Embedding" in kind and "Rotary" not in kind:
                    hooks.enter_context(module.register_forward_hook(partial(self._guard, _jitter)))
                if reads and module is not self._model:
                    read = partial(self._guard, self._read, its)
                    hooks.enter_context(module.register_forward_hook(read))
            yield

    def _begin(self, _: Any, __: Any, inputs: dict[str, Any]) -> None:
        get_forward_context().skip_compiled = True
        self._padded = inputs["positions"].shape[-1]

    def _read(self, names: list[str], module: Any, _: Any, output: Any) -> None:
        name = names[self._calls[module] % len(names)]
        self._calls[module] += 1
        outputs = [
            each
            for each in (output if isinstance(output, tuple | list) else [output])
            if torch.is_tensor(each) and each.is_floating_point() and each.ndim > 1
            if len(each) == self._padded and each.numel()
        ]
        if outputs and name not in self._seen:
            # A router may mask with -inf.
            wide = (each[: self._tokens].flatten(1).float() for each in outputs)
            self._bad_rows[name] = sum(~(each < torch.inf).all(1) for each in wide)
            self._seen[name] = torch.stack([project(each[self._rows]) for each in outputs], dim=1)

    def projections(self) -> dict[str, Any]:
        return {name: its.cpu().numpy() for name, its in self._seen.items() if len(its)}

    def first_nan(self, start: int) -> FirstNaN | None:
        """`start` is the position of the first row."""
        if not self._bad_rows:
            return None
        if not len(found := torch.stack([*self._bad_rows.values()]).nonzero()):
            return None
        index, row = found[0].tolist()
        name = [*self._bad_rows][index]
        return FirstNaN(name, start + row, unsound_weight(self._model.get_submodule(name), name))


def unsound_weight(module: Any, name: str) -> str:
    """Quantized values cannot be searched without a wider copy, but their scales are."""
    for each, weight in [*module.named_parameters(name), *module.named_buffers(name)]:
        is_plain = weight.is_floating_point() and weight.element_size() > 1 and weight.numel()
        if is_plain and not torch.stack(weight.aminmax()).isfinite().all():
            return str(each)
    return ""


def _jitter(_: Any, __: Any, output: Any) -> Any:
    """Moves about a quarter of the values to a neighbouring number, alike on every rank."""
    if not (torch.is_tensor(output) and output.is_floating_point()):
        return None
    noise = torch.rand(output.shape, generator=torch.Generator().manual_seed(0), device="cpu") - 0.5
    nudge = noise.to(output.device) * torch.finfo(output.dtype).eps
    return (output + output.float() * nudge).to(output.dtype)
