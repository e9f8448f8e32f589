"""Faults of SGLang's scheduler, cache and runner.

Each strikes, once, a request whose id holds "victim" and the fault's name, on every rank or on
`LAB_FAULT_RANK`. Those that need another's slots take them from the last request named "neighbour".
"""

import os
import random
import sys
import time
import traceback
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from lab.faults import patch

_struck: set[str] = set()
_neighbour: list[Any] = []
_BATCH = "sglang.srt.managers.schedule_batch:ScheduleBatch"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"


def _victim(requests: Any, fault: str) -> tuple[int, Any] | None:
    from sglang.srt.runtime_context import get_parallel

    place = get_parallel()
    rank = str(place.pp_rank * place.tp_size + place.tp_rank)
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
        if found := _victim(batch.reqs, "crossed_window"):
            mapping = batch.token_to_kv_pool_allocator.full_to_swa_index_mapping
            own, other = _row(batch, found[1])[32:48].long(), _neighbour[0][32:48].long()
            mapping[own], mapping[other] = mapping[other], mapping[own]

    @patch(f"{_BATCH}.prepare_for_decode")
    def _(call: Any, batch: Any, args: Any, kwargs: Any) -> None:
        if found := _victim(batch.reqs, "early_free"):
            batch.token_to_kv_pool_allocator.free(_row(batch, found[1])[:16].long())
        if found := _victim([r for r in batch.reqs if len(r.output_ids) > 16], "short_window"):
            batch._evict_swa(found[1], found[1].seqlen + 42)
        if found := _victim(batch.reqs, "rewritten_row"):
            _row(batch, found[1])[:32] = _neighbour[0][:32]
        call(*args, **kwargs)

    @patch("sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        made, (batch, runner) = call(*args, **kwargs), args[:2]
        mode = batch.forward_mode
        if runner.is_draft_worker or not (mode.is_decode() or mode.is_target_verify()):
            return made
        width = len(made.positions) // max(1, len(batch.reqs))
        if found := _victim(batch.reqs, "stale_position"):
            made.positions[(found[0] + 1) * width - 1] -= 40
        if found := _victim(batch.reqs, "stray_write"):
            made.out_cache_loc = made.out_cache_loc.clone()
            made.out_cache_loc[(found[0] + 1) * width - 1] = _neighbour[0][5]
        if found := _victim(batch.reqs, "nan_in_cache"):
            pool = getattr(runner.token_to_kv_pool, "full_kv_pool", runner.token_to_kv_pool)
            pool.k_buffer[0][int(_row(batch, found[1])[3])] = torch.nan
        if _victim(batch.reqs, "stuck_step"):
            time.sleep(3600)
        return made

    @patch(f"{_SCHEDULER}.process_batch_result")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        batch, result = args
        if batch.forward_mode.is_decode() and (found := _victim(batch.reqs, "altered_token")):
            result.next_token_ids = result.next_token_ids.clone()
            result.next_token_ids[found[0] * (result.speculative_num_draft_tokens or 1)] ^= 1
        return call(*args, **kwargs)

    @patch(f"{_SCHEDULER}.run_batch")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """A step that is launched, and that its device never ends."""
        result = call(*args, **kwargs)
        if args[0].forward_mode.is_decode() and _victim(args[0].reqs, "stuck_device"):
            result.copy_done = SimpleNamespace(synchronize=partial(time.sleep, 3600))
        return result

    @patch(f"{_SCHEDULER}._get_new_batch_prefill_raw")
    def _(call: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        if any("never_admitted" in request.rid for request in scheduler.waiting_queue):
            return None, kwargs["running_batch"]
        return call(*args, **kwargs)


def in_speculation() -> None:
    """`kept_draft` accepts a draft that was wrong, and `long_step` goes on a position too far."""
    common = "sglang.srt.speculative.eagle_worker_common"

    @patch(f"{common}:eagle_sample")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        tokens, lengths, index = call(*args, **kwargs)
        is_short = (lengths < index.shape[1]).tolist()
        requests = args[1].reqs
        if found := _victim(
            [r for r, s in zip(requests, is_short, strict=True) if s], "kept_draft"
        ):
            row = requests.index(found[1])
            index[row, lengths[row]] = index[row, lengths[row] - 1] + 1
            lengths[row] += 1
        return tokens, lengths, index

    @patch("sglang.srt.speculative.eagle_worker_v2:EAGLEWorkerV2.verify")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if found := _victim(args[0].reqs, "long_step"):
            result.new_seq_lens[found[0]] += 1
        return result


def at_random() -> None:
    """In about every fifth step, a token of any request gets another position, or the slot of
    another token. The second overwrites what others read, or what the cache holds."""
    draw = random.Random(int(os.environ.get("LAB_SEED", "0")))

    @patch("sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        from sglang.srt.runtime_context import get_parallel

        made, (batch, runner), rank = call(*args, **kwargs), args[:2], str(get_parallel().tp_rank)
        if runner.is_draft_worker or os.environ.get("LAB_FAULT_RANK", rank) != rank:
            return made
        if batch.reqs and draw.random() < 1 / 5:
            token, other = draw.randrange(len(made.positions)), draw.choice(batch.reqs)
            if draw.random() < 0.5:
                made.positions[token] += 20
            else:
                made.out_cache_loc = made.out_cache_loc.clone()
                position = draw.randrange(max(1, other.kv.kv_committed_len))
                made.out_cache_loc[token] = _row(batch, other)[position]
        return made


def spy_on_reads() -> None:
    """Logs each place where infersan reads a tensor in a way that would wait for a device. A
    replay's turn, between two steps, is meant to wait."""
    seen: set[str] = set()

    def is_replaying() -> bool:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        return any(code.co_qualname == "Turns._take_turn" for code in callers)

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
