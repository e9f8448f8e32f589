"""The bytes of a trace file: a header, then regions that hold counters or checksummed frames."""

import fcntl
import struct
from collections.abc import Iterator
from typing import Annotated, BinaryIO, TypeVar
from zlib import crc32

import msgspec

from infersan.records import Gap, Record

VERSION = 1
SUFFIX = ".infersan"
UNTRACED = f".untraced{SUFFIX}"  # ends the name of an empty file, for a process without a trace
KEPT = "kept"  # a counter that tells a reader when to read the findings again
CLOSED = "closed"  # a counter, since the header says so only once the file has been replaced
RETIRED = "retired"  # a counter: the engine ran on, and another checker is to follow
MOST_FOLDED = 32  # steps in one `decodes` record
# The archives of the region `ring`, and of those with their names.
STEPS, REQUESTS, VICTIMS = "steps", "requests", "victims"
# Positions that tell the rings' frames apart if the header is lost.
FIRST_REQUEST, FIRST_VICTIM = 1 << 60, 1 << 61
CONTROL = ".sock"  # ends the name of a checker's socket
MAGIC = b"INFERSAN"
# Neither MessagePack nor UTF-8 uses 0xC1, so no request id can pass for the start of a frame.
MARKER = b"\xc1ISF"
FRAME = struct.Struct("<4sII")  # marker, payload length, CRC-32 of the payload
_PREAMBLE = struct.Struct("<8sIII")  # magic, version, header length, CRC-32 of the header
_MAX_HEADER = 1 << 20
UNDECODABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_WHOLE = msgspec.msgpack.Decoder(msgspec.Raw)
PLACED = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])  # a position and a record
DELETED = Gap(
    "trace",
    "it was deleted while the process ran; this copy may lack older steps and requests, "
    "and later steps and violations",
)
_T = TypeVar("_T")

KINDS: dict[str, type[Record]] = {
    str(kind.__struct_config__.tag): kind for kind in Record.__subclasses__()
}

_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
_Time = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class TraceError(Exception):
    """A path cannot be read as a trace."""


class NewerFormatError(TraceError):
    """The file is laid out in a way that this version does not know."""


class Header(msgspec.Struct):
    format: int
    run: str
    info: dict[str, str | int]
    started: _Time
    ended: _Time  # 0 unless the process closed its trace
    schema: dict[str, list[str]]  # the fields of each kind of record, in order
    regions: dict[str, tuple[_Size, _Size]]  # offset from the end of the header, and length


def schema() -> dict[str, list[str]]:
    return {tag: list(kind.__struct_fields__) for tag, kind in KINDS.items()}


def lay_out(sizes: dict[str, int]) -> dict[str, tuple[int, int]]:
    """Places regions end to end."""
    regions, offset = {}, 0
    for name, size in sizes.items():
        regions[name] = (offset, size)
        offset += size
    return regions


def pack_header(header: Header) -> bytes:
    text = msgspec.json.encode(header)
    # The counters come next, and only an aligned one is read whole by another process.
    text += b" " * (-(_PREAMBLE.size + len(text)) % 8)
    return _PREAMBLE.pack(MAGIC, header.format, len(text), crc32(text)) + text


def read_header(file: BinaryIO) -> Header:
    """Leaves `file` at the end of the header."""
    preamble = file.read(_PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(MAGIC):
        raise TraceError("not a trace, or its header is damaged")
    _, version, length, checksum = _PREAMBLE.unpack(preamble)
    if version > VERSION:
        raise NewerFormatError(
            f"trace format {version} is newer than this infersan reads ({VERSION}); "
            "upgrade infersan"
        )
    text = file.read(min(length, _MAX_HEADER))
    try:
        if crc32(text) == checksum:
            return msgspec.json.decode(text, type=Header)
    except UNDECODABLE:
        pass
    raise TraceError("its header is damaged")


def pack_frame(payload: bytes) -> bytes:
    return FRAME.pack(MARKER, len(payload), crc32(payload)) + payload


def scan_frames(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yields the offset and payload of each intact frame, stepping over anything else."""
    view = memoryview(data)
    offset, wasted = data.find(MARKER), 0
    while 0 <= offset <= len(data) - FRAME.size:
        _, length, checksum = FRAME.unpack_from(data, offset)
        end = offset + FRAME.size + length
        payload = view[offset + FRAME.size : end]
        # Many false starts, each of which claims the rest, would take quadratic time.
        is_worth_a_try = wasted < 4 * len(data) or data.find(MARKER, offset + FRAME.size, end) < 0
        if not (length and end <= len(data) and is_worth_a_try):
            end = offset + 1
        elif crc32(payload) == checksum:
            yield offset, payload
        else:
            end, wasted = offset + 1, wasted + length
        offset = data.find(MARKER, end)


def decode(decoder: "msgspec.msgpack.Decoder[_T]", payload: memoryview) -> _T | None:
    """None if the payload is not of the decoder's type."""
    try:
        # Skipped over first, since decoding allocates whatever length an array claims.
        return decoder.decode(_WHOLE.decode(payload))
    except UNDECODABLE:
        return None


def decode_frames(decoder: "msgspec.msgpack.Decoder[_T]", data: bytes) -> Iterator[_T]:
    values = (decode(decoder, payload) for _, payload in scan_frames(data))
    return (value for value in values if value is not None)


def is_live(file: BinaryIO) -> bool:
    """Whether a process still writes `file`. The kernel drops a writer's lock when it dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
