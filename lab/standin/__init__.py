"""vLLM's real engine core, with a stand-in where the workers and the weights would be."""

from lab.standin.engine import Engine
from lab.standin.null import NullModel
from lab.standin.physical import PhysicalModel
from lab.standin.setup import Group, Setup

__all__ = ["Engine", "Group", "NullModel", "PhysicalModel", "Setup"]
