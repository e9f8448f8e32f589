"""Containment through vLLM's own scheduler operations."""

import time
from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any

from infersan.events import BlockId, RequestId
from infersan.events.actions import Retry
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import compat
from infersan.instrument.vllm.scheduler.failures import Failures
from infersan.instrument.vllm.scheduler.graph_policy import GraphPolicy
from infersan.instrument.vllm.scheduler.namespaces import Rehasher
from infersan.instrument.vllm.scheduler.requests import arrival_of
from infersan.instrument.vllm.scheduler.scrubber import Scrubber
from infersan.instrument.vllm.scheduler.stored import SpoiledCopies

_ID = attrgetter("block_id")


class SchedulerActions:
    """Implements `events.actions.Actions`. `scheduler` is a weak proxy."""

    def __init__(
        self, scheduler: Any, failures: Failures, scrub_guard: Guard, graphs: GraphPolicy
    ) -> None:
        self.avoid_graphs = graphs.avoid
        self._scheduler = scheduler
        self.scrubber = Scrubber(scheduler, scrub_guard)
        self._failures = failures
        self._rehasher = Rehasher()
        self.spoiled = SpoiledCopies(scheduler.kv_cache_manager.block_pool)

    def open_requests(self) -> set[RequestId]:
        return {name for name, its in self._scheduler.requests.items() if not its.is_finished()}

    def mend_pool(self) -> None:
        # Otherwise the second holder's release takes a count below zero, and the engine asserts.
        cache = self._scheduler.kv_cache_manager
        pool = cache.block_pool
        tables = [blocks for _, blocks in self._scheduler.deferred_frees]
        managers = self._managers()
        if len(managers) < len(cache.coordinator.single_type_managers):
            tables = []  # they may be of a host tier, whose ids are its own
        for manager in managers:
            tables += manager.req_to_blocks.values()
        for block_id, count in Counter(map(_ID, chain.from_iterable(tables))).items():
            block = pool.blocks[block_id]
            if not block.is_null:
                if block.prev_free_block is not None:
                    pool.free_block_queue.remove(block)
                block.ref_cnt = max(block.ref_cnt, count)

    def holds(self, request: RequestId, blocks: set[BlockId]) -> bool:
        tables = (manager.req_to_blocks.get(request, ()) for manager in self._managers())
        return blocks.issubset(map(_ID, chain.from_iterable(tables)))

    def _managers(self) -> list[Any]:
        cache = self._scheduler.kv_cache_manager
        managers = cache.coordinator.single_type_managers
        return [manager for manager in managers if manager.block_pool is cache.block_pool]

    def recompute(self, retries: list[Retry]) -> Collection[RequestId]:
        scheduler, refused = self._scheduler, []
        requests = {scheduler.requests[retry.request]: retry for retry in retries}
        for request in [*requests]:
            if (
                request.status.name not in ("RUNNING", "PREEMPTED")
                or compat.loses_prompt_logprobs(scheduler, request)
                or compat.may_lack_media(scheduler, request)
            ):
                refused.append(requests.pop(request).request)
        if len(requests) > 1:
            scheduler.running[:] = filterfalse(requests.__contains__, scheduler.running)
        for request, retry in reversed(requests.items()):  # each goes to the head of the queue
            if request.status.name == "RUNNING":
                if len(requests) == 1:
                    scheduler.running.remove(request)
                scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            else:  # it holds no KV, but its last step is still to deliver
                request.drop_stale_output = True
            arrival_of(request).origin.recomputed += 1
            compat.forget_last_step(scheduler, retry.request)
            _allow_cache(request, retry.use_cache)
            if retry.namespace:
                size = scheduler.kv_cache_manager.block_pool.hash_block_size
                self._rehasher.rehash(request, retry.namespace, size)
        return refused

    def fail(self, request: RequestId) -> None:
        self._failures.fail(request)

    def refuse(self, request: RequestId, message: str) -> None:
        """End a request with an error that is its client's own."""
        self._failures.fail(request, message)

    def evict(self, blocks: Collection[BlockId]) -> int:
        pool = self._scheduler.kv_cache_manager.block_pool
        ids = (block for block in blocks if 0 <= block < len(pool.blocks))
        cached = {block for block in ids if pool.blocks[block].block_hash is not None}
        if self._scheduler.connector is not None:
            self.spoiled.evicting(cached)
        pool.evict_blocks(cached)
        return len(cached)

    def distrust(self, hashes: Collection[Any]) -> None:
        """Evicts the blocks of these prefixes, and keeps a connector from loading them again."""
        self.spoiled.refuse(hashes)
        cache = self._scheduler.kv_cache_manager
        for group in range(len(cache.coordinator.single_type_managers)):
            for key in hashes:
                while found := cache.block_pool.get_cached_block(key, [group]):
                    if not self.evict([found[0].block_id]):
                        break

    def discard_load(self, request: RequestId) -> bool:
        scheduler = self._scheduler
        # As for a load that its connector reports as failed, whatever the policy for those.
        policy, scheduler.recompute_kv_load_failures = scheduler.recompute_kv_load_failures, True
        try:
            scheduler._handle_failed_recving({request})
        finally:
            scheduler.recompute_kv_load_failures = policy
        return request in scheduler.failed_recving_kv_req_ids

    def count_as_loaded(self, request: RequestId, start: int, end: int) -> None:
        found = self._scheduler.requests[request]
        arrival_of(found).origin.recomputed += 1
        if (stats := found.prefill_stats) and not found.num_preemptions:
            stats.set(found.num_prompt_tokens, start, min(end, found.num_prompt_tokens) - start)
            # Out of the scheduler's reach, which would count again when it admits the request.
            found.prefill_stats, found.take_prefill_stats = None, partial(next, iter([stats]), None)

    def pin(self, blocks: Collection[BlockId]) -> None:
        pool = self._scheduler.kv_cache_manager.block_pool
        if any(pool.blocks[block].ref_cnt <= 0 for block in blocks):
            self.mend_pool()
        pool.touch([pool.blocks[block] for block in blocks])

    def unpin(self, blocks: Collection[BlockId]) -> None:
        pool = self._scheduler.kv_cache_manager.block_pool
        pool.free_blocks([pool.blocks[b] for b in blocks if pool.blocks[b].ref_cnt > 0])

    def scrub(self, blocks: Collection[BlockId]) -> bool:
        self.scrubber.add(blocks)
        return True


def _allow_cache(request: Any, allowed: bool) -> None:
    """As far as the request's own parameters do."""
    if hasattr(request, "prefix_cache_hit_limit"):  # 0.35
        request.prefix_cache_hit_limit = request.get_prefix_cache_hit_limit() if allowed else 0
    else:
        request.skip_reading_prefix_cache = not allowed or request.get_skip_reading_prefix_cache()
