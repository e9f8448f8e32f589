"""Makes and reads the manifest that travels with an engine's transfer parameters."""

import base64
import binascii
from collections.abc import Mapping
from hashlib import blake2b

import msgspec

from infersan.events import Origin
from infersan.events.transfers import CacheReport, Inputs, Manifest, Profile

# It travels as text, since a proxy may round a large number or reorder an object.
_PREFIX = "1:"
MOST_CHARACTERS = 4 << 20
NONCE_BYTES = 16
_decoder = msgspec.msgpack.Decoder(Manifest)


def encode(manifest: Manifest) -> str:
    return _PREFIX + base64.b64encode(msgspec.msgpack.encode(manifest)).decode()


def decode(carrier: object) -> Manifest | None:
    """None for anything that is not a manifest of this version."""
    if not (isinstance(carrier, str) and carrier.startswith(_PREFIX)):
        return None
    if len(carrier) > MOST_CHARACTERS:
        return None
    try:
        manifest = _decoder.decode(base64.b64decode(carrier[len(_PREFIX) :], validate=True))
    except (binascii.Error, ValueError, msgspec.DecodeError, RecursionError):
        return None
    lengths = [manifest.tokens, *(length for length, _, _ in manifest.marks)]
    ids = [manifest.profile.num_blocks, *(block for table in manifest.tables for block in table)]
    sound = (
        len(manifest.nonce) == NONCE_BYTES
        and 1 <= len(manifest.marks) <= 2
        and all(0 < size < 1 << 31 for size in manifest.block_sizes)
        and all(0 <= number < 1 << 31 for number in (*lengths, *ids))
    )
    return manifest if sound else None


def own(caches: Mapping[int, CacheReport], has_new_weights: bool = False) -> Profile | None:
    """This server's profile, whose sample of the weights was taken at start-up."""
    if not caches:
        return None
    profile = caches[min(caches)].profile
    return msgspec.structs.replace(profile, weights={}) if has_new_weights else profile


def key(nonce: bytes) -> int:
    """For the device's checksums."""
    return int.from_bytes(nonce[:8], "little") >> 1


def mark(nonce: bytes, inputs: Inputs, length: int) -> tuple[int, bytes, bytes]:
    media = b"" if inputs.marked is None else _digest(nonce, inputs.marked[:length].tobytes())
    return length, _digest(nonce, inputs.tokens[:length].tobytes()), media


def salt(nonce: bytes, origin: Origin) -> bytes:
    return _digest(nonce, repr(origin.salt).encode())


def adapter(nonce: bytes, origin: Origin) -> bytes:
    """By name: each server numbers its adapters for itself."""
    return _digest(nonce, repr(origin.adapter and origin.adapter.name).encode())


def adapter_weights(nonce: bytes, by_rank: dict[int, int]) -> bytes:
    digests = set(by_rank.values())  # ranks that load only their own part cannot be compared
    return _digest(nonce, repr(digests).encode()) if len(digests) == 1 else b""


def _digest(nonce: bytes, data: bytes) -> bytes:
    return blake2b(data, key=nonce, digest_size=12).digest()
