"""Keeps blocks that may hold a NaN out of the pool until every rank has zeroed them."""

from collections.abc import Iterable
from typing import Any

from infersan.events import BlockId, RequestId
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import table
from infersan.patches import Call, Patch, around, undo


class Scrubber:
    """A block is zeroed once nothing else holds it, since a transfer may still be reading it. It is
    released when that step has ended, since a load into it would not wait for the device.

    The hooks are on the scheduler only while there is work, so other steps pay nothing.
    """

    def __init__(self, scheduler: Any, guard: Guard) -> None:
        self._scheduler = scheduler
        self._guard = guard
        self._followed: dict[RequestId, Any] = {}
        # What those requests write. It is pinned only once it is free: vLLM takes a block's count
        # of references for the number of requests that share it.
        self._written: set[BlockId] = set()
        self._waiting: set[BlockId] = set()
        self._ordered: dict[int, list[BlockId]] = {}  # by step
        self._resetting = False
        self._patches: list[Patch] = []

    @property
    def _pool(self) -> Any:
        return self._scheduler.kv_cache_manager.block_pool

    def add(self, blocks: Iterable[BlockId]) -> None:
        pool, known = self._pool.blocks, self._waiting.union(*self._ordered.values())
        if new := [b for b in {*blocks} - known if 0 <= b < len(pool) and not pool[b].is_null]:
            self._pool.touch([pool[block] for block in new])
            self._waiting.update(new)
            self._written.difference_update(new)
            self._hook()

    def follow(self, request: Any) -> None:
        """Zero each of its blocks when it lets go, and tell the ranks to expect its NaN."""
        self._followed[request.request_id] = request
        self._hook()

    def _hook(self) -> None:
        if self._patches:
            return
        scheduler = self._scheduler.get_request_counts.__self__  # ours is a weak proxy
        on_schedule, on_update = around(self._on_schedule), around(self._on_update)
        self._patches = [
            *table.SCHEDULER.patch(scheduler, schedule=on_schedule, update_from_output=on_update),
            *table.ARRIVALS.patch(scheduler, reset_prefix_cache=around(self._on_reset)),
            *table.POOL.patch(self._pool, free_blocks=around(self._on_free)),
        ]

    def _on_schedule(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        due = [*self._waiting]  # the step may still use a block that its scheduling frees
        step = call(*args, **kwargs)
        self._guard(self._order, step, due)
        self._guard(self._note_writes, step)
        return step

    def _on_update(self, call: Call, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = call(scheduler_output, *args, **kwargs)
        self._guard(self._release, scheduler_output)
        return outputs

    def _on_free(self, call: Call, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        blocks = list(ordered_blocks)
        result = call(blocks, *args, **kwargs)
        if self._written and not self._resetting:
            self._guard(self._catch, [block.block_id for block in blocks])
        return result

    def _on_reset(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        """The pool refuses a reset, and so a sleep, while any block is held."""
        pinned = [self._pool.blocks[b] for b in self._waiting.union(*self._ordered.values())]
        self._resetting = True
        self._guard(self._unpin, [block.block_id for block in pinned])
        try:
            return call(*args, **kwargs)
        finally:
            self._resetting = False
            self._guard(self._pool.touch, pinned)
            self._guard(self._catch, self._written)

    def _catch(self, blocks: Iterable[BlockId]) -> None:
        pool = self._pool.blocks
        if free := [
            block for block in self._written.intersection(blocks) if not pool[block].ref_cnt
        ]:
            self.add(free)
            self._pool.evict_blocks(set(free))

    def _note_writes(self, step: Any) -> None:
        scheduler, followed = self._scheduler, self._followed
        pool, written = self._pool.blocks, set[BlockId]()
        for name, request in [*followed.items()]:
            if scheduler.requests.get(name) is not request:
                del followed[name]
                continue
            for blocks in scheduler.kv_cache_manager.get_blocks(name).blocks:
                # A host tier has a pool, and ids, of its own.
                ours = (b for b in blocks if b.block_id < len(pool) and pool[b.block_id] is b)
                written.update(block.block_id for block in ours if not block.is_null)
        copies = step.kv_cache_block_copies or ()
        written.update(c.dst_block_id for c in copies if c.src_block_id in written)
        for saved in (getattr(step, "mamba_prefill_checkpoints", None) or {}).values():  # 0.36
            written.update(block for name, (_, block) in saved.items() if name in followed)
        self._written |= written - self._waiting
        self._catch(written)
        if followed and (header := getattr(step, "infersan", None)):
            header.excused = [name for name in followed if name in step.num_scheduled_tokens]

    def _order(self, step: Any, due: list[BlockId]) -> None:
        pool = self._pool.blocks
        ready = sorted(block for block in due if pool[block].ref_cnt <= 1)
        if not ready:
            return
        self._waiting.difference_update(ready)
        self._pool.evict_blocks(set(ready))
        if header := getattr(step, "infersan", None):
            self._ordered[header.step] = header.scrub = ready
        else:  # the scheduler's hook is off, and no worker would get the order
            self._unpin(ready)

    def _unpin(self, blocks: Iterable[BlockId]) -> None:
        pool = self._pool
        pool.free_blocks([pool.blocks[block] for block in blocks if pool.blocks[block].ref_cnt > 0])

    def _release(self, step: Any) -> None:
        if header := getattr(step, "infersan", None):
            for number in [n for n in self._ordered if n <= header.step]:
                self._unpin(self._ordered.pop(number))
        if self._followed or self._written or self._waiting or self._ordered:
            return
        if all(patch.is_outermost() for patch in self._patches):
            undo(self._patches)
            self._patches = []
