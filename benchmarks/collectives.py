"""The time that infersan adds to a collective, beside TORCH_DISTRIBUTED_DEBUG=DETAIL's.

    scripts/engine vllm-0.35 python benchmarks/collectives.py

Two ranks over gloo on loopback. Gloo's own noise is far above a microsecond, so the limits are
judged on the real hooks around operations that do nothing. Exits with 1 if one is over a limit.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.host_time import median_interval
from lab.engines import ranks

LIMIT = 2.0  # microseconds
SHARE_OF_DETAIL = 0.01
DETAIL = "`TORCH_DISTRIBUTED_DEBUG=DETAIL`"
_SHAPE = 1, 4096  # one decode row of an 8B model
_WARM_UP_SLICES = 3
_UNHOOKED = dist.ProcessGroup.allreduce

Sides = Mapping[str, Callable[[], object]]
Times = dict[str, list[float]]


def take_turns(sides: Sides, slices: int, calls: int) -> Times:
    """Microseconds a call, for each slice of each side. Every rank goes in the same order."""
    names = list(sides)
    times: Times = {name: [] for name in names}
    for index in range(-_WARM_UP_SLICES, slices):
        dist.barrier()
        for name in names[index % len(names) :] + names[: index % len(names)]:
            call, start = sides[name], time.perf_counter()
            for _ in range(calls):
                call()
            if index >= 0:
                times[name].append((time.perf_counter() - start) / calls * 1e6)
    return times


def over_gloo(slices: int) -> Times:
    plain = dist.new_group()
    # What the variable sets. torch reads it when a group is made, so one process can have both.
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    detailed = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    assert type(detailed._get_backend(torch.device("cpu"))).__name__ == "_ProcessGroupWrapper"
    hooked = dist.ProcessGroup.allreduce
    tensors, options = [torch.zeros(_SHAPE)], dist.AllreduceOptions()
    sides = {
        "off": lambda: _UNHOOKED(plain, tensors, options).wait(),
        "infersan": lambda: hooked(plain, tensors, options).wait(),
        DETAIL: lambda: _UNHOOKED(detailed, tensors, options).wait(),
    }
    return take_turns(sides, slices, 20)


def nothing(first: Any, second: Any = None, third: Any = None, fourth: Any = None) -> None:
    """In place of an operation."""


class Communicator:
    all_reduce = send = recv = nothing


def around_nothing(slices: int) -> Times:
    from infersan.instrument.torch import groups
    from infersan.instrument.vllm.distributed import communicators

    group, tensor, cls = dist.group.WORLD, torch.zeros(_SHAPE), dist.ProcessGroup
    tensors, device = [tensor], Communicator()
    coordinator = SimpleNamespace(
        world_size=2,
        rank_in_group=dist.get_rank(),
        unique_name="tp:0",
        device_group=dist.new_group(),
        cpu_group=group,
        device_communicator=device,
    )
    communicators.attach(groups.current, coordinator, nothing)
    reduce, gather, on_device = cls.allreduce, cls._allgather_base, device.all_reduce
    assert nothing not in (reduce, gather) and "all_reduce" in vars(device)
    sides = {
        "off": lambda: nothing(tensor),
        "vLLM communicator, all-reduce": lambda: on_device(tensor),
        "Process group, all-reduce": lambda: reduce(group, tensors, None),
        "Process group, all-gather": lambda: gather(group, tensor, tensor, None),
    }
    return take_turns(sides, slices, 1000)


def on_two_ranks(measure: Callable[[], Times]) -> Times:
    """Rank 0's times, from a run in which infersan compared the ranks and found nothing."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def program(rank: int) -> None:
            (folder / f"{rank}.json").write_text(json.dumps(measure()))

        with ranks.world(program, folder, 2, env={"INFERSAN": "1"}) as world:
            assert world.join(3600) == [0, 0]
        report = world.report()
        assert (report["violations"], report["internal_errors"]) == ([], 0), report
        assert report["checks"]["collective.sequence"]
        return json.loads((folder / "0.json").read_text())


def added(times: Times, side: str) -> list[float]:
    return [on - off for on, off in zip(times[side], times["off"], strict=True)]


def row(times: Times, side: str, digits: int) -> str:
    extra = added(times, side)
    figures = statistics.median(times[side]), statistics.median(extra), *median_interval(extra)
    whole, median, low, high = (f"{figure:.{digits}f}" for figure in figures)
    return f"| {side} | {whole} | {median} | {low} to {high} |"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--slices", type=int, default=200, help="turns that each side takes")
    slices = parser.parse_args().slices

    real = on_two_ranks(partial(over_gloo, slices))
    with mock.patch.multiple(dist.ProcessGroup, allreduce=nothing, _allgather_base=nothing):
        empty = on_two_ranks(partial(around_nothing, slices))

    print("| All-reduce over gloo | µs/call | Added, µs | 95% interval |\n|---|--:|--:|--:|")
    print(f"| Off | {statistics.median(real['off']):.0f} | | |")
    print(row(real, "infersan", 0), row(real, DETAIL, 0), sep="\n", end="\n\n")
    print("| Hook, around nothing | µs/call | Added, µs | 95% interval | Of DETAIL's |")
    print("|---|--:|--:|--:|--:|")
    detail, failed = statistics.median(added(real, DETAIL)), False
    for side in list(empty)[1:]:
        cost = statistics.median(added(empty, side))
        over = cost > LIMIT or cost >= SHARE_OF_DETAIL * detail
        print(f"{row(empty, side, 2)} {cost / detail:.2%}{' (over)' if over else ''} |")
        failed |= over
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
