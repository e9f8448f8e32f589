"""Looks at what each module returns, in one forward pass without compiled code."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from infersan.events.replay import AHEAD, FirstNaN
from infersan.reference.projections import project

_GATED = re.compile("AndMul|MulAnd")


class ModuleLook:
    def __init__(self, model: Any, guard: Callable[..., Any], rows: slice, tokens: int) -> None:
        """Of a pass with so many `tokens`, it reads `rows`. An error goes to `guard`: one raised
        inside the model would leave the other ranks waiting."""
        self._model, self._guard, self._rows, self._tokens = model, guard, rows, tokens
        self._padded = tokens
        self._calls: Counter[Any] = Counter()
        self.widths: dict[str, int] = {}
        self._seen: dict[str, Any] = {}
        self._bad_rows: dict[str, Any] = {}
        self.packed: dict[str, list[str]] = {}  # a checkpoint's names for a fused layer's parts

    @contextlib.contextmanager
    def hooked(self, *, reads: bool, jitters: bool) -> Iterator[None]:
        names = defaultdict(list)  # layers share some modules, such as their rotary embedding
        for name, module in self._model.named_modules(remove_duplicate=False):
            names[module].append(name)
            self.packed |= getattr(module, "packed_modules_mapping", None) or {}
        with contextlib.ExitStack() as hooks:
            for module, its in names.items():
                kind = type(module).__name__
                if jitters and "Embedding" in kind and "Rotary" not in kind:
                    hooks.enter_context(module.register_forward_hook(partial(self._run, _jitter)))
                if reads and module is not self._model:
                    read = partial(self._run, self._read_output, its)
                    hooks.enter_context(module.register_forward_hook(read))
                if reads and next(module.children(), None) is None:
                    read = partial(self._run, self._read_input, its)
                    hooks.enter_context(module.register_forward_pre_hook(read))
            yield

    def _run(self, hook: Callable[..., Any], *args: Any) -> Any:
        return self._guard(hook, *args)

    def _read_input(self, names: list[str], module: Any, inputs: tuple[Any, ...]) -> None:
        """What its parent computes by itself, as some compute attention, shows only here."""
        parent, _, name = names[self._calls[module] % len(names)].rpartition(".")
        self._read(f"{parent or 'the model'}{AHEAD}{name}", inputs[:1])

    def _read_output(self, names: list[str], module: Any, _: Any, output: Any) -> None:
        name = names[self._calls[module] % len(names)]
        self._calls[module] += 1
        table = self._read(name, output if isinstance(output, tuple | list) else [output])
        # A gated activation includes the product, which transformers' of that name leaves out.
        if table is not None and not _GATED.search(type(module).__name__):
            self.widths[name] = table[0].numel()
            self._read_parts(name, getattr(module, "base_layer", module), table)

    def _read_parts(self, name: str, linear: Any, table: Any) -> None:
        """Such as `q_proj` of `qkv_proj`, which transformers computes apart."""
        parent, _, fused = name.rpartition(".")
        parts, sizes = self.packed.get(fused, []), getattr(linear, "output_partition_sizes", [])
        if len(parts) == len(sizes) > 1 and table.shape[1:] == (sum(sizes),):
            for part, columns in zip(parts, table[self._rows].split(sizes, dim=1), strict=True):
                self.widths[f"{parent}.{part}"] = columns.shape[1]
                self._seen[f"{parent}.{part}"] = project(columns)[:, None]

    def _read(self, name: str, values: Iterable[Any]) -> Any:
        """Returns the first of `values` that has a row for each token, if `name` is new."""
        tensors = (v for v in values if torch.is_tensor(v) and v.is_floating_point() and v.numel())
        flat = map(self._by_token, tensors)
        tables = [each for each in flat if each.ndim > 1 and len(each) == self._padded]
        if not tables or name in self._seen:
            return None
        # A router may mask with -inf.
        wide = (each[: self._tokens].flatten(1).float() for each in tables)
        self._bad_rows[name] = sum(~(each < torch.inf).all(1) for each in wide)
        self._seen[name] = torch.stack([project(each[self._rows]) for each in tables], dim=1)
        return tables[0]

    def _by_token(self, tensor: Any) -> Any:
        """transformers' own layers put a batch of one in front, and some also the heads."""
        if tensor.ndim > 2 and len(tensor) == 1 and self._padded in tensor.shape[1:-1]:
            return tensor[0].movedim(tensor.shape[1:].index(self._padded), 0)
        return tensor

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
        weight = "" if AHEAD in name else unsound_weight(self._model.get_submodule(name), name)
        return FirstNaN(name, start + row, weight)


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
