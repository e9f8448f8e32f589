"""Puts Python functions where vLLM looks up its compiled operators."""

from collections.abc import Callable

import torch


def supply(*operators: Callable[..., object]) -> None:
    for operator in operators:
        setattr(torch.ops._C, operator.__name__, operator)
