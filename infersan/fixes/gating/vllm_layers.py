"""Groups the buffers that vLLM registers with a connector into the model's layers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

_ATTENTION = {"Attention", "MLAAttention"}
_STOCK_TORCH_COMPILE = 1


class Layer(NamedTuple):
    buffers: tuple[str, ...]  # the main one first, then those beside it
    attends: bool  # the main one is vLLM's attention, which runs on the host between graphs


def of(config: Any, names: Iterable[str]) -> list[Layer]:
    """The target model's layers, in the order in which they run.

    A drafter's are left out: what it reads changes how many drafts are accepted, never a token.
    """
    modules = config.compilation_config.static_forward_context
    registered = set(names)
    by_number: dict[object, list[str]] = {}
    for name, module in modules.items():
        if name in registered and not _drafts(config, name, module):
            by_number.setdefault(_numbers(name) or name, []).append(name)
    layers = []
    for together in by_number.values():
        mains = [name for name in together if _attends(name, modules[name])]
        sides = [name for name in together if name not in mains]
        layers.append(Layer((*mains[:1], *sides), bool(mains)))
        layers += [Layer((name,), True) for name in mains[1:]]
    if all(_numbers(layer.buffers[0]) for layer in layers):
        layers.sort(key=lambda layer: _numbers(layer.buffers[0]))
    return layers


def can_hook(config: Any) -> bool:
    """vLLM's own compilation drops its guards. Plain torch.compile would trace a hook anew."""
    return bool(config.compilation_config.mode != _STOCK_TORCH_COMPILE)


def is_full_graph(forward_context: Any) -> bool:
    """The V2 runner replays a full graph outside any context, and gives connectors an empty one."""
    mode = forward_context.cudagraph_runtime_mode
    return forward_context.attn_metadata is None or mode.name == "FULL"


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(int(part) for part in name.split(".") if part.isdigit())


def _attends(name: str, module: Any) -> bool:
    return "index" not in name and any(cls.__name__ in _ATTENTION for cls in type(module).__mro__)


def _drafts(config: Any, name: str, module: Any) -> bool:
    if config.speculative_config is None:
        return False
    # Before `is_draft_layer`, a drafter had a prefix of its own or numbers after the target's.
    return (
        getattr(module, "is_draft_layer", False)
        or any(part.startswith(("draft", "mtp")) for part in name.split("."))
        or _numbers(name) >= (config.model_config.get_total_num_hidden_layers(),)
    )
