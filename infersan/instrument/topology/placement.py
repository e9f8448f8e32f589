"""Which GPU each rank should get, so that the ranks which talk most are closest."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from infersan.instrument.topology.links import Topology, TopologyError, distance


class Layout(NamedTuple):
    """Ranks are numbered as in vLLM: by replica, then stage, then tensor-parallel rank."""

    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    def groups(self, order: Sequence[int]) -> list[Sequence[int]]:
        return [order[start : start + self.tp] for start in range(0, self.ranks, self.tp)]

    def tensor_pairs(self, order: Sequence[int]) -> list[tuple[int, int]]:
        return [pair for group in self.groups(order) for pair in itertools.combinations(group, 2)]

    def pipeline_pairs(self, order: Sequence[int]) -> list[tuple[int, int]]:
        return [
            (order[rank], order[rank + self.tp])
            for rank in range(self.ranks)
            if rank // self.tp % self.pp < self.pp - 1
        ]


def propose(topology: Topology, layout: Layout, present: Sequence[int]) -> list[int]:
    """GPUs from `present`, by rank. They keep their order unless a closer one is found."""
    if layout.ranks > len(present):
        raise TopologyError(
            f"tp {layout.tp} x pp {layout.pp} x dp {layout.dp} is {layout.ranks} ranks, more than "
            f"the GPUs available ({len(present)}); with several hosts, give one host's share"
        )
    search = _Search(topology, layout)
    starts = [search.gathered(present), list(present)]
    best = min(map(search.improved, starts), key=search.cost)
    chosen = best if search.cost(best) < search.cost(present) else present
    return list(chosen[: layout.ranks])


class _Search:
    def __init__(self, topology: Topology, layout: Layout) -> None:
        self._layout = layout
        self._distances = {pair: distance(kind) for pair, kind in topology.kinds.items()}

    def cost(self, order: Sequence[int]) -> tuple[list[int], list[int]]:
        """Tensor parallelism talks in every layer and a pipeline once a step, so it comes first."""
        layout = self._layout
        return self._spread(layout.tensor_pairs(order)), self._spread(layout.pipeline_pairs(order))

    def _spread(self, pairs: Sequence[tuple[int, int]]) -> list[int]:
        """Farthest first: no number of near pairs makes up for one more far pair."""
        return sorted((self._distances[pair] for pair in pairs), reverse=True)

    def gathered(self, gpus: Sequence[int]) -> list[int]:
        """Takes the tightest group that is left, again and again."""
        order: list[int] = []
        free = list(gpus)
        while len(order) < self._layout.ranks:
            order += min(
                (self._around(seed, free) for seed in free),
                key=lambda group: self._spread(list(itertools.combinations(group, 2))),
            )
            free = [gpu for gpu in free if gpu not in order]
        return order + free

    def _around(self, seed: int, free: list[int]) -> list[int]:
        group = [seed]
        while len(group) < self._layout.tp:
            others = (gpu for gpu in free if gpu not in group)
            group.append(min(others, key=lambda gpu: self._spread([(gpu, g) for g in group])))
        return sorted(group)

    def improved(self, order: list[int]) -> list[int]:
        """Swaps two GPUs, or two whole groups, for as long as that helps."""
        layout, cost = self._layout, self.cost(order)
        swaps = [
            (a, b, width)
            for width in sorted({1, layout.tp}, reverse=True)
            for a in range(0, layout.ranks, width)
            for b in range(a + width, len(order) - width + 1, width)
        ]
        while True:
            before = cost
            for a, b, width in swaps:
                trial = list(order)
                first, second = slice(a, a + width), slice(b, b + width)
                trial[first], trial[second] = order[second], order[first]
                if (trial_cost := self.cost(trial)) < cost:
                    order, cost = trial, trial_cost
            if cost == before:
                return order
