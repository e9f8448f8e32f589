"""The memory in which a process numbers its collectives, for its peers to read. Its checker keeps a
copy in the trace.

An entry is written before the call that it describes, so it is there if the call hangs or kills.
"""

import struct
import threading
from collections.abc import Callable, Iterator
from time import time_ns
from typing import NamedTuple, get_args

import msgspec

from infersan.events import calls
from infersan.events.calls import ENTRY, MASK, Signature, Trail
from infersan.events.collectives import Group, Life, Pose, RankView
from infersan.records import Collective
from infersan.trace.format import decode_frames, pack_frame
from infersan.trace.log import Log

REGION = "collectives"
SMALLEST = 1 << 20
_LIVES: tuple[Life, ...] = get_args(Life)
_WORD = struct.Struct("<Q")
_STATUS = struct.Struct("<QQ")  # a heartbeat, and an index into `Life`
_POSE, _DIRECTORY, LANES = 64, 8 << 10, 24 << 10  # where each part begins
_LONG, _SHORT, _MOST_LONG = 4096, 256, 6  # entries in a lane
_pack, _SIZE = ENTRY.pack_into, ENTRY.size

Read = Callable[[int, int], bytes]  # of the region: an offset and a length


class JournalFullError(Exception):
    """There is no room for another group."""


class Listing(msgspec.Struct, frozen=True, array_like=True):
    """Says that the process is `rank` of `world`, and where it keeps a group's calls, if any."""

    world: str
    rank: int
    group: Group | None = None
    offset: int = 0
    capacity: int = 0


class Tally(NamedTuple):
    progress: int  # entries written
    work: int  # less those that an idle loop makes too


_POSES, _LISTINGS = msgspec.msgpack.Decoder(Pose), msgspec.msgpack.Decoder(Listing)


class Context:
    """What the process is in the middle of. Its lanes stamp that on each call."""

    __slots__ = ("captured", "packed", "phase", "stage", "step", "tokens")

    def __init__(self) -> None:
        self.captured: list[tuple[Lane, int]] | None = None  # while a graph is being captured
        self.set(0, 0, 0, "")

    def set(self, step: int, tokens: int, stage: int, phase: str) -> None:
        self.step, self.tokens, self.stage, self.phase = step, tokens, stage, phase
        self.packed = calls.setting(step, tokens, stage, phase)


class Lane:
    """One group's calls, in a ring. For one thread at a time.

    The digest is a sum, so the difference between two ranks' stays the same while they agree.
    """

    __slots__ = (
        *("_context", "_digest", "_first", "_head", "_lockstep", "_memory", "_wrap"),
        *("count", "listing", "mark", "mark_in_graph", "written"),
    )

    def __init__(
        self, memory: memoryview, listing: Listing, context: Context, lockstep: bool
    ) -> None:
        self.listing = listing
        self.written = self.count = self._digest = 0
        # These have a GPU show that it has come to a call: of the lane, and of a graph.
        self.mark: Callable[[int], None] | None = None
        self.mark_in_graph: Callable[[int], None] | None = None
        self._memory, self._context, self._lockstep = memory, context, lockstep
        self._first, self._wrap = listing.offset + _WORD.size, listing.capacity - 1
        self._head = memory[listing.offset : self._first].cast("Q")

    def record(self, signature: Signature, self_marking: int = 0) -> None:
        """`self_marking`: how many calls of a graph will leave their own marks."""
        code, packed = signature
        context = self._context
        if context.captured is not None:
            context.captured.append((self, code))
            if self.mark_in_graph:
                self.mark_in_graph(sum(lane is self for lane, _ in context.captured))
            return
        self.count = count = self.count + 1
        if self._lockstep:
            code += context.step
        self._digest = digest = (self._digest + code * count) & MASK
        written = self.written
        at = self._first + (written & self._wrap) * _SIZE
        _pack(self._memory, at, count, digest, time_ns(), context.packed, packed)
        self._head[0] = self.written = written + 1
        if self.mark:
            self.mark(count - self_marking)

    def replayer(self, codes: list[int]) -> Callable[[], None]:
        """Writes one entry that leaves the count and the digest as those calls would."""
        number, total, (_, packed) = (
            len(codes),
            sum(codes),
            calls.signature("graph", extra=len(codes)),
        )
        weighted = sum(position * code for position, code in enumerate(codes, 1))
        positions = number * (number + 1) // 2

        def replay() -> None:
            step, before = self._context.step if self._lockstep else 0, self.count
            added = before * total + weighted + step * (before * number + positions)
            # All but the last call are counted here, and `record` adds the step for the last.
            self._digest += added - step * (before + number)
            self.count = before + number - 1
            self.record((0, packed), number if self.mark_in_graph else 0)

        return replay


class Journal:
    def __init__(self, memory: memoryview) -> None:
        self.context = Context()
        self._memory, self.read = memory, reader(memory)
        self._directory = Log(memory[_DIRECTORY:LANES])
        self._lock = threading.Lock()
        self._used = self._long = self._beats = 0
        self.life: Life = "running"

    def enrol(self, world: str, rank: int) -> None:
        with self._lock:
            self._list(Listing(world, rank), 0)

    def lane(self, world: str, rank: int, group: Group, *, lockstep: bool) -> Lane:
        with self._lock:
            offset = max(self._used, LANES)
            spare = len(self._memory) - offset > 2 * _LONG * _SIZE
            is_long = group.kind != "pair" and self._long < _MOST_LONG and spare
            listing = Listing(world, rank, group, offset, _LONG if is_long else _SHORT)
            self._list(listing, offset + _WORD.size + listing.capacity * _SIZE)
            self._long += is_long
        return Lane(self._memory, listing, self.context, lockstep)

    def beat(self, life: Life | None = None) -> None:
        self.life = life or self.life
        self._beats += 1
        _STATUS.pack_into(self._memory, 0, self._beats, _LIVES.index(self.life))

    def show(self, pose: Pose) -> None:
        frame = pack_frame(msgspec.msgpack.encode(pose))[: _DIRECTORY - _POSE]
        self._memory[_POSE : _POSE + len(frame)] = frame

    def _list(self, listing: Listing, end: int) -> None:
        if end > len(self._memory) or not self._directory.append(msgspec.msgpack.encode(listing)):
            raise JournalFullError
        self._used = max(self._used, end, LANES)


def reader(memory: memoryview) -> Read:
    return lambda offset, length: memory[offset : offset + length].tobytes()


def contents(memory: memoryview) -> bytes:
    """The part of a journal that is in use."""
    lanes = listings(reader(memory))
    ends = [max(LANES, lane.offset + _WORD.size + lane.capacity * _SIZE) for lane in lanes]
    return memory[: max(ends, default=0)].tobytes()


def status(read: Read) -> tuple[int, Life]:
    beat, life = _STATUS.unpack(read(0, _STATUS.size).ljust(_STATUS.size, b"\0"))
    return beat, _LIVES[life] if life < len(_LIVES) else "retired"


def retired(contents: bytes) -> bytes:
    """For a copy of a journal, whose stillness would be taken for its process's death."""
    return contents and _STATUS.pack(0, _LIVES.index("retired")) + contents[_STATUS.size :]


def pose(read: Read) -> Pose | None:
    """None while it is being rewritten."""
    return next(decode_frames(_POSES, read(_POSE, _DIRECTORY - _POSE)), None)


def listings(read: Read) -> list[Listing]:
    return list(decode_frames(_LISTINGS, read(_DIRECTORY, LANES - _DIRECTORY)))


def view(read: Read, world: str, most: int) -> RankView:
    lanes = (listing for listing in listings(read) if listing.world == world)
    trails = {lane.group: trail(read, lane, most) for lane in lanes if lane.group}
    return RankView(status(read)[1], pose(read) or pose(read) or Pose(), trails)


def tally(read: Read, has_loop: bool) -> Tally:
    lanes = [(lane.group, _written(read, lane)) for lane in listings(read) if lane.group]
    work = (written for group, written in lanes if group.is_of_steps or not has_loop)
    return Tally(sum(written for _, written in lanes), sum(work))


def _written(read: Read, listing: Listing) -> int:
    return int.from_bytes(read(listing.offset, _WORD.size), "little")


def trail(read: Read, listing: Listing, most: int) -> Trail:
    if not 0 < listing.capacity <= _LONG or listing.offset < LANES:
        return Trail()
    capacity, first, end = listing.capacity, listing.offset + _WORD.size, _written(read, listing)
    start = max(0, end - min(most, capacity))
    before = min(end - start, capacity - start % capacity)
    data = read(first + start % capacity * _SIZE, before * _SIZE)
    data += read(first, (end - start - before) * _SIZE)
    # The writer may have come round meanwhile, and may be in the middle of one more entry.
    return Trail(data[max(0, _written(read, listing) + 1 - capacity - start) * _SIZE :])


def records(read: Read) -> Iterator[Collective]:
    free = 0
    for listing in listings(read):
        # Lanes lie end to end. A damaged directory must not have one read many times.
        if (group := listing.group) and listing.offset >= free:
            free = listing.offset + _WORD.size + max(listing.capacity, 0) * _SIZE
            members = list(group.members)
            kept = trail(read, listing, listing.capacity)
            for call in (kept[index] for index in range(len(kept))):
                yield Collective(
                    world=listing.world,
                    group=group.name,
                    members=members,
                    rank=listing.rank,
                    sequence=call.sequence,
                    time=call.time,
                    step=call.step,
                    stage=call.stage,
                    phase=call.phase,
                    op=call.op,
                    dtype=call.dtype,
                    shape=list(call.shape),
                    calls=call.extra if call.op == "graph" else 1,
                )
