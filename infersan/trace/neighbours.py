"""Reads the journals of the other processes of a run on this host.

Their trace files say where the journals are in memory. That of a process that has ended is read
from its file.
"""

import contextlib
import os
import socket
from pathlib import Path
from typing import BinaryIO

from infersan.events.channel import JOURNAL_BYTES, JOURNAL_OFFSET
from infersan.events.collectives import RankView
from infersan.trace import journal
from infersan.trace.format import SUFFIX, TraceError, is_live, read_header


class Neighbour:
    def __init__(self, path: Path) -> None:
        """Raises OSError for a live process whose memory is out of reach."""
        self._memory: BinaryIO | None = None
        self.listings: list[journal.Listing] = []
        with path.open("rb") as file:
            header = read_header(file)
            self.host, self.pid = header.info.get("host"), header.info.get("pid")
            address, _, name = str(header.info.get("journal", "")).partition(" ")
            with contextlib.suppress(OSError):
                if os.readlink(address).startswith(f"/memfd:{name}"):
                    self._memory = open(address, "rb", buffering=0)  # noqa: SIM115
                    return
            if self.host == socket.gethostname() and is_live(file):
                raise BlockingIOError
            offset, size = header.regions.get(journal.REGION, (0, 0))
            self._last = os.pread(file.fileno(), min(size, JOURNAL_BYTES), file.tell() + offset)

    def read(self, offset: int, length: int) -> bytes:
        if self._memory is None:
            return self._last[offset : offset + length]
        length = max(0, min(length, JOURNAL_BYTES - offset))
        return os.pread(self._memory.fileno(), length, JOURNAL_OFFSET + offset)

    def view(self, world: str, most: int) -> RankView:
        # First, since it may say why it ends, and then end, in between.
        is_alive = self._memory is not None and is_live(self._memory)
        found = journal.view(self.read, world, most)
        if found.life == "running" and not is_alive:
            found.life = "dead"
        return found

    def close(self) -> None:
        if self._memory:
            self._memory.close()


class Neighbours:
    def __init__(self) -> None:
        self._paths: set[Path] = set()
        self._known: dict[object, Neighbour] = {}  # by pid: each of its checkers has a file

    def scan(self, folder: Path) -> list[Neighbour]:
        with contextlib.suppress(OSError):
            new = {*folder.glob(f"*{SUFFIX}")} - self._paths
            for path in sorted(new, key=os.path.getmtime, reverse=True):
                with contextlib.suppress(OSError, TraceError):  # it is still being made
                    found = Neighbour(path)
                    self._paths.add(path)
                    if found.host != socket.gethostname() or found.pid in self._known:
                        found.close()
                    else:
                        self._known[found.pid] = found
        for neighbour in self._known.values():
            neighbour.listings = journal.listings(neighbour.read)
        return [neighbour for neighbour in self._known.values() if neighbour.listings]

    def close(self) -> None:
        for neighbour in self._known.values():
            neighbour.close()
