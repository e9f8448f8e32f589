"""Keeps blocks that may hold a NaN out of the pool until every rank has zeroed them."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from infersan.events import BlockId, RequestId
from infersan.instrument.hooks import Guard, original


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
        # The owner and name of a method, our hook, and the earlier hook that it hides, if any.
        self._hooks: list[tuple[Any, str, Any, Any]] = []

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
        if self._hooks:
            return
        scheduler = self._scheduler.get_request_counts.__self__  # ours is a weak proxy
        self._wrap(scheduler, "schedule", self._on_schedule)
        self._wrap(scheduler, "update_from_output", self._on_update)
        self._wrap(scheduler, "reset_prefix_cache", self._on_reset)
        self._wrap(self._pool, "free_blocks", self._on_free)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        call = original(owner, name)
        hidden = call if call is getattr(owner, name) else None

        def hook(*args: Any, **kwargs: Any) -> Any:
            return wrapper(call, *args, **kwargs)

        setattr(owner, name, hook)
        self._hooks.append((weakref.proxy(owner), name, hook, hidden))

    def _on_schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        due = [*self._waiting]  # the step may still use a block that its scheduling frees
        step = schedule(*args, **kwargs)
        self._guard(self._order, step, due)
        self._guard(self._note_writes, step)
        return step

    def _on_update(self, update: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = update(scheduler_output, *args, **kwargs)
        self._guard(self._release, scheduler_output)
        return outputs

    def _on_free(self, free: Any, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        blocks = list(ordered_blocks)
        result = free(blocks, *args, **kwargs)
        if self._written and not self._resetting:
            self._guard(self._catch, [block.block_id for block in blocks])
        return result

    def _on_reset(self, reset: Any, *args: Any, **kwargs: Any) -> Any:
        """The pool refuses a reset, and so a sleep, while any block is held."""
        pinned = [self._pool.blocks[b] for b in self._waiting.union(*self._ordered.values())]
        self._resetting = True
        self._guard(self._unpin, [block.block_id for block in pinned])
        try:
            return reset(*args, **kwargs)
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
            for table in scheduler.kv_cache_manager.get_blocks(name).blocks:
                # A host tier has a pool, and ids, of its own.
                ours = (b for b in table if b.block_id < len(pool) and pool[b.block_id] is b)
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
        if all(getattr(owner, name) is ours for owner, name, ours, _ in self._hooks):
            for owner, name, _, hidden in self._hooks:
                setattr(owner, name, hidden) if hidden else delattr(owner, name)
            self._hooks = []
