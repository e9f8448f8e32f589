"""Tells KV connectors apart, as far as that is needed."""

from collections.abc import Iterator
from typing import Any

NIXL = "NIXL"


def leaves(connector: Any) -> Iterator[Any]:
    """The connectors that do the work, looking inside a MultiConnector."""
    if children := getattr(connector, "_connectors", None):
        for child in children:
            yield from leaves(child)
    else:
        yield connector


def loader(connector: Any, request_id: str) -> Any:
    """The one that has just matched a request."""
    while (index := _chosen(connector, request_id)) is not None:
        connector = connector._connectors[index]
    return connector


def _chosen(connector: Any, request_id: str) -> int | None:
    """From 0.36 a MultiConnector may share a load out by ranges. The first stands for them all."""
    if plan := getattr(connector, "_load_plans", {}).get(request_id):
        return int(plan.connector_indices[0])
    return getattr(connector, "_requests_to_connector", {}).get(request_id)


def is_ordered(connector: Any) -> bool:
    """Whether it says that its loads wait for the compute stream, as from 0.36 it may. The answers
    of the base class and of NIXL only repeat the server's role."""
    owners = [cls for cls in type(connector).__mro__ if "has_unordered_loads" in vars(cls)]
    is_own = len(owners) > 1 and label(connector) != NIXL
    return is_own and not getattr(connector, "has_unordered_loads", True)


def has_store(connector: Any) -> bool:
    """Whether it may give back what this engine once computed. NIXL only brings a peer's."""
    return any(label(leaf) != NIXL for leaf in leaves(connector))


def is_lossy(connector: Any) -> bool:
    """Whether its settings say that what it loads only approximates the KV of those tokens.
    Connectors have no common way to say so; these are LMCache's CacheGen and CacheBlend."""
    for leaf in leaves(connector):
        config = getattr(getattr(leaf, "_lmcache_engine", None), "config", None)
        serializer = getattr(config, "remote_serde", None) or "naive"
        if serializer != "naive" or getattr(config, "enable_blending", False):
            return True
    return False


def decline(connector: Any, request_id: str) -> None:
    """Its match will not be taken. vLLM has no call for that, and LMCache's connector stops the
    engine if a resumed request starts before the end of what it has offered."""
    for leaf in leaves(connector):
        offers = getattr(getattr(leaf, "_lmcache_engine", None), "load_specs", {})
        if offer := offers.get(request_id):
            offer.lmcache_cached_tokens = 0


def label(connector: Any) -> str:
    """The same at both ends of a transfer. NIXL's if it is among several."""
    classes = (cls for leaf in leaves(connector) for cls in type(leaf).__mro__)
    is_nixl = any(cls.__name__ == "NixlBaseConnector" for cls in classes)
    return NIXL if is_nixl else type(connector).__name__
