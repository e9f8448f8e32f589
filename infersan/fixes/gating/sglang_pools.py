"""Finds the containers in an SGLang pool that hold one buffer a layer, and whose layers they are.

It goes by what an attribute holds and not by its name, so a private patch's buffers are found too.
Layers are numbered as the load counts them: from this pipeline stage's first.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from infersan.fixes.gating import buffer_proxies

Order = Mapping[int, int]  # a place in a container: its layer


class LayerBuffers(NamedTuple):
    holder: Any  # an object, or a list of stacked tensors
    key: str | int
    name: str
    orders: list[Order]  # those that fit. Several: any may be the true one. Empty: unknown
    recurrent: bool = False


class Survey(NamedTuple):
    containers: list[LayerBuffers]
    holders: set[int]  # ids of the objects whose methods are the pool's accessors


def survey(pool: Any, layers: int) -> Survey:
    own = _own_orders(pool)
    known = [dict(enumerate(range(layers))), *own.values(), *_declared_orders(pool)]
    found = Survey([], set())
    for holder, path, order in _holders(pool, "", own, own.get(id(pool)), found.holders):
        for name, value in vars(holder).items():
            if not _holds_layers(value):
                continue
            orders: list[Order]
            if isinstance(value, dict):  # its keys are the layers that the holder's methods take
                start = getattr(holder, "start_layer", 0) or 0
                keyed = known[0] if holder is pool else order or {}
                orders = [{place + start: layer for place, layer in keyed.items()}]
                orders = orders if value.keys() <= orders[0].keys() else []
            elif order and len(order) == len(value):
                orders = [order]
            else:
                orders = [other for other in known if len(other) == len(value)]
            if orders or not isinstance(value, torch.Tensor):
                found.containers.append(LayerBuffers(holder, name, path + name, orders))
    found.containers.extend(_recurrent(pool, found.holders))
    return found


def _own_orders(pool: Any) -> dict[int, dict[int, int]]:
    """By the id of each inner pool. A buffer that layers share is loaded with the first of them."""
    orders: dict[int, dict[int, int]] = {}

    def note(inner: Any, place: int, layer: int) -> None:
        if inner is not None:
            orders.setdefault(id(inner), {}).setdefault(place, layer - pool.start_layer)

    if hasattr(pool, "index_pools"):  # DeepSeek-V4's inner pools are not behind its router
        for place, layer in enumerate(pool.swa_layer_ids()):
            note(pool.swa_kv_pool, place, layer)
        for layer, item in enumerate(pool.layer_mapping):
            note(pool, layer, layer)
            if item is not None:
                note(item.compress_kv_pool, item.compress_layer_id, layer)
                note(pool.index_pools.get(item.compress_ratio), item.compress_layer_id, layer)
        return orders
    router = pool.layer_router
    for layer in router.layer_ids():
        routed = router.layer(layer)
        note(routed.view, routed.route.index, layer)
    return orders


def _declared_orders(pool: Any) -> Iterator[Order]:
    """Tables from a model's layers to the places of a side buffer, such as MiniMax's index keys."""
    for table in vars(pool).values():
        if isinstance(table, dict) and table:
            numbers = all(type(key) is type(place) is int for key, place in table.items())
            if numbers and sorted(table.values()) == list(range(len(table))):
                yield {place: layer - pool.start_layer for layer, place in table.items()}


def _holders(
    pool: Any, path: str, own: Mapping[int, Order], order: Order | None, seen: set[int]
) -> Iterator[tuple[Any, str, Order | None]]:
    """The pool, the pools within it, and the helpers to which each leaves some of its buffers."""
    seen.add(id(pool))
    yield pool, path, order
    for name, member in _members(pool):
        if id(member) in seen or "Host" in type(member).__name__:
            continue
        if id(member) in own or "layer_transfer_counter" in vars(member):
            yield from _holders(member, f"{path}{name}.", own, own.get(id(member)), seen)
        elif "Mamba" not in type(member).__name__ and not hasattr(member, "wait_until"):
            seen.add(id(member))
            yield member, f"{path}{name}.", order


def _members(pool: Any) -> list[tuple[str, Any]]:
    members = list(vars(pool).items())
    for name, table in vars(pool).items():
        if type(table) is dict:
            members += [(f"{name}.{key}", member) for key, member in table.items()]
    if not hasattr(pool, "index_pools") and "layer_router" in vars(pool):
        router = pool.layer_router  # a unified pool has its views nowhere else
        members += [(str(sub.name), router.view(sub.name)) for sub in router.sub_pools()]
    return [
        (name, member)
        for name, member in members
        if type(getattr(member, "__dict__", None)) is dict
        and not (callable(member) or isinstance(member, list | tuple | dict | torch.Tensor))
        and type(member).__module__.partition(".")[0] not in ("builtins", "torch")
        and name != "layer_router"
    ]


def _holds_layers(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.dim() >= 3)  # tables of pointers and strides have fewer
    if not isinstance(value, list | tuple | dict) or hasattr(value, "_fields"):
        return False
    if isinstance(value, dict) and type(next(iter(value), None)) is not int:
        return False
    first = next((item for item in buffer_proxies.items(value) if item is not None), None)
    if isinstance(first, torch.Tensor):
        return bool(first.dim() >= 2)
    return isinstance(value, list) and type(first).__name__.endswith("StatePool")


def _recurrent(pool: Any, holders: set[int]) -> Iterator[LayerBuffers]:
    """Recurrent state is stacked, and is part of the load only where the router says so."""
    router = pool.layer_router
    if not getattr(router, "_parts_load_layer_wise", False):
        return
    for part, view in router._part_views.items():
        state = getattr(view, "mamba_cache", None)
        if not dataclasses.is_dataclass(state):
            continue
        holders.update((id(view), id(state)))
        order = {p: layer - pool.start_layer for layer, p in router.part_indices(part).items()}
        for name, value in vars(state).items():
            places = enumerate(value) if isinstance(value, list) else [(name, value)]
            for key, stack in places:
                if isinstance(stack, torch.Tensor) and stack.dim() > 1 and len(stack) == len(order):
                    holder = state if key == name else value
                    yield LayerBuffers(holder, key, f"mamba_cache.{name}", [order], recurrent=True)
