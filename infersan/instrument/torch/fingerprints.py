"""Reduces a tensor to a few numbers a row, by which ranks can tell whether they hold the same."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from infersan.events.collectives import Fingerprint
from infersan.patches import Call, Patch

_PROJECTIONS = 4
_ROUNDINGS = 16  # the tolerance, in units of the dtype's precision
_GOLDEN = (5**0.5 - 1) / 2
# A method of a process group, its operation, and the result among its arguments.
_RESULTS: list[tuple[str, str, Call]] = [
    ("allreduce", "all_reduce", lambda args: args[0][0]),
    ("allgather", "all_gather", lambda args: torch.cat([part.flatten() for part in args[0][0]])),
    ("_allgather_base", "all_gather", lambda args: args[0]),
    ("all_gather_single", "all_gather", lambda args: args[0]),
]


def is_sampled(number: int, share: float) -> bool:
    """The same on every rank, and spread evenly."""
    return number * _GOLDEN % 1 < share


def tolerance(dtype: Any) -> float:
    return _ROUNDINGS * float(torch.finfo(dtype if dtype.is_floating_point else torch.float32).eps)


def project(tensor: Any, most_rows: int) -> Any:
    """Stays on the device. Beyond `most_rows`, neighbouring rows are taken as one."""
    rows = tensor.detach().reshape(len(tensor) if tensor.ndim > 1 else 1, -1).float()
    # Not a matrix product, whose precision a program may have lowered.
    parts = [(rows * signs).sum(1) for signs in _signs(rows.shape[1], rows.device)]
    sums = torch.stack([rows.square().sum(1), *parts], 1)
    if len(sums) > most_rows:
        together = -(-len(sums) // most_rows)
        sums = torch.nn.functional.pad(sums, (0, 0, 0, -len(sums) % together))
        sums = sums.view(-1, together, sums.shape[1]).sum(1)
    sums[:, 0].sqrt_()
    return sums


def can_project(tensor: Any) -> bool:
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.numel()
        and tensor.layout == torch.strided
        and not (tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() == 1))
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def finish(key: str, what: str, dtype: Any, after: Any, before: Any = None) -> Fingerprint:
    """Waits for the device."""
    result = after.cpu().numpy()
    unchanged = before is not None and bool(result.any()) and torch.equal(before, after)
    return Fingerprint(key, what, tolerance(dtype), result, unchanged)


def _signs(width: int, device: Any) -> Any:
    period = _period(device)
    return period.repeat(1, -(-width // period.shape[1]))[:, :width]


@functools.cache
def _period(device: Any) -> Any:
    generator = torch.Generator("cpu").manual_seed(0)  # the program's own must not move
    signs = torch.randint(2, (_PROJECTIONS, 8191), generator=generator, device="cpu")
    return (2.0 * signs - 1).float().to(device, non_blocking=True)


def hook_process_groups(current: Callable[[], Any]) -> None:
    """For a plain program. Only a call that is about to be waited for anyway is looked at."""

    def fingerprinting(op: str, result_of: Call, call: Call) -> Call:
        def collective(process_group: Any, *args: Any, **kwargs: Any) -> Any:
            groups, lane, before = current(), None, None
            try:
                if groups and args and not getattr(args[-1], "asyncOp", True):
                    lane = groups.lane(process_group)
                if lane and not (
                    is_sampled(lane.count, groups.deep) and can_project(result_of(args))
                ):
                    lane = None
                if lane and op == "all_reduce" and args[-1].reduceOp == dist.ReduceOp.SUM:
                    before = project(result_of(args), 16)
            except Exception as error:
                groups.trip(error)
                lane = None
            work = call(process_group, *args, **kwargs)
            if lane:
                if work is not None:
                    work.wait()
                try:
                    result, group = result_of(args), lane.listing.group
                    what = f"the result of collective {lane.count} of {group.name}, an {op}"
                    key = f"{group.name}-{group.members[0]}-{lane.count}"
                    fingerprint = finish(key, what, result.dtype, project(result, 16), before)
                    groups.world.add_fingerprint(fingerprint, group.members)
                except Exception as error:
                    groups.trip(error)
            return work

        return collective

    for name, op, result_of in _RESULTS:
        if hasattr(dist.ProcessGroup, name):
            Patch(dist.ProcessGroup, name, functools.partial(fingerprinting, op, result_of))
