"""The links between a host's GPUs, and how far apart each kind leaves two of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Nearest first.
_PCIE = {
    "PIX": "through at most one PCIe switch",
    "PXB": "through several PCIe switches",
    "PHB": "through a host bridge",
    "NODE": "between host bridges of one NUMA node",
    "SYS": "across NUMA nodes",
}
_DISTANCES = {kind: number for number, kind in enumerate(_PCIE, start=1)}


class TopologyError(ValueError):
    """The topology cannot be read or used. The message names the cause."""


@dataclass(frozen=True)
class Topology:
    """GPUs go by nvidia-smi's numbers, which need not be CUDA's."""

    gpus: tuple[int, ...]
    kinds: Mapping[tuple[int, int], str]  # of each pair, both ways round
    numa: Mapping[int, str] = field(default_factory=dict)
    uuids: Mapping[str, int] = field(default_factory=dict)  # by `bare_uuid`; a paste has none

    def link(self, a: str, b: str) -> str:
        """A phrase for the link between two GPUs given by UUID, or "" if it is unknown."""
        first, second = self.uuids.get(bare_uuid(a)), self.uuids.get(bare_uuid(b))
        if first is None or second is None:
            return ""
        if first == second:
            return "the same GPU"
        kind = self.kinds.get((first, second))
        return f"{kind}: {meaning(kind)}" if kind else ""


def bare_uuid(uuid: str) -> str:
    return uuid.strip().lower().removeprefix("gpu-")


def is_nvlink(kind: str) -> bool:
    return kind.startswith("NV")


def meaning(kind: str) -> str:
    if is_nvlink(kind):
        return "one NVLink" if kind == "NV1" else f"{kind[2:]} bonded NVLinks"
    return _PCIE[kind]


def distance(kind: str) -> int:
    """Good for ordering only: it is neither a latency nor a bandwidth."""
    return -int(kind[2:]) if is_nvlink(kind) else _DISTANCES[kind]
