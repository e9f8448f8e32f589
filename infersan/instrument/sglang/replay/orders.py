"""What the first rank tells the others in one step of a replay."""

from dataclasses import dataclass

from infersan.events.replay import Replay
from infersan.instrument.replay import orders


@dataclass
class Subject(orders.Subject):
    adapter: str | None  # SGLang's id for it
    folder: str

    @property
    def adapter_folder(self) -> str:
        return self.folder


@dataclass
class Chunk:
    replay: Replay
    start: int
    end: int
    subject: Subject | None  # with the first
    evicts: bool  # its room is to be kept free of the prefix cache

    @property
    def is_decode(self) -> bool:
        return self.replay.way in ("decode", "graph") and self.start >= self.replay.start

    @property
    def rows(self) -> slice:
        """Those of its tokens that are read."""
        tokens = self.end - self.start
        return slice(min(max(0, self.replay.start - self.start), tokens), tokens)
