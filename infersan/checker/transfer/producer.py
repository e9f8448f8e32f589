"""The producing side of a transfer: describes the KV that a finished request leaves for a peer."""

import os
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from infersan.events import CacheLayout, RequestId, Tables
from infersan.events.transfers import DigestOrder, Digests, Inputs, Manifest, Profile
from infersan.invariants.shadow import transit
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import Sequence
from infersan.invariants.shadow.transfers import TransferState
from infersan.invariants.transfer import digests, manifests
from infersan.settings import Settings


@dataclass
class _Export:
    exact: bool
    nonce: bytes = field(default_factory=lambda: os.urandom(manifests.NONCE_BYTES))
    order: DigestOrder | None = None
    length: int = 0  # of the tokens that the order covers
    checksums: dict[int, list[Any]] = field(default_factory=dict)


def checked_blocks(layout: CacheLayout, needed: Tables, end: int, *, exact: bool) -> Tables:
    """A connector that is not known to copy whole blocks may leave out a last one's spare slots."""
    return tuple(
        blocks if exact or group.kind == "recurrent" or end % group.block_size == 0 else blocks[:-1]
        for group, blocks in zip(layout.groups, needed, strict=True)
    )


def checks_all(books: TransferState, settings: Settings, *, exact: bool) -> bool:
    """Whether every layer is summed without INFERSAN_DEEP. A connector that is not `exact` may be
    lossy. Until the first step has ended, the workers' caches are taken for fast ones."""
    is_fast = all(cache.is_fast for cache in books.caches.values())
    return exact and is_fast and "transfer.content" not in settings.skip


class Producer:
    """Checksums are taken in the step that ends the prompt, so that they are there when the
    request finishes and its parameters leave."""

    def __init__(
        self, ledger: Ledger, books: TransferState, serial: Callable[[], int], settings: Settings
    ) -> None:
        self._ledger = ledger
        self._books = books
        self._serial = serial
        self._settings = settings
        self._random = random.Random()  # the engine's own generator must not move
        self._exports: dict[RequestId, _Export] = {}
        self._unordered: set[RequestId] = set()
        self._ordered: dict[int, _Export] = {}

    def expect(self, request: RequestId, *, exact: bool) -> None:
        self.drop(request)
        self._exports[request] = _Export(exact)
        self._unordered.add(request)

    def drop(self, request: RequestId) -> None:
        self._unordered.discard(request)
        if (export := self._exports.pop(request, None)) and export.order:
            del self._ordered[export.order.serial]

    def orders(self, scheduled: Collection[RequestId]) -> Iterator[DigestOrder]:
        layout = self._ledger.layout
        for request in [request for request in self._unordered if request in scheduled]:
            sequence, export = self._ledger.live.get(request), self._exports[request]
            if sequence is None or sequence.cursor < sequence.known:
                continue
            self._unordered.remove(request)
            deep = self._random.random() < self._settings.deep
            deep = deep or checks_all(self._books, self._settings, exact=export.exact)
            if deep or export.exact:
                export.length = end = sequence.known
                needed = transit.select(layout, tuple(sequence.tables), 0, end)
                blocks = checked_blocks(layout, needed, end, exact=export.exact)
                key = manifests.key(export.nonce)
                export.order = DigestOrder(self._serial(), blocks, key, deep, before=False)
                self._ordered[export.order.serial] = export
                yield export.order

    def hear(self, rank: int, serial: int, checksums: list[Any]) -> None:
        if export := self._ordered.get(serial):
            export.checksums[rank] = checksums

    def manifest(
        self, sequence: Sequence, inputs: Inputs, prompt: int, computed: int, connector: str
    ) -> str:
        export = self._exports.get(sequence.request) or _Export(exact=False)
        nonce, origin = export.nonce, inputs.origin
        lengths = {min(length, computed, len(inputs.tokens)) for length in (prompt, computed)}
        adapter = self._ledger.adapters.get(origin.adapter.id, {}) if origin.adapter else {}
        groups = self._ledger.layout.groups
        manifest = Manifest(
            nonce=nonce,
            connector=connector,
            profile=self.profile() or Profile(),
            tokens=computed,
            marks=[manifests.mark(nonce, inputs, length) for length in sorted(lengths)],
            media=inputs.media,
            salt=manifests.salt(nonce, origin),
            adapter=manifests.adapter(nonce, origin),
            adapter_weights=manifests.adapter_weights(nonce, adapter),
            tables=[
                table[: -(-computed // group.block_size)]
                for group, table in zip(groups, sequence.tables, strict=True)
            ],
            digests=self._digests(export) if export.length == computed else None,
            suspect=sequence.cause if sequence.bad_from < computed else "",
            block_sizes=[group.block_size for group in groups],
        )
        return manifests.encode(manifest)

    def profile(self) -> Profile | None:
        if not (caches := self._books.caches):
            return None
        profile = caches[min(caches)].profile
        # The sample of the weights was taken at start-up.
        return replace(profile, weights={}) if self._ledger.weights_epoch else profile

    def _digests(self, export: _Export) -> Digests | None:
        books = self._books
        if export.order and books.hears_all and export.checksums.keys() == books.caches.keys():
            return digests.summarize(export.checksums, books.caches, export.order.deep)
        return None
