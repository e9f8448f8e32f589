"""How a host's GPUs are linked, as nvidia-smi tells it. Needs neither torch nor an engine."""

from infersan.instrument.topology.links import Topology, TopologyError
from infersan.instrument.topology.matrix import parse
from infersan.instrument.topology.smi import live

__all__ = ["Topology", "TopologyError", "live", "parse"]
