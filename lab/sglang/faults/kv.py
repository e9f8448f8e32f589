"""Faults of SGLang's scheduler, cache and runner.

Each strikes, once, a request whose id holds "victim" and the fault's name, on every rank or on
`LAB_FAULT_RANK`. Those that need another's slots take them from the last request named "neighbour".
"""

import os
import sys
import traceback
import time
from typing import Any

import torch

from lab.faults import patch

_struck: set[str] = set()
_neighbour: list[Any] = []
_BATCH = "sglang.srt.managers.schedule_batch:ScheduleBatch"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"


def _victim(requests: Any, fault: str) -> tuple[int, Any] | None:
    from sglang.srt.runtime_context import get_parallel

    rank = str(get_parallel().tp_rank)
    for row, request in enumerate(requests):
        is_new = "victim" in request.rid and fault in request.rid and request.rid not in _struck
        is_new &= "immune" not in request.rid
        if is_new and os.environ.get("LAB_FAULT_RANK", rank) == rank:
            _struck.add(request.rid)
            return row, request
    return None


def _row(batch: Any, request: Any) -> Any:
    return batch.req_to_token_pool.req_to_token[request.kv.req_pool_idx]


def install() -> None:
    @patch(f"{_BATCH}.prepare_for_extend")
    def _(call: Any, batch: Any, args: Any, kwargs: Any) -> None:
        call(*args, **kwargs)
        for request in batch.reqs:
            if "neighbour" in request.rid:
                _neighbour[:] = [_row(batch, request).clone()]
        if found := _victim(batch.reqs, "foreign_hit"):
            _row(batch, found[1])[:32] = _neighbour[0][:32]
        if found := _victim(batch.reqs, "shifted_hit"):
            row = _row(batch, found[1])
            row[16:32] = row[:16].clone()

    @patch(f"{_BATCH}.prepare_for_decode")
    def _(call: Any, batch: Any, args: Any, kwargs: Any) -> None:
        if found := _victim(batch.reqs, "early_free"):
            batch.token_to_kv_pool_allocator.free(_row(batch, found[1])[:16].long())
        if found := _victim(batch.reqs, "rewritten_row"):
            _row(batch, found[1])[:32] = _neighbour[0][:32]
        call(*args, **kwargs)

    @patch("sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        made, (batch, runner) = call(*args, **kwargs), args[:2]
        if not batch.forward_mode.is_decode():
            return made
        if found := _victim(batch.reqs, "stale_position"):
            made.positions[found[0]] -= 40
        if found := _victim(batch.reqs, "stray_write"):
            made.out_cache_loc = made.out_cache_loc.clone()
            made.out_cache_loc[found[0]] = _neighbour[0][5]
        if found := _victim(batch.reqs, "nan_in_cache"):
            runner.token_to_kv_pool.k_buffer[0][int(_row(batch, found[1])[3])] = torch.nan
        if _victim(batch.reqs, "stuck_step"):
            time.sleep(3600)
        return made

    @patch(f"{_SCHEDULER}.process_batch_result")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        batch, result = args
        if batch.forward_mode.is_decode() and (found := _victim(batch.reqs, "altered_token")):
            result.next_token_ids = result.next_token_ids.clone()
            result.next_token_ids[found[0]] ^= 1
        return call(*args, **kwargs)

    @patch(f"{_SCHEDULER}._get_new_batch_prefill_raw")
    def _(call: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        if any("never_admitted" in request.rid for request in scheduler.waiting_queue):
            return None, kwargs["running_batch"]
        return call(*args, **kwargs)


def spy_on_reads() -> None:
    """Logs each place where infersan reads a tensor in a way that would wait for a device. A
    replay's turn, between two steps, is meant to wait."""
    seen: set[str] = set()

    def is_replaying() -> bool:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        return any(code.co_qualname == "Turns._take" for code in callers)

    def spy(name: str) -> None:
        method = getattr(torch.Tensor, name)

        def read(*args: Any, **kwargs: Any) -> Any:
            code = sys._getframe(1).f_code
            place = f"{os.path.basename(code.co_filename)}:{code.co_name}:{name}"
            is_ours = sys._getframe(1).f_globals["__name__"].startswith("infersan.")
            is_ours &= not kwargs.get("non_blocking")
            if is_ours and place not in seen and not is_replaying():
                seen.add(place)
                print(f"READ {place}", flush=True)
            return method(*args, **kwargs)

        setattr(torch.Tensor, name, read)

    implicit = "__bool__", "__int__", "__float__", "__index__", "__array__", "__iter__"
    for name in ("tolist", "item", "cpu", "numpy", "to", "nonzero", "unique", *implicit):
        spy(name)
