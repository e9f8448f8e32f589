"""Lets the first of the tensor-parallel ranks lead the others through a replay's step."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from infersan.instrument.torch.runs import default_store


class Turn:
    """Rides SGLang's broadcast of new requests, so that all ranks stop between the same steps."""


class Ranks:
    def __init__(self, group: Any) -> None:
        """`group` is SGLang's coordinator."""
        self.is_alone = group.world_size == 1
        self._group, self._ranks = group.cpu_group, group.ranks
        self._are_ready = self.is_alone

    def join(self) -> None:
        """Says that this rank will answer a `Turn`."""
        if not self.is_alone:
            default_store().set(f"infersan/replay/{dist.get_rank()}", "1")

    def are_ready(self) -> bool:
        keys = [f"infersan/replay/{rank}" for rank in self._ranks]
        self._are_ready = self._are_ready or default_store().check(keys)
        return bool(self._are_ready)

    def tell(self, order: Any) -> Any:
        """None ends the turn. On the other ranks, it returns what the first has told."""
        box = [order]
        if not self.is_alone:
            dist.broadcast_object_list(box, self._ranks[0], self._group, torch.device("cpu"))
        return box[0]

    def orders(self) -> Iterator[Any]:
        while (order := self.tell(None)) is not None:
            yield order

    def gather(self, own: Any) -> list[Any]:
        """Of every rank, the first one's first."""
        found = [own] * len(self._ranks)
        if not self.is_alone:
            dist.all_gather_object(found, own, self._group)
        return found

    def worst(self, level: int) -> int:
        """The highest of any rank."""
        levels = torch.tensor([level], device="cpu")
        if not self.is_alone:
            dist.all_reduce(levels, dist.ReduceOp.MAX, self._group)
        return int(levels)
