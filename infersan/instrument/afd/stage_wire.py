"""`stage.sizes` and `stage-padding` for a transport of your own."""

from collections.abc import Sequence
from typing import Any

import torch

from infersan.fixes import interventions
from infersan.fixes.afd import stage_padding, stride
from infersan.instrument import afd
from infersan.instrument.afd.connection import RULES
from infersan.instrument.hooks import Guard
from infersan.instrument.stages import StageLinks


class StageWire:
    """One rank's end of a transport that carries a batch in stages.

    It checks sizes if `infersan.attach()` came first and INFERSAN is on. With `pad`, it pads
    either way. All `size` ranks make one, with the same `store` and `name`.
    """

    def __init__(
        self, store: Any, rank: int, size: int, *, pad: bool = False, name: str = "wire"
    ) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"rank {rank} is not among {size} ranks")
        self._pad = pad
        self._declared: dict[int, int] = {}
        self._held: dict[int, int] = {}
        self._links: Any = None
        if recorder := afd.recorder_in_use:
            self._guard = Guard(recorder, "StageWire", RULES)
            self._links = self._guard(lambda: StageLinks(recorder, store, rank, size, name=name))

    def publish(self, counts: Sequence[Sequence[int]], index: int) -> list[list[int]]:
        """On every sender, once a step: returns the counts to give to the receivers.

        `counts[stage]` holds the true rows of all senders, among which this one is at `index`.
        """
        published = [stride.equalise(rows) if self._pad else list(rows) for rows in counts]
        interventions.count(stage_padding.FIX, when=lambda: published != [*map(list, counts)])
        self._declared = {stage: rows[index] for stage, rows in enumerate(published)}
        return published

    def outgoing(self, receiver: int, stage: int, *tensors: Any, live: bool = True) -> list[Any]:
        """Returns what to send in place of `tensors`, which have one row a token."""
        if torch.compiler.is_compiling():
            raise RuntimeError("call StageWire inside a custom operator, or its sizes are frozen")
        if stage not in self._declared:
            raise ValueError(f"no counts were published for stage {stage}")
        declared, self._held[stage] = self._declared[stage], tensors[0].shape[0]
        wire = [stride.pad(tensor, declared) if self._pad else tensor for tensor in tensors]
        if self._links is not None:
            self._guard(lambda: self._links.sent(receiver, stage, wire[0], declared, live=live))
        return wire

    def incoming(self, stage: int, tensor: Any) -> Any:
        """The reply to this stage's last `outgoing`, without the padding."""
        return tensor[: self._held[stage]]

    def sliced(self, sender: int, stage: int, rows: int, *, live: bool = True) -> None:
        """On a receiver, for each sender and transfer: the rows that it really cuts."""
        if self._links is not None:
            self._guard(lambda: self._links.sliced(sender, stage, rows, live=live))

    def close(self) -> None:
        """Makes the last comparison. Call it before the store goes away."""
        if self._links is not None:
            self._guard(self._links.close)
            self._links = None
