"""Hangs and mismatches that work under torch.compile and CUDA graphs.

`install` puts all of them in. A request that is named `victim-FAULT` is struck once, in its first
step, or with `-decoding` in its first decode step. `-on0` and `-on1` pick the rank.
"""

import os
import re
import signal
import time
from collections.abc import Callable
from typing import Any

import torch

from lab.faults import collectives, patch, spin
from lab.faults.link import strike
from lab.faults.worker import V2

_VICTIM = re.compile(r"victim-(?P<fault>[a-z_]+)(?P<decoding>-decoding)?(-on(?P<rank>\d))?")
_ALL_REDUCE = "vllm.distributed.parallel_state:GroupCoordinator._all_reduce_out_place"
_DRAFTER = "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator._copy_request_inputs"
_ON_GPU = os.environ.get("VLLM_TARGET_DEVICE") != "cpu"
_armed: dict[str, str] = {}  # each fault's victim


def _sleep() -> None:
    time.sleep(float(os.environ["LAB_FAULT_SECONDS"]))


def _if_armed(fault: str, act: Callable[[], object] = lambda: None) -> bool:
    if victim := _armed.pop(fault, None):
        strike(fault, f"{victim} at {time.time_ns()}")
        act()
    return bool(victim)


def install() -> None:
    spent: set[str] = set()

    @patch(f"{V2}.execute_model")
    def _(execute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        step, rank = args[0], str(torch.distributed.get_rank())
        for request in step.scheduled_cached_reqs.req_ids + [
            new.req_id for new in step.scheduled_new_reqs
        ]:
            found = request not in spent and _VICTIM.search(request)
            is_due = found and (not found["decoding"] or step.num_scheduled_tokens[request] < 8)
            if found and is_due and found["rank"] in (rank, None):
                spent.add(request)
                _armed[found["fault"]] = request
        if _ON_GPU:
            spin.prepare()
        _if_armed("slow", _sleep)
        _if_armed("killed", lambda: signal.raise_signal(signal.SIGKILL))
        _if_armed("stuck", spin.stick)
        _if_armed("stuck_inside", spin.stick_later)
        return execute(*args, **kwargs)

    @patch(f"{V2}.sample_tokens")
    def _(sample: Any, _: Any, args: Any, kwargs: Any) -> Any:
        output = sample(*args, **kwargs)
        _if_armed("stuck_after", spin.stick)
        return output

    @patch(_DRAFTER)
    def _(copy: Any, _: Any, args: Any, kwargs: Any) -> Any:
        _if_armed("slow_drafter", _sleep)
        return copy(*args, **kwargs)

    @patch(_ALL_REDUCE)
    def _(all_reduce: Any, group: Any, args: Any, kwargs: Any) -> Any:
        """Inside the operator that hides it from the compiler."""
        if _ON_GPU:
            spin.count_down()
        if _if_armed("skipped"):
            return args[0].clone()
        if _if_armed("mis_sized"):
            return collectives.mis_sized(all_reduce, args[0])
        if _ON_GPU and os.environ.get("LAB_PAST_THE_COMMUNICATOR"):
            return group.device_communicator.pynccl_comm.all_reduce(args[0])
        return all_reduce(*args, **kwargs)
