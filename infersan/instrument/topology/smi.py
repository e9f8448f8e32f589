"""Asks nvidia-smi for this host's topology."""

import contextlib
import dataclasses
import re
import subprocess

from infersan.instrument.topology.links import Topology, TopologyError, bare_uuid
from infersan.instrument.topology.matrix import parse

# Without persistence mode, nvidia-smi first has to initialise each GPU.
TIMEOUT = 20.0


class NoDriverError(TopologyError):
    """There is no nvidia-smi."""


def live() -> Topology | None:
    """Never raises. It can take twice `TIMEOUT`, so keep it off a thread that serves."""
    try:
        return query()
    except Exception:
        return None


def query() -> Topology:
    """Like `live`, but raises TopologyError with the reason."""
    topology = parse(_ask("topo", "-m"))
    try:
        listed = _ask("--query-gpu=index,uuid", "--format=csv,noheader").decode(errors="replace")
    except TopologyError:
        return topology
    pairs = re.findall(r"^\s*([0-9]+)\s*,\s*(GPU-\S+)", listed, re.MULTILINE)
    return dataclasses.replace(topology, uuids={bare_uuid(uuid): int(gpu) for gpu, uuid in pairs})


def _ask(*arguments: str) -> bytes:
    command = ["nvidia-smi", *arguments]
    shown = f"`{' '.join(command)}`"
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    except FileNotFoundError:
        raise NoDriverError("nvidia-smi is not on PATH") from None
    except OSError as error:
        raise TopologyError(f"{shown} could not start: {error.strerror}") from None
    try:
        output, complaint = process.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        # Not `subprocess.run`, which then waits: a process stuck in the driver survives SIGKILL.
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        raise TopologyError(f"{shown} gave no answer in {TIMEOUT:g} s") from None
    if process.returncode:
        said = (complaint.strip() or output.strip()).decode(errors="replace").partition("\n")[0]
        raise TopologyError(f"{shown} ended with status {process.returncode}: {said[:200]}")
    return output
