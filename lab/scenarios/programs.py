"""Plain torch programs for `lab.engines.ranks`. In the faulty ones, the last rank is at fault."""

import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

FOREVER = 600


def varied(rank: int) -> None:
    """Healthy, on three ranks: subgroups, point to point, asynchronous and uneven operations."""
    low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
    for rows in range(1, 6):
        x = torch.full((rows, 4), rank + 1.0)
        dist.all_reduce(x)
        assert x.eq(6).all()
        for group in [[low], [low, high], [high]][rank]:
            dist.all_reduce(x, dist.ReduceOp.MAX, group)
        if rank == 0:
            dist.send(x, 2)
        elif rank == 2:
            dist.recv(x, 0)
        sent, got = torch.tensor([rank]), torch.tensor([-1])
        for work in [dist.isend(sent, (rank + 1) % 3), dist.irecv(got, (rank - 1) % 3)]:
            work.wait()
        assert got.item() == (rank - 1) % 3
        pending = [torch.full((rows,), float(rank)) for _ in range(3)]
        for work in [dist.all_reduce(each, async_op=True) for each in pending]:
            work.wait()
        assert all(each.eq(3).all() for each in pending)
        _rooted(rank, x)
        _gathers(rank, rows)
        dist.barrier()


def _rooted(rank: int, x: torch.Tensor) -> None:
    """Only the root has the lists, so the ranks' arguments differ."""
    parts = [torch.zeros_like(x) for _ in range(3)] if rank == 1 else None
    dist.broadcast(x, 1)
    dist.gather(x, parts, 1)
    dist.scatter(x, parts, 1)
    dist.reduce(x, 1)


def _gathers(rank: int, rows: int) -> None:
    own, whole, objects = torch.full((rows,), float(rank)), torch.empty(3 * rows), [None] * 3
    dist.all_gather_into_tensor(whole, own)
    dist.all_gather(list(whole.chunk(3)), own)
    dist.reduce_scatter_tensor(own, whole)
    dist.all_gather_object(objects, "x" * (100 * rank))
    assert [len(each) for each in objects] == [0, 100, 200]
    uneven = torch.empty(6)
    dist.all_to_all_single(uneven, torch.ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)


def skipping(rank: int) -> None:
    _agree()
    if not _is_last(rank):
        dist.all_reduce(torch.ones(4))
    dist.barrier()


def mismatched(rank: int) -> None:
    """The same bytes in another shape, which gloo carries without complaint."""
    _agree()
    dist.all_reduce(torch.ones((3, 2) if _is_last(rank) else (2, 3)))
    _agree()


def leaving(rank: int) -> None:
    _agree()
    if _is_last(rank):
        sys.exit(0)
    _agree()


def killed(rank: int) -> None:
    _agree()
    if _is_last(rank):
        signal.raise_signal(signal.SIGKILL)
    _agree()


def frozen(rank: int) -> None:
    _agree()
    if _is_last(rank):
        signal.raise_signal(signal.SIGSTOP)
    _agree()


def dawdling(rank: int) -> None:
    _agree()
    if _is_last(rank):
        time.sleep(FOREVER)
    _agree()


def summing(_: int) -> None:
    _agree()


def faulty_allreduce(allreduce: Callable[..., Any]) -> Callable[..., Any]:
    """For `ProcessGroup.allreduce`, under infersan's hook: the last rank's sums are off by one."""

    def faulty(group: Any, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        work = allreduce(group, tensors, *args, **kwargs)
        if _is_last(dist.get_rank()):
            work.wait()
            tensors[0][1] += 1
        return work

    return faulty


def _agree() -> None:
    for _ in range(3):
        dist.all_reduce(torch.ones(4))


def _is_last(rank: int) -> bool:
    return rank == dist.get_world_size() - 1
