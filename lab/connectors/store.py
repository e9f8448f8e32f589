"""A KV connector that infersan has no code for: it keeps finished requests' blocks by their hash,
and moves them in the background, a few steps late. For an engine in one process, with one group.

A request's `kv_transfer_params` may say `{"lose": n}`: its load fails from its nth block on, and
says so; `{"sync": True}`: it is loaded within its first step; `{"stuck": True}`: its save never
ends; `{"damage": True}`: a value of its first layer changes on the way; `{"swap": True}`: its
layers arrive in reverse order; `{"undecided": n}`: its first n lookups have no answer yet. With
`do_remote_decode` it is answered with parameters for a request that is to load its whole prompt, as
between two servers.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

POLLS = 3
kept: dict[bytes, list[Any]] = {}
moved: Counter[str] = Counter()


def config(policy: str = "recompute", connector: str = "Store") -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector=connector,
        kv_connector_module_path=__name__,
        kv_role="kv_both",
        kv_load_failure_policy=policy,
    )


@dataclass
class Move:
    request: str
    kind: str  # load, sync or save
    blocks: list[tuple[bytes, int]]
    lose: int | None = None
    damage: bool = False
    swap: bool = False
    polls: float = POLLS


@dataclass
class Moves(KVConnectorMetadata):
    new: list[Move] = field(default_factory=list)


class Store(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._size = vllm_config.cache_config.block_size
        self._moves = Moves()
        self._starts: dict[str, int] = {}
        self._under_way: list[Move] = []
        self._lost: set[int] = set()

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int | None, bool]:
        params = request.kv_transfer_params or {}
        if params.get("undecided"):
            params["undecided"] -= 1
            return None, False
        first = last = self._starts[request.request_id] = computed // self._size
        length = request.num_tokens - (not params.get("do_remote_prefill"))
        hashes = request.block_hashes[: length // self._size]
        while last < len(hashes) and hashes[last] in kept and not params.get("tried"):
            last += 1
        return (last - first) * self._size, last > first and not params.get("sync")

    def update_state_after_alloc(self, request: Any, blocks: Any, loaded: int) -> None:
        first, params = self._starts.pop(request.request_id, 0), request.kv_transfer_params or {}
        if loaded:
            pairs = [*zip(request.block_hashes, blocks.get_block_ids()[0], strict=False)]
            wanted = pairs[first : first + loaded // self._size]
            kind = "sync" if params.get("sync") else "load"
            faults = params.get("lose"), params.get("damage", False), params.get("swap", False)
            self._moves.new.append(Move(request.request_id, kind, wanted, *faults))
            params["tried"] = "lose" in params

    def build_connector_meta(self, step: Any) -> Moves:
        moves, self._moves = self._moves, Moves()
        return moves

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        if request.get_finished_reason().name != "LENGTH":
            return False, None
        whole = block_ids[: (request.num_tokens - 1) // self._size]
        move = Move(request.request_id, "save", [*zip(request.block_hashes, whole, strict=False)])
        params = request.kv_transfer_params or {}
        if params.get("stuck"):
            move.polls = float("inf")
        self._moves.new.append(move)
        return True, {"do_remote_prefill": True} if params.get("do_remote_decode") else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._caches = list(kv_caches.values())

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for move in self._get_connector_metadata().new:
            if move.kind == "sync":
                self._carry_out(move)
            else:
                self._under_way.append(move)

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        done: dict[str, set[str]] = {"save": set(), "load": set()}
        for move in list(self._under_way):
            move.polls -= 1
            if move.polls <= 0:
                self._under_way.remove(move)
                self._carry_out(move)
                done[move.kind].add(move.request)
        return done["save"], done["load"]

    def get_block_ids_with_load_errors(self) -> set[int]:
        lost, self._lost = self._lost, set()
        return lost

    def _carry_out(self, move: Move) -> None:
        moved[move.kind] += 1
        for index, (key, block) in enumerate(move.blocks):
            if move.kind == "save":
                kept.setdefault(key, [cache[block].clone() for cache in self._caches])
                continue
            lost = move.lose is not None and index >= move.lose
            layers = kept[key][::-1] if move.swap else kept[key]
            for cache, data in zip(self._caches, layers, strict=True):
                cache[block].zero_() if lost else cache[block].copy_(data)
            if move.damage:
                self._caches[0][block, 0, 0].add_(40)
            if lost:
                self._lost.add(block)


class NixlBaseConnector(Store):
    """infersan takes it for NIXL's by its name, and so for one that copies bit for bit."""

    connector_worker = None


class OrderedStore(Store):
    has_unordered_loads = False
