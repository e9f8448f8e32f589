"""What a section is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from infersan.doctor.child import Examination
from infersan.instrument.topology import Topology
from infersan.instrument.topology.placement import Layout

# Only `problem` and `unknown` bear on the exit code.
Level = Literal["ok", "note", "warning", "problem", "unknown"]


@dataclass(frozen=True)
class Case:
    environ: Mapping[str, str]
    engine: Examination | None
    topology: Topology | None
    pasted: bool  # then the topology is another host's, and `environ` says nothing about it
    topology_error: Exception | None
    layout: Layout | None


@dataclass(frozen=True)
class Item:
    level: Level
    message: str
    details: list[str]


@dataclass
class Section:
    """`items` are for people, and `facts` for programs. With no items, it is not printed."""

    title: str
    items: list[Item] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def add(self, level: Level, message: str, *details: str) -> "Section":
        self.items.append(Item(level, message, list(details)))
        return self
