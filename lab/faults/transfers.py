"""Defects of the NIXL connector, and of the scheduler's handling of transfers.

Servers are slow to start, so `install` puts in all of them, and each strikes the requests whose id
contains its name. The links of `link.py` can be named in the same way.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lab.faults import link, patch
from lab.faults.link import strike
from lab.faults.scheduler import SCHEDULER

NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
WORKER = f"{NIXL}.base_worker:NixlBaseConnectorWorker"
PULLER = f"{NIXL}.pull_worker:NixlPullConnectorWorker"

# The link that a request gets, by the name in its id.
LINKS = {
    "slow_link": "slow_link",
    "held_link": "held_link",
    "dead_link": "dead_link",
    "broken_link": "broken_link",
    "early_completion": "slow_link",
    "won_race": "prompt_link",
    "double_report": "slow_link",
    "freed_destination": "held_link",
    "ignored_failure": "broken_link",
    "credited_failure": "broken_link",
}

Groups = list[list[int]]
# The source blocks of each cache group, from the right ones and from all that were offered.
PAIRINGS: dict[str, Callable[[Groups, Groups], Groups]] = {
    "shifted_blocks": lambda right, _: [[*group[1:], *group[:1]] for group in right],
    "reversed_blocks": lambda right, _: [group[::-1] for group in right],
    "wrong_end": lambda right, offered: [offered[g][: len(its)] for g, its in enumerate(right)],
    "wrong_group": lambda right, _: [
        np.resize(right[g - 1], len(its)).tolist() for g, its in enumerate(right)
    ],
}

_reading = ""  # the request whose read this worker is preparing


def install() -> None:
    _bad_links()
    for fault in (
        early_completion,
        won_race,
        double_report,
        dropped_layer,
        swapped_layers,
        swapped_unseen,
        mispaired_blocks,
        reordered_table,
        damaged_layer,
        ignored_failure,
        credited_failure,
        freed_in_transfer,
        undeferred_free,
        zeroed_destination,
    ):
        fault()


def gpu_checksums() -> None:
    """Not a fault: checksums are taken by the GPU's kernel, in Triton's interpreter."""
    from infersan.instrument.kernels import checksum_kernel, checksums

    checksums._backend = checksum_kernel.Kernel


def broken_hook() -> None:
    """infersan's hook on NIXL raises at the first load."""
    patch("infersan.instrument.vllm.transfer.nixl:NixlWatch._landed")(lambda *_: 1 / 0)


def restored_agent() -> None:
    """Not a fault: the worker replaces its NIXL agent, as it does when a checkpoint is restored."""

    @patch(f"{WORKER}.register_kv_caches")
    def _(register: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        worker.nixl_wrapper = worker._create_nixl_wrapper()
        return register(*args, **kwargs)


def _named(requests: Iterable[str], fault: str) -> list[str]:
    return [request for request in requests if fault in request]


def _bad_links() -> None:
    rank = 0

    @patch(f"{PULLER}._read_blocks_for_req")
    def _(read: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        global _reading
        nonlocal rank
        _reading, rank = args[0], worker.tp_rank
        try:
            return read(*args, **kwargs)
        finally:
            _reading = ""

    def condition() -> tuple[str, str] | None:
        if "double_report" in _reading and rank == 0:
            return None
        return next(((bad, _reading) for name, bad in LINKS.items() if name in _reading), None)

    link.install(condition)


def early_completion() -> None:
    """A read over a slow link is reported as done as soon as it has been posted."""

    @patch(f"{WORKER}._pop_done_transfers")
    def _(pop: Any, _: Any, args: Any, kwargs: Any) -> Any:
        done, failed = pop(*args, **kwargs)
        for request in _named(args[0], "early_completion"):
            strike("early_completion", request)
            _abandoned.append(args[0].pop(request))
            done.add(request)
        return done, failed


_abandoned: list[Any] = []  # a handle that is collected cancels its read


def won_race() -> None:
    """A read is reported as done with no look at its handle, and happens to be done."""

    @patch(f"{WORKER}._pop_done_transfers")
    def _(pop: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        lucky = _named(args[0], "won_race")
        for request in lucky:
            strike("won_race", request)
            _abandoned.append(handles := args[0].pop(request))
            for handle in handles:
                link.await_unseen(worker.nixl_wrapper, handle)
        done, failed = pop(*args, **kwargs)
        return done.union(lucky), failed


def double_report() -> None:
    """Rank 0 reports its read twice, while the other ranks' links are slow."""
    owed: list[str] = []
    polls = 0

    @patch(f"{WORKER}.get_transfer_results")
    def _(results_of: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        nonlocal polls
        results = results_of(*args, **kwargs)
        polls += 1
        if worker.tp_rank == 0 and (due := _named(results.finished_recving, "double_report")):
            owed.extend(due)
            polls = 0
        # Reports that are made between the same two steps would merge into one.
        if owed and polls == 20:
            strike("double_report", owed[-1])
            results.finished_recving.add(owed.pop())
        return results


def dropped_layer() -> None:
    """The descriptors of the first of two layers are left out, at both ends."""

    @patch(f"{WORKER}._compute_desc_ids")
    def _(compute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        descriptors = compute(*args, **kwargs)
        if "dropped_layer" not in _reading:
            return descriptors
        strike("dropped_layer", _reading)
        if isinstance(descriptors, tuple):  # from 0.36 one call gives both ends
            return tuple(end[len(end) // 2 :] for end in descriptors)
        return descriptors[len(descriptors) // 2 :]


def _swap_halves(indices: Any) -> Any:
    return np.roll(indices, len(indices) // 2)


def swapped_layers() -> None:
    """Each of two layers is read from the other's region."""
    calls = 0

    @patch(f"{WORKER}._compute_desc_ids")
    def _(compute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        nonlocal calls
        descriptors = compute(*args, **kwargs)
        if "swapped_layers" not in _reading:
            return descriptors
        strike("swapped_layers", _reading)
        if isinstance(descriptors, tuple):
            return descriptors[0], _swap_halves(descriptors[1])
        calls += 1  # one for each end
        return _swap_halves(descriptors) if calls % 2 else descriptors


def swapped_unseen() -> None:
    """The same inside NIXL's agent, where only the data shows it."""
    from vllm.distributed.nixl_utils import NixlWrapper

    @patch(f"{NixlWrapper.__module__}:{NixlWrapper.__name__}.make_prepped_xfer")
    def _(make: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if "swapped_unseen" in _reading:
            strike("swapped_unseen", _reading)
            args = *args[:4], _swap_halves(args[4]), *args[5:]
        return make(*args, **kwargs)


def mispaired_blocks() -> None:
    """Blocks are read from the wrong sources, in one of the ways of `PAIRINGS`. With
    `last_left_out`, the producer's last block is not read."""

    @patch(f"{WORKER}._apply_prefix_caching")
    def _(pair: Any, _: Any, args: Any, kwargs: Any) -> Any:
        offered = [list(group) for group in kwargs.get("prefill_block_ids") or args[1]]
        local, remote = pair(*args, **kwargs)
        for name, pairing in PAIRINGS.items():
            if name in _reading:
                right, remote = remote, pairing([list(group) for group in remote], offered)
                if [list(group) for group in right] != remote:
                    strike(name, _reading)
        if "last_left_out" in _reading:
            strike("last_left_out", _reading)
            local, remote = ([group[:-1] for group in end] for end in (local, remote))
        return local, remote


def reordered_table() -> None:
    """Two blocks change places in a request's table, between its load and its first step."""

    @patch(f"{SCHEDULER}._update_waiting_for_remote_kv")
    def _(update: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        result, request = update(*args, **kwargs), args[0].request_id
        if "reordered_table" in request:
            strike("reordered_table", request)
            manager = scheduler.kv_cache_manager.coordinator.single_type_managers[0]
            table = manager.req_to_blocks[request]
            table[0], table[-1] = table[-1], table[0]
        return result


def damaged_layer() -> None:
    """One block of the first layer changes between its arrival and the report."""

    @patch(f"{WORKER}._pop_done_transfers")
    def _(pop: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        done, failed = pop(*args, **kwargs)
        for request in _named(done, "damaged_layer"):
            strike("damaged_layer", request)
            block = worker._recving_metadata[request].local_physical_block_ids[0][1]
            caches = worker.device_kv_caches
            caches[min(caches)][block] *= -4
        return done, failed


def ignored_failure() -> None:
    """The connector takes a handle that failed for one that finished."""

    @patch(f"{WORKER}._pop_done_transfers")
    def _(pop: Any, _: Any, args: Any, kwargs: Any) -> Any:
        done, failed = pop(*args, **kwargs)
        for request in _named(failed, "ignored_failure"):
            strike("ignored_failure", request)
            failed.remove(request)
        return done, failed


def credited_failure() -> None:
    """The connector reports a failure, and the scheduler credits the tokens all the same."""

    @patch(f"{SCHEDULER}._handle_failed_recving")
    def _(handle: Any, _: Any, args: Any, kwargs: Any) -> Any:
        ignored = _named(args[0], "credited_failure")
        for request in ignored:
            strike("credited_failure", request)
        return handle(args[0].difference(ignored))

    @patch(f"{SCHEDULER}._handle_invalid_blocks")
    def _(handle: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        blocks, *rest = args
        for request in _named(scheduler.requests, "credited_failure"):
            blocks = blocks.difference(*scheduler.kv_cache_manager.get_block_ids(request))
        return handle(blocks, *rest, **kwargs) if blocks else set()


def freed_in_transfer() -> None:
    """Blocks that a finished request should keep for a transfer go to the head of the free list.

    `freed_destination` is for a request that is aborted while its link is held, and
    `freed_source` for one whose blocks are on offer.
    """

    @patch(f"{SCHEDULER}._free_request")
    def _(free: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        params, request = free(*args, **kwargs), args[0]
        for fault in "freed_destination", "freed_source":
            if fault in request.request_id and request.request_id in scheduler.requests:
                strike(fault, request.request_id)
                cache = scheduler.kv_cache_manager
                cache.evict_blocks(set().union(*cache.get_block_ids(request.request_id)))
                cache.free(request)
        return params


def undeferred_free() -> None:
    """A request's blocks are freed while a step that was scheduled ahead still writes them."""

    @patch(f"{SCHEDULER}._request_blocks_can_be_freed")
    def _(can_be_freed: Any, _: Any, args: Any, kwargs: Any) -> Any:
        safe = can_be_freed(*args, **kwargs)
        if safe or "undeferred_free" not in args[0].request_id:
            return safe
        strike("undeferred_free", args[0].request_id)
        return True


def zeroed_destination() -> None:
    """A load's blocks are listed for zeroing. Only models with recurrent layers zero blocks.

    `zeroed_destination` lists them in the step that starts the load, where a CPU always zeroes
    first. `zeroed_late` lists them once the load has ended, as when a GPU's queue is long.
    """
    struck: set[str] = set()

    @patch(f"{SCHEDULER}._get_new_block_ids_to_zero")
    def _(listed: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        blocks = listed(*args, **kwargs) or []
        moments = {"zeroed_destination": "WAITING_FOR_REMOTE_KVS", "zeroed_late": "RUNNING"}
        for fault, status in moments.items():
            for request in _named(scheduler.requests.keys() - struck, fault):
                is_load = not scheduler.requests[request].kv_transfer_params["do_remote_decode"]
                if is_load and scheduler.requests[request].status.name == status:
                    strike(fault, request)
                    struck.add(request)
                    tables = scheduler.kv_cache_manager.get_block_ids(request)
                    blocks = [*blocks, *(block for table in tables for block in table if block)]
        return blocks or None
