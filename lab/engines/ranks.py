"""Runs a plain torch program over gloo, one forked process a rank, as `torchrun` would."""

import atexit
import contextlib
import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

import infersan
from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab.engines.hosts import Host


@dataclass(frozen=True)
class World:
    folder: Path
    processes: list[Any]

    def report(self, under: str = "") -> dict[str, Any]:
        """As `infersan report --json` prints it. With hosts, `under` picks one rank's folder."""
        return summarize(read(self.folder / under))

    def join(self, timeout: float = 90) -> list[int | None]:
        """The exit status of each rank."""
        for process in self.processes:
            process.join(timeout)
        return [process.exitcode for process in self.processes]


@contextlib.contextmanager
def world(
    program: Callable[[int], object],
    folder: Path,
    size: int = 3,
    *,
    env: Mapping[str, str],
    hosts: Sequence[Host] = (),
    attach_first: bool = True,
    file_store: bool = False,
) -> Iterator[World]:
    """Calls `program(rank)` in each rank. With `hosts`, one a rank, ranks share no folder."""

    def on_host(rank: int) -> contextlib.AbstractContextManager[None]:
        return hosts[rank].entered() if hosts else contextlib.nullcontext()

    # Left to itself, torch's TCP store listens on every address.
    with on_host(0):
        listener = socket.create_server((hosts[0].address if hosts else "127.0.0.1", 0))
    address = listener.getsockname()

    def store(rank: int) -> dist.Store:
        if file_store:
            return dist.FileStore(str(folder / "store"), size)
        if rank == 0:
            return dist.TCPStore(*address, size, True, master_listen_fd=listener.detach())
        listener.close()
        return dist.TCPStore(*address, size)

    def main(rank: int) -> None:
        atexit._clear()  # the parent's
        threading.excepthook = threading.__excepthook__
        trace = folder / (f"rank-{rank}" if hosts else "trace")
        os.environ.update({"INFERSAN_DIR": str(trace), **env, **(hosts[rank].env if hosts else {})})
        try:
            if attach_first:
                infersan.attach()
            dist.init_process_group("gloo", store=store(rank), rank=rank, world_size=size)
            if not attach_first:
                infersan.attach()
            program(rank)
            dist.destroy_process_group()
        finally:
            atexit._run_exitfuncs()  # a forked process skips them, and a real program does not

    for rank in range(len(hosts)):
        (folder / f"rank-{rank}").mkdir()  # so that it can be read before the rank has started
    sys.stdout.flush()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=(rank,), daemon=True) for rank in range(size)]
    with listener:
        for rank, process in enumerate(processes):
            with on_host(rank):
                process.start()
    try:
        yield World(folder, processes)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
