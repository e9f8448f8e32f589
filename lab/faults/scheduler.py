"""Defects of the scheduler and its caches."""

import inspect
import pkgutil
import re
from typing import Any

from lab.faults import fired, named, patch, strikes
from lab.faults.source import rewrite

SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
CACHE = "vllm.v1.core.kv_cache_manager:KVCacheManager"
HASHING = "vllm.v1.core.kv_cache_utils"
MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"


def _decoding(scheduler: Any, name: str = "victim") -> Any:
    """The named request, once it is some tokens into its answer."""
    request = scheduler.requests.get(named(scheduler.requests, name))
    return request if request in scheduler.running and request.num_output_tokens >= 4 else None


def skipped_chunk() -> None:
    """A chunked prefill is credited with eight tokens that it has not computed."""

    @patch(f"{SCHEDULER}.schedule")
    def _(schedule: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        victim = scheduler.requests.get(named(scheduler.requests))
        unfinished = victim and 0 < victim.num_computed_tokens < victim.num_prompt_tokens - 8
        if unfinished and strikes("skipped_chunk"):
            victim.num_computed_tokens += 8
        return schedule(*args, **kwargs)


def overlong_hit() -> None:
    """A lookup claims one block more than it found."""

    @patch(f"{CACHE}.get_computed_blocks")
    def _(lookup: Any, cache: Any, args: Any, kwargs: Any) -> Any:
        blocks, length, *rest = lookup(*args, **kwargs)
        if "victim" in args[0].request_id and length and strikes("overlong_hit"):
            length += cache.block_pool.hash_block_size
        return blocks, length, *rest


def block_in_two_groups() -> None:
    """A group takes blocks for a load before the next group has taken hold of its hit."""
    fired["block_in_two_groups"] += 1
    target = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.allocate_new_computed_blocks"
    loads = "if num_external_computed_tokens > 0:\n"
    [second_loop] = re.findall(
        f"{loads} +for .*\n", inspect.getsource(pkgutil.resolve_name(target))
    )
    rewrite(target, (second_loop, f"    {loads}"))


def colliding_hashes() -> None:
    """Only the first token of each block is hashed."""

    @patch(f"{HASHING}:hash_block_tokens")
    def _(hash_block: Any, _: Any, args: Any, kwargs: Any) -> Any:
        fired["colliding_hashes"] += 1
        function, parent, tokens, *rest = args
        return hash_block(function, parent, tokens[:1], *rest, **kwargs)


def dropped_salt() -> None:
    """The salt is lost between the front end's request and the scheduler's."""

    @patch("vllm.v1.request:Request.__init__")
    def _(init: Any, _: Any, args: Any, kwargs: Any) -> None:
        fired["dropped_salt"] += 1
        init(*args, **{**kwargs, "cache_salt": None})


def double_allocation() -> None:
    """The neighbour's next block is one that holds the victim's prompt."""

    @patch(f"{CACHE}.allocate_slots")
    def _(allocate: Any, cache: Any, args: Any, kwargs: Any) -> Any:
        request, pool = args[0], cache.block_pool
        tables = cache.coordinator.single_type_managers[0].req_to_blocks
        victim = named(tables)
        new = allocate(*args, **kwargs)
        grows = new and new.blocks[0] and request.num_output_tokens
        if "neighbour" in request.request_id and victim and grows and strikes("double_allocation"):
            pool.free_blocks([tables[request.request_id][-1]])
            tables[request.request_id][-1] = new.blocks[0][-1] = tables[victim][2]
            pool.evict_blocks({tables[victim][2].block_id})
        return new


def freed_while_running() -> None:
    """A block of a running request goes to the head of the free list."""

    @patch(f"{SCHEDULER}.schedule")
    def _(schedule: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        if (victim := _decoding(scheduler)) and strikes("freed_while_running"):
            cache = scheduler.kv_cache_manager
            block = cache.get_blocks(victim.request_id).blocks[0][2]
            cache.evict_blocks({block.block_id})
            cache.block_pool.free_blocks([block])
        return schedule(*args, **kwargs)


def narrow_window() -> None:
    """The victim's blocks are let go 64 tokens before they leave the sliding window."""

    @patch(f"{MANAGERS}:SlidingWindowManager.remove_skipped_blocks")
    def _(remove: Any, manager: Any, args: Any, kwargs: Any) -> Any:
        request, computed, *rest = args
        if "victim" in request and computed == 104 and strikes("narrow_window"):
            computed += 64
            manager.block_pool.evict_blocks({b.block_id for b in manager.req_to_blocks[request]})
        return remove(request, computed, *rest, **kwargs)


def kept_rejected_draft() -> None:
    """One rejected draft stays in the request, and stays counted as computed."""

    @patch(f"{SCHEDULER}.update_from_output")
    def _(update: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        step, output = args
        victim = named(step.scheduled_spec_decode_tokens)
        rejected = victim and len(output.sampled_token_ids[output.req_ids.index(victim)]) <= len(
            step.scheduled_spec_decode_tokens[victim]
        )
        outputs = update(*args, **kwargs)
        if rejected and victim in scheduler.requests and strikes("kept_rejected_draft"):
            request = scheduler.requests[victim]
            request.num_computed_tokens += 1
            request.append_output_token_ids(step.scheduled_spec_decode_tokens[victim][-1] % 256)
        return outputs


def missed_rollback() -> None:
    """Under async scheduling, one step's rejected drafts are never taken off the counts."""

    @patch(f"{SCHEDULER}.update_from_output")
    def _(update: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        victim = _decoding(scheduler)
        before = victim and victim.num_computed_tokens
        outputs = update(*args, **kwargs)
        if victim and victim.num_computed_tokens < before and strikes("missed_rollback"):
            victim.num_output_placeholders += before - victim.num_computed_tokens
            victim.num_computed_tokens = before
        return outputs


def crossed_outputs() -> None:
    """The victim is given the token that was sampled for its neighbour."""

    @patch(f"{SCHEDULER}.update_from_output")
    def _(update: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        output = args[1]
        victim, neighbour = named(output.req_ids), named(output.req_ids, "neighbour")
        if victim and neighbour and _decoding(scheduler) and strikes("crossed_outputs"):
            rows, tokens = output.req_ids, output.sampled_token_ids
            tokens[rows.index(victim)] = list(tokens[rows.index(neighbour)])
        return update(*args, **kwargs)


def never_admits() -> None:
    """The victim is always told that there is no room."""

    @patch(f"{CACHE}.allocate_slots")
    def _(allocate: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if "victim" not in args[0].request_id:
            return allocate(*args, **kwargs)
        fired["never_admits"] += 1
        return None


def leaked_blocks() -> None:
    """All but three of the pool's blocks are lost."""

    @patch(f"{SCHEDULER}.schedule")
    def _(schedule: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        if strikes("leaked_blocks"):
            pool = scheduler.kv_cache_manager.block_pool
            pool.get_new_blocks(pool.get_num_free_blocks() - 3)
        return schedule(*args, **kwargs)


def lost_request() -> None:
    """The victim drops out of the running list and into no other."""

    @patch(f"{SCHEDULER}.schedule")
    def _(schedule: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        if (victim := _decoding(scheduler)) and strikes("lost_request"):
            scheduler.running.remove(victim)
        return schedule(*args, **kwargs)


def starved_request() -> None:
    """The victim waits for a step that never comes, while the others run."""

    @patch(f"{SCHEDULER}.schedule")
    def _(schedule: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        if victim := _decoding(scheduler):
            fired["starved_request"] += 1
            victim.next_decode_eligible_step = 10**9
        return schedule(*args, **kwargs)
