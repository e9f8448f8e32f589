"""Picks how a step's tensors are checked on this device, by trying each way on known input."""

from array import array
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_layout import Inputs, Page, Selection, Shape
from infersan.instrument.kernels.step_check_reference import Reference


class StepCheck(Protocol):
    def launch(
        self,
        page: Page,
        owners: torch.Tensor,
        inputs: Inputs,
        logits: torch.Tensor | None,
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
    page, lanes = Page(shape), range(len(shape.groups))
    owners = at.shared(shape, max(1, len(lanes)), 3)
    owners[:, 1] = 7 * at.SERIAL

    def tensor(values: object, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=shape.device)

    wrong: list[dict[int, int]] = [{0: 1}, {0: 0}, {0: 1}, {0: 2, 1: -1}, {0: 2}, {0: 1}]
    wrong += [{0: 5}, {0: 1}, *([{0: 2 * size, 1: 0} for _, size in shape.groups] or [{}])]
    for bad in (0, 1):
        inputs = Inputs(
            tensor([bad, 0], torch.int64),
            tensor([1 + bad, -bad], torch.int32),
            tensor([0, 1 + bad, 1], torch.int32),
            {g: tensor([size * (1 + bad), bad - 1], torch.int64) for g, size in shape.groups},
            *(1, 1, 2, 2),
        )
        logits = tensor([[1, -torch.inf, torch.nan if bad else 0]], torch.bfloat16)
        selection = Selection(tensor([[5 * bad, -1]], torch.int32), 1)
        ticket = page.fill(array("i", [0, 1, 7, 0, 0]).tobytes())
        check.launch(page, owners, inputs, logits, selection)
        if shape.device.type != "cpu":
            torch.accelerator.synchronize(shape.device)
        found = page.take()
        if found != (wrong if bad else [{}] * len(wrong)):
            raise RuntimeError(f"{'wrong' if bad else 'sound'} input gave {found}")
        if not page.proves(ticket, 1, 1, 1):
            raise RuntimeError("the launch left no receipt")
