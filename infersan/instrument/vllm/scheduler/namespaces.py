"""Gives a request block hashes that match only within a namespace."""

from array import array
from bisect import bisect_left
from hashlib import sha256
from typing import Any

from infersan.instrument.vllm.scheduler.requests import arrival_of


class Rehasher:
    """The engine's hashes may be what is wrong, so the new ones also cover the inputs. The engine
    chains those of later blocks to them."""

    def __init__(self) -> None:
        # Of the last request, whose prefix the next one is likely to share.
        self._namespace, self._tokens = "", b""
        self._old: list[bytes] = []
        self._new: list[bytes] = []

    def rehash(self, request: Any, namespace: str, block_size: int) -> None:
        inputs = array("i", arrival_of(request).tokens(request))
        tokens, width, old = inputs.tobytes(), block_size * inputs.itemsize, [*request.block_hashes]

        def differ(n: int) -> bool:
            return tokens[: n * width] != self._tokens[: n * width] or old[:n] != self._old[:n]

        lengths = range(1, len(old) + 1) if namespace == self._namespace else ()
        hashes = self._new[: bisect_left(lengths, True, key=differ)]
        for i in range(len(hashes), len(old)):
            parent = hashes[-1] if hashes else namespace.encode(errors="backslashreplace")
            digest = sha256(parent + old[i] + tokens[i * width : (i + 1) * width]).digest()
            hashes.append(digest[: len(old[i])])
        request.block_hashes[:] = hashes
        self._namespace, self._tokens, self._old, self._new = namespace, tokens, old, hashes
