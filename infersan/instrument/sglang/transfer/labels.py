"""What a prefill server says about the KV that it sends, in spare words of SGLang's metadata.

That row travels with the last chunk. A server without infersan leaves the words at zero, or
ignores them.
"""

from array import array
from hashlib import blake2b
from typing import Any, NamedTuple

_SPARE = slice(10, 16)  # of the 16 in `cached_tokens`, of which SGLang uses the first 7


class _Label(NamedTuple):
    room: int  # a row is used again, so a label counts only for its own transfer
    length: int  # -1 where the two servers may write the prompt differently
    tokens: int
    more_tokens: int
    salt: int
    has_adapter: int  # each server numbers its adapters for itself


def has_room(buffers: Any) -> bool:
    words = buffers.cached_tokens
    return bool(words.device.type == "cpu" and words.shape[1] == _SPARE.stop)


def write(buffers: Any, request: Any) -> None:
    buffers.cached_tokens.numpy()[request.metadata_buffer_index, _SPARE] = _label(request)


def differences(buffers: Any, entry: Any) -> list[str] | None:
    """Ahead of the commit of a decode server's request. None if no label has come."""
    theirs = _Label(*buffers.cached_tokens.numpy()[entry.metadata_buffer_index, _SPARE].tolist())
    ours = _label(entry.req)
    if theirs.room != ours.room or entry.is_rebootstrap:  # which prefills its answer too
        return None
    are_comparable = min(ours.length, theirs.length) >= 0
    differs = {
        "for other tokens": are_comparable and ours[1:4] != theirs[1:4],
        "under another cache salt": ours.salt != theirs.salt,
        "with another adapter": ours.has_adapter != theirs.has_adapter,
    }
    return [how for how, holds in differs.items() if holds]


def _label(request: Any) -> _Label:
    room, prompt = str(request.bootstrap_room).encode(), request.origin_input_ids
    is_plain = request.multimodal_inputs is None and request.session is None
    is_plain &= request.input_embeds is None
    first, second = _digest(room, array("q", prompt).tobytes())
    salt = _digest(room, repr(request._user_cache_salt or None).encode())[0]
    length = len(prompt) if is_plain else -1
    return _Label(_digest(room, b"")[0] | 1, length, first, second, salt, bool(request.lora_id))


def _digest(room: bytes, data: bytes) -> "array[int]":
    return array("i", blake2b(data, key=room[:64], digest_size=8).digest())
