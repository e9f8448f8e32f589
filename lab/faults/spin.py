"""A kernel that stops its GPU for `LAB_FAULT_SECONDS`, also from inside a graph."""

import functools
import os

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit
def _spin(countdown: tl.tensor, MILLISECONDS: tl.constexpr) -> None:
    """Only the launch that counts down to zero takes any time."""
    left = tl.load(countdown)
    tl.debug_barrier()
    tl.store(countdown, tl.maximum(left - 1, 0))
    if left == 1:
        began = globaltimer()
        while (globaltimer() - began) // 1_000_000 < MILLISECONDS:
            pass


@functools.cache
def _countdown() -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device="cuda")


def count_down() -> None:
    _spin[(1,)](_countdown(), int(1000 * float(os.environ["LAB_FAULT_SECONDS"])), num_warps=1)


def prepare() -> None:
    if not _countdown.cache_info().currsize:
        count_down()  # which compiles it


def stick() -> None:
    stick_later(1)
    count_down()


def stick_later(launches: int = 3) -> None:
    _countdown().fill_(launches)
