"""Two ranks of `vllm serve` on one card. NCCL allows that if each has a host id of its own."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab.engines import server
from lab.engines.disaggregated import Side
from lab.engines.parallel import EP, PP, TP
from lab.engines.processes import free_port
from lab.faults.link import STRUCK
from lab.gpu import hangs
from lab.gpu.catalog import ON_CPU, seconds_left

_SIZES = {"cudagraph_capture_sizes": [2, 4, 8]}
_ENV = hangs.ENV | {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


def flags(*, compiled: bool = False) -> list[str]:
    """Of a server that shares the card."""
    if ON_CPU:
        return []
    graphs = _SIZES if compiled else _SIZES | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return [
        *("--dtype=bfloat16", "--no-enforce-eager", f"--compilation-config={json.dumps(graphs)}"),
        *("--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={1 << 28}"),
    ]


@dataclass(frozen=True)
class Nodes:
    head: Side
    servers: Sequence[server.Server]  # by rank

    def report(self) -> dict[str, Any]:
        return summarize(read(Path(os.environ["INFERSAN_DIR"]), patience=10))

    def strike(self, name: str) -> tuple[int, int] | None:
        """The rank on which a fault struck the named request, and when."""
        for rank, each in enumerate(self.servers):
            log = each.log.read_text(errors="replace")
            if found := re.search(rf"{STRUCK} \w+ cmpl-{name}-0\S* at (\d+)", log):
                return rank, int(found[1])
        return None


@contextlib.contextmanager
def serve(
    model: str, layout: str, args: Sequence[str], env: Mapping[str, str], faults: Sequence[str]
) -> Iterator[Nodes]:
    """`layout` is `TP`, `PP` or `EP`. `faults` has each rank's `LAB_FAULT`."""
    folder, port = Path(os.environ["INFERSAN_DIR"]).parent, free_port()
    with contextlib.ExitStack() as stack:
        servers = []
        for rank, fault in enumerate(faults):
            own = {"NCCL_HOSTID": f"host-{rank}", "LAB_FAULT": f"lab.faults.nccl:install,{fault}"}
            placed = *_place(layout, rank, port), "--disable-custom-all-reduce", *args
            log = folder / f"rank-{rank}.log"
            started = server.launch(model, *placed, env={**_ENV, **own, **env}, log=log)
            servers.append(stack.enter_context(started))
        for each in servers:  # a hung engine would take its time over SIGTERM
            stack.callback(each.process.kill)
        server.wait_until_healthy(servers[0], min(400, seconds_left()))
        yield Nodes(Side(servers[0], folder), servers)


def _place(layout: str, rank: int, port: int) -> list[str]:
    if layout in (TP, PP):
        meeting = "--master-addr=127.0.0.1", f"--master-port={port}"
        return [layout, "--nnodes=2", f"--node-rank={rank}", *meeting, *["--headless"] * rank]
    sizes = "--data-parallel-size=2", "--data-parallel-size-local=1"
    meeting = "--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={port}"
    own = ("--headless", "--data-parallel-start-rank=1") if rank else ("--api-server-count=1",)
    return [EP, *sizes, *meeting, *own]
