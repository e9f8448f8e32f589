"""A worker's cache tensors: what they are, as a peer must know it, and their checksums."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from infersan.events.transfers import CacheReport, DigestOrder, Profile
from infersan.instrument.hooks import Guard
from infersan.instrument.kernels.checksums import BlockChecksums
from infersan.instrument.vllm.worker import weights
from infersan.invariants.transfer.digests import seal_index


class Layer(NamedTuple):
    name: str
    cache: Any  # [kernel blocks, heads, tokens, entry]
    states: tuple[Any, ...]  # a recurrent layer's views of it, each [blocks, ...]

    def views(self, num_blocks: int) -> tuple[Any, ...]:
        """What holds data, with one row a block, and heads next."""
        if self.states or len(self.cache) < 2 * num_blocks:
            return self.states or (self.cache,)
        return (self.cache.unflatten(0, (num_blocks, -1)).transpose(1, 2),)


class CacheBuffers:
    """A drafter's layers are left out: a fault there changes no token."""

    def __init__(
        self, runner: Any, kv_caches: Mapping[str, Any], guard: Guard, is_plain: bool
    ) -> None:
        self._config = config = runner.vllm_config
        self._guard = guard
        self._is_plain = is_plain
        cache_config = runner.kv_cache_config
        self.num_blocks = cache_config.num_blocks
        modules = config.compilation_config.static_forward_context
        self.groups: list[list[Layer]] = [[] for _ in cache_config.kv_cache_groups]
        for layers, group in zip(self.groups, cache_config.kv_cache_groups, strict=True):
            for name in group.layer_names:
                module = modules.get(name)
                if name in kv_caches and not getattr(module, "is_draft_layer", False):
                    own = getattr(module, "kv_cache", None)
                    states = tuple(own) if isinstance(own, tuple | list) else ()
                    layers.append(Layer(name, kv_caches[name], states))
        self._layers = [layer for layers in self.groups for layer in layers]
        parallel = config.parallel_config
        # Otherwise a block id says too little about where a position's data is.
        self.is_regular = (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size == 1
            and not any(getattr(g, "host_resident", False) for g in cache_config.kv_cache_groups)
            and all(_is_paged(layer.cache, self.num_blocks) for layer in self._layers)
        )
        self._checksums: BlockChecksums | None = None
        self._indices: list[list[int]] = []
        self._copies = self._replication()
        self._rank = _tensor_parallel_rank()
        self._weights = guard(weights.sample, runner.get_model(), config) or {}

    def prepare_checksums(self) -> None:
        if self.is_regular and self._config.parallel_config.pipeline_parallel_size == 1:
            self._guard(self._prepare)

    def _prepare(self) -> None:
        views: list[Any] = []
        for layers in self.groups:
            own = [view for layer in layers for view in layer.views(self.num_blocks)]
            self._indices.append([*range(len(views), len(views) + len(own))])
            views += own
        self._checksums = BlockChecksums(views, self._rank // (self._copies or 1))

    def checksums(self, order: DigestOrder) -> Callable[[], list[Any] | None] | None:
        """Starts them now, and returns what to call for the result."""
        reads = self._guard(self._start, order) if self._checksums else None
        return reads and (lambda: self._guard(lambda: [read() for read in reads]))

    def _start(self, order: DigestOrder) -> list[Callable[[], Any]]:
        assert self._checksums is not None
        reads: list[Callable[[], Any]] = []
        for indices, blocks in zip(self._indices, order.blocks, strict=True):
            if not (indices and blocks):
                reads.append(lambda: np.zeros((0, 0), np.uint32))
                continue
            chosen = indices if order.deep else [indices[seal_index(len(indices))]]
            reads.append(self._checksums.start(chosen, blocks, order.key))
        return reads

    def report(self) -> CacheReport:
        names = [
            [layer.name for layer in layers for _ in layer.states or [None]]
            for layers in self.groups
        ]
        shard, replica = divmod(self._rank, self._copies or 1)
        is_fast = bool(self._checksums and self._checksums.is_fast)
        return CacheReport(self.profile(), names, shard, replica, is_fast)

    def profile(self) -> Profile:
        model, parallel = self._config.model_config, self._config.parallel_config
        attention = next((layer.cache for layer in self._layers if not layer.states), None)
        states = next((layer.states for layer in self._layers if layer.states), ())
        paged = attention is not None and attention.ndim == 4
        grouping = [[layer.name for layer in layers] for layers in self.groups]
        tokens = [[*{layer.cache.shape[2:3] for layer in layers}] for layers in self.groups]
        unsplit = all(len(layer.cache) < 2 * self.num_blocks for layer in self._layers)
        placement = _digest(
            tokens, self._config.cache_config.block_size, len(grouping) > 1 and grouping
        )
        sharding = "heads" if self._copies else parallel.tensor_parallel_size
        device = self._layers[0].cache.device.type if self._layers else ""
        order = _order(attention) if paged else ""
        return Profile(
            model=_digest(
                model.get_total_num_hidden_layers(), model.get_hidden_size(), model.get_vocab_size()
            ),
            weights=self._weights,
            entries=self._entries(attention) if paged else "",
            states=", ".join(_type(state) for state in states),
            order=order if self._is_plain else "",
            placement=placement if self.is_regular and unsplit else "",
            packing=_digest(placement, grouping, sharding, device, order == "tokens, then heads")
            if self._checksums
            else "",
            num_blocks=self.num_blocks,
            grouping=_digest(len(grouping) > 1 and grouping) if self.is_regular else "",
        )

    def _entries(self, cache: Any) -> str:
        kind = _type(cache)
        if cache.element_size() == 1 and "e5m2" in self._config.cache_config.cache_dtype:
            kind += " (e5m2)"
        return f"{cache.shape[3]} of {kind}"

    def _replication(self) -> int:
        """How many ranks hold each KV head; 0 if the cache is not simply split by heads."""
        total = self._config.model_config.get_total_num_kv_heads()
        total = 1 if self._config.model_config.use_mla else total
        if not (self.is_regular and total) or any(layer.states for layer in self._layers):
            return 0
        ranks = self._config.parallel_config.tensor_parallel_size
        heads = {layer.cache.shape[1] for layer in self._layers}
        return max(1, ranks // total) if heads == {max(1, total // ranks)} else 0


def _is_paged(cache: Any, num_blocks: int) -> bool:
    return bool(cache.ndim == 4 and len(cache) and len(cache) % num_blocks == 0)


def _order(cache: Any) -> str:
    if cache.shape[1] == 1:
        return ""
    return "heads, then tokens" if cache.stride(1) > cache.stride(2) else "tokens, then heads"


def _tensor_parallel_rank() -> int:
    from vllm.distributed import get_tensor_model_parallel_rank

    return int(get_tensor_model_parallel_rank())


def _type(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _digest(*parts: object) -> str:
    return f"{zlib.crc32(repr(parts).encode()):08x}"
