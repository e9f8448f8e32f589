"""Damage to a model's weights."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from lab.faults import named, patch, strikes

MODULE = "model.layers.1.mlp.down_proj"
TENSOR = f"{MODULE}.weight"
SIGNAL = "LAB_WEIGHTS_SIGNAL"


def flip_bit(model: Any, bit: int = 0x40) -> None:
    """By default the highest bit of one number's exponent."""
    _flip(model.get_parameter(TENSOR).data, bit)


def flip_packed_bit(model: Any) -> None:
    """Of whatever a quantized layer has made of its weight."""
    _flip(max(model.get_submodule(MODULE).parameters(), key=torch.numel).data, 1)


def _flip(weight: torch.Tensor, bit: int) -> None:
    weight.as_strided((weight.numel(),), (1,)).view(torch.uint8)[4099:4100].bitwise_xor_(bit)


def zero_rows(model: Any) -> None:
    model.get_parameter(TENSOR).data[:48].zero_()


def scribble(model: Any) -> None:
    """Another buffer's bytes, such as a transfer to the wrong address leaves."""
    model.get_parameter(TENSOR).data[:48].view(torch.uint8).random_()


def swap_rows(model: Any) -> None:
    weight = model.get_parameter(TENSOR).data
    weight.copy_(weight.roll(1, 0))


def in_a_step(damage: Callable[[Any], None], rank: int = 0) -> None:
    """A stray write in the victim's first step."""

    @patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
    def _(execute: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        if worker.rank == rank and named(args[0].num_scheduled_tokens) and strikes("weights"):
            damage(worker.get_model())
        return execute(*args, **kwargs)


def at_a_signal() -> None:
    """Damages the first rank's weight once the file that `SIGNAL` names is there."""

    def wait(model: Any) -> None:
        while not os.path.exists(os.environ[SIGNAL]):
            time.sleep(0.05)
        zero_rows(model)

    @patch("vllm.v1.worker.gpu_worker:Worker.load_model")
    def _(load: Any, worker: Any, args: Any, kwargs: Any) -> None:
        load(*args, **kwargs)
        if worker.rank == 0:
            threading.Thread(target=wait, args=[worker.get_model()], daemon=True).start()


def never_loaded(name: str) -> None:
    """The first load skips one of the checkpoint's tensors, and vLLM does not notice."""

    loader = "vllm.model_executor.model_loader.default_loader:DefaultModelLoader"
    patch(f"{loader}.track_weights_loading")(lambda *_: None)

    @patch(f"{loader}.get_all_weights")
    def _(read: Any, _: Any, args: Any, kwargs: Any) -> Any:
        skipped = name if strikes("never_loaded") else ""
        return (pair for pair in read(*args, **kwargs) if pair[0] != skipped)
