"""Picks how a step's tensors are checked on this device, by trying each way on known input."""

import math
from array import array
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_layout import (
    Choices,
    Inputs,
    Kept,
    Page,
    Selection,
    Shape,
)
from infersan.instrument.kernels.step_check_reference import Reference


class StepCheck(Protocol):
    def launch(
        self,
        page: Page,
        kept: Kept,
        inputs: Inputs,
        logits: torch.Tensor | None,
        choices: Choices | None,
        selection: Selection | None,
    ) -> None:
        """Waits for nothing. With no rows in `inputs`, all of its slots count as padding."""


def choose(shape: Shape, note: Callable[[str], None]) -> tuple[str, StepCheck]:
    """Compiles, and waits for the device. `note` is told of each way that failed."""
    for name, make in _ways(shape):
        try:
            prove(check := make(), shape)
        except Exception as error:
            note(f"the {name} failed its self-test: {error!r}")
        else:
            return name, check
    prove(reference := Reference(shape), shape)
    return "torch", reference


def _ways(shape: Shape) -> Iterator[tuple[str, Callable[[], StepCheck]]]:
    def kernel(direct: bool) -> StepCheck:
        from infersan.instrument.kernels.step_check_kernel import Kernel

        made = Kernel(shape)
        if direct:
            prove(made, shape)
            made.go_direct()
        return made

    if shape.device.type == "cuda":
        yield "direct launch", lambda: kernel(True)
        yield "Triton launch", lambda: kernel(False)


def prove(check: StepCheck, shape: Shape) -> None:
    """A row at position 0 and a row of padding: first sound, then wrong in every respect."""
    page, kept = Page(shape), Kept(shape._replace(seats=1), 3)
    kept.owners[:, 1] = 7 * at.SERIAL
    for scheduled in kept.tables:
        scheduled.fill_(1)

    def tensor(values: object, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=shape.device)

    wrong: list[dict[int, int]] = [{0: 1}, {0: 0}, {0: 1}, {0: 2, 1: -1}, {0: 2}]
    reads = any(group.entries for group in shape.groups)
    wrong += [{0: at.FLAT}, {0: 5}, {0: 1}, {0: 0}, {0: 2} if reads else {}, {0: 1}]
    wrong += [{0: at.MASKED * at.SERIAL + 2}]
    for group in shape.groups:
        wrong += [{0: 2 * group.size, 1: 0}, {0: at.SERIAL // 2} if group.entries else {}]
    wrong += [] if shape.groups else [{}, {}]
    record = at.RECORD.pack(7, 0, -1, at.JUDGED, 1, 0, 1, 1, math.inf, 1, 0, 0)
    hidden = tensor([[0] * at.COMPARED, [1] * at.COMPARED], torch.bfloat16)
    for bad in (0, 1):
        lengths = tensor([1 + bad, -bad], torch.int32)
        inputs = Inputs(
            tensor([bad, 0], torch.int64),
            lengths,
            tensor([0, 1 + bad, 1], torch.int32),
            {g: tensor([n * (1 + bad), bad - 1], torch.int64) for g, n, *_ in shape.groups},
            *(1, 1, 2, 2),
            tensor([9 + bad, 0], torch.int32),
            [(tensor([[(1 - bad) * each.split]], torch.int32), lengths) for each in shape.groups],
        )
        logits = tensor([[1, -torch.inf, bad]], torch.bfloat16)
        made = tensor([[bad]], torch.int64), tensor([1], torch.int32)
        choices = Choices(hidden, tensor([0], torch.int64), hidden[bad:][:1], logits, *made)
        selection = Selection(tensor([[5 * bad, -1]], torch.int32), 1)
        page.prompt[0] = 9
        ticket = page.fill(record + array("i", [0, 1, 0, 0, 1, 0, 1]).tobytes())
        kept.last.zero_()
        check.launch(page, kept, inputs, logits, choices, selection)
        if shape.device.type != "cpu":
            torch.accelerator.synchronize(shape.device)
        found = page.take()
        if found != (wrong if bad else [{}] * len(wrong)) or page.chosen[0] != bad:
            raise RuntimeError(f"{'wrong' if bad else 'sound'} input gave {found}")
        if not page.proves(ticket, 1, 1, 1):
            raise RuntimeError("the launch left no receipt")
