"""What a worker's checksums of its cache have shown."""

from typing import Literal

from msgspec import Struct

from infersan.events import BlockId, Event, RequestId

# changed: the block has other bytes than when it filled. restored: than when it was offloaded.
# unchanged: it has the bytes of its last use, after it was written. blank: it has only zeros, or
# what it had before the first step.
Flaw = Literal["changed", "restored", "unchanged", "blank"]


class Reader(Struct):
    """A request that holds a flawed block, or held it after it was last seen to be right."""

    request: RequestId
    name: str
    admitted: int  # the step
    starts: dict[BlockId, int]  # for each such block, the first position that may be wrong
    prompt_end: int  # the position that gave its first token
    end: int
    is_running: bool

    def tokens_from(self, start: int) -> int:
        return max(0, self.end - max(start, self.prompt_end))


class ChangedLoad(Struct):
    """A request's first loaded block with other bytes than this rank has seen for its prefix."""

    index: int  # among the request's block hashes
    key: int  # the first 8 bytes of that hash


class Mismatch(Event):
    """Blocks whose checksums, taken after `step`, are not what they should be."""

    step: int
    flaw: Flaw
    layers: dict[BlockId, list[str]]
    readers: list[Reader]
    ranks: list[int] = []

    def among(self, blocks: list[BlockId]) -> None:
        """Leaves the other blocks out."""
        self.layers = {block: self.layers[block] for block in blocks}
        for reader in self.readers:
            reader.starts = {b: start for b, start in reader.starts.items() if b in self.layers}
        self.readers = [reader for reader in self.readers if reader.starts]
