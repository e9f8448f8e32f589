"""Containment through vLLM's own scheduler operations."""

import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from infersan.events import BlockId, RequestId
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import compat
from infersan.instrument.vllm.device_scrub import Scrubber
from infersan.instrument.vllm.failures import Failures


class SchedulerLevers:
    """Implements `containment.Levers`. `scheduler` is a weak proxy."""

    def __init__(self, scheduler: Any, failures: Failures, scrub_guard: Guard) -> None:
        self._scheduler = scheduler
        self._scrubber = Scrubber(scheduler, self, scrub_guard)
        self._failures = failures

    def is_open(self, request: RequestId) -> bool:
        found = self._scheduler.requests.get(request)
        return found is not None and not found.is_finished()

    def mend_pool(self) -> None:
        # Otherwise the second holder's release takes a count below zero, and the engine asserts.
        cache = self._scheduler.kv_cache_manager
        pool = cache.block_pool
        references = Counter(
            block.block_id
            for manager in cache.coordinator.single_type_managers
            if manager.block_pool is pool
            for table in manager.req_to_blocks.values()
            for block in table
            if not block.is_null
        )
        for block_id, count in references.items():
            block = pool.blocks[block_id]
            if block.prev_free_block is not None:
                pool.free_block_queue.remove(block)
            block.ref_cnt = max(block.ref_cnt, count)

    def recompute(self, request: RequestId, *, use_cache: bool) -> bool:
        from vllm.v1.request import RequestStatus

        scheduler = self._scheduler
        found = scheduler.requests[request]
        if compat.loses_prompt_logprobs(scheduler, found) or compat.may_lack_media(
            scheduler, found
        ):
            return False
        if found.status == RequestStatus.RUNNING:
            scheduler.running.remove(found)
            scheduler._preempt_request(found, time.monotonic(), drop_stale_output=True)
        elif found.status == RequestStatus.PREEMPTED:
            found.drop_stale_output = True  # it holds no KV, but its last step is still to deliver
        else:
            return False
        compat.forget_last_step(scheduler, request)
        if not use_cache:
            compat.skip_prefix_cache(found)
        return True

    def fail(self, request: RequestId) -> None:
        self._failures.fail(request)

    def evict(self, blocks: Collection[BlockId]) -> int:
        pool = self._scheduler.kv_cache_manager.block_pool
        ids = (block for block in blocks if 0 <= block < len(pool.blocks))
        cached = {block for block in ids if pool.blocks[block].block_hash is not None}
        pool.evict_blocks(cached)
        return len(cached)

    def discard_load(self, request: RequestId) -> bool:
        scheduler = self._scheduler
        # As for a load that its connector reports as failed, whatever the policy for those.
        policy, scheduler.recompute_kv_load_failures = scheduler.recompute_kv_load_failures, True
        try:
            scheduler._handle_failed_recving({request})
        finally:
            scheduler.recompute_kv_load_failures = policy
        return request in scheduler.failed_recving_kv_req_ids

    def pin(self, blocks: Collection[BlockId]) -> None:
        self.mend_pool()
        pool = self._scheduler.kv_cache_manager.block_pool
        pool.touch([pool.blocks[block] for block in blocks])

    def unpin(self, blocks: Collection[BlockId]) -> None:
        pool = self._scheduler.kv_cache_manager.block_pool
        pool.free_blocks([pool.blocks[b] for b in blocks if pool.blocks[b].ref_cnt > 0])

    def scrub(self, blocks: Collection[BlockId]) -> bool:
        self._scrubber.add(blocks)
        return True
