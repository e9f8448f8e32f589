"""Decides, in the scheduler's process, what the workers are told of a step's transfers.

They must know it with the step, which does not wait for the checker.
"""

import itertools
import os
import random
from collections.abc import Callable

from infersan.events import BlockId, CacheGroup, CacheLayout, RequestId, Tables
from infersan.events.transfers import (
    CacheReport,
    Copies,
    DigestOrder,
    LoadOrder,
    Manifest,
    Match,
    Source,
    Span,
    TransferOrders,
)
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.transfer.connectors import NIXL
from infersan.invariants.transfer import manifests

_NEED_MANIFEST = ("transfer.identity", "transfer.geometry", "transfer.content")


class Orders:
    def __init__(self, recorder: Recorder, layout: CacheLayout, ranks: int, stores: bool) -> None:
        """`stores`: `copied` will be told of every copy to and from the connector's store."""
        self.layout = layout
        self.caches: dict[int, CacheReport] = {}  # by rank
        self.serials = itertools.count(1)
        self.next = TransferOrders()  # for the step that is being scheduled
        self.unread: dict[RequestId, tuple[Match, LoadOrder]] = {}
        self._recorder, self._ranks, self._stores = recorder, ranks, stores
        self._random = random.Random()  # the engine's own generator must not move
        self._key = int.from_bytes(os.urandom(8), "little")  # of the store's checksums
        self._summed_slots: set[int] = set()
        self._summed_blocks: set[BlockId] = set()  # that were last loaded from such a slot

    @property
    def hears_all(self) -> bool:
        return len(self.caches) == self._ranks

    def is_picked(self) -> bool:
        return self._random.random() < self._recorder.settings.deep

    def sums_all(self, *, exact: bool) -> bool:
        """Whether every layer is summed without INFERSAN_DEEP. A connector that is not `exact` may
        be lossy. Until the first step has ended, the workers' caches are taken for fast ones."""
        is_fast = all(cache.is_fast for cache in self.caches.values())
        return exact and is_fast and "transfer.content" not in self._recorder.settings.skip

    def manifest(self, carrier: object, connector: str) -> Manifest | None:
        """A client can put anything in the `carrier`."""
        manifest = manifests.decode(carrier)
        if manifest and manifest.connector == connector:
            return manifest
        if manifest or carrier is None:
            reason = (
                f"loads through {connector} that come with no manifest: the producer does "
                "not run infersan, or the connector or the proxy does not carry its parameters"
            )
        else:
            reason = "loads whose manifest is damaged, too large, or from a newer infersan"
        self._recorder.not_covered(_NEED_MANIFEST[:2] if self._stores else _NEED_MANIFEST, reason)
        return None

    def load(self, match: Match, tables: Tables, allowed: list[BlockId]) -> LoadOrder:
        """`tables` is empty for the groups that the connector does not load."""
        order = LoadOrder(match.request, match.asynchronous, (), next(self.serials), allowed)
        for group, table in zip(self.layout.groups, tables, strict=True):
            read = range(len(table))[columns(group, match.start, match.end)]
            held = [column for column in read if table[column] != self.layout.null_block]
            first = max(match.start, group.first_read(match.end))
            order.spans.append(Span(first, match.end, group.block_size, held))
            order.blocks += ([table[column] for column in held],)
        if match.manifest:
            order.producer, order.sources = match.manifest.profile, self._sources(match.manifest)
        self.next.loads.append(order)
        self.unread[match.request] = match, order
        return order

    def first_read(
        self, request: RequestId, cursor: int, tables: Callable[[RequestId], Tables]
    ) -> DigestOrder | None:
        """The step takes the request up to `cursor`."""
        match, load = self.unread.pop(request)
        for g, group in enumerate(() if load.asynchronous else self.layout.groups):
            if group.kind == "recurrent" and (loaded := load.blocks[g]):
                # A step runs in the block of its last token, to which a state is first copied.
                running = tables(request)[g][(cursor - 1) // group.block_size]
                load.moves += [(g, loaded[-1], running)] * (running != loaded[-1])
        if self._stores:
            full = self.whole(load.blocks, match.end, exact=False)
            blocks = tuple([block for block in its if block in self._summed_blocks] for its in full)
            return self.sum(blocks, self._key, deep=True, before=True) if any(blocks) else None
        return self._against(match.manifest, match, load) if match.manifest else None

    def copied(
        self, saved: dict[int, tuple[int | None, BlockId]], loaded: dict[BlockId, int]
    ) -> Copies:
        """A saved block is summed after the step, in the order of the compute stream: that is
        what a copy gets if it waits as it should."""
        self._summed_blocks.difference_update(loaded)
        self._summed_blocks.update(b for b, slot in loaded.items() if slot in self._summed_slots)
        self._summed_slots.difference_update(saved)
        blocks: Tables = tuple([] for _ in self.layout.groups)
        for slot, (g, block) in saved.items() if self.is_picked() else ():
            if g is not None and self.layout.groups[g].kind not in ("recurrent", "unknown"):
                self._summed_slots.add(slot)
                blocks[g].append(block)
        order = self.sum(blocks, self._key, deep=True, before=False) if any(blocks) else None
        return Copies({slot: block for slot, (_, block) in saved.items()}, loaded, order)

    def sum(self, blocks: Tables, key: int, *, deep: bool, before: bool) -> DigestOrder:
        self.next.digests.append(DigestOrder(next(self.serials), blocks, key, deep, before))
        return self.next.digests[-1]

    def whole(self, needed: Tables, end: int, *, exact: bool) -> Tables:
        """A connector that is not `exact` may leave out a last block's spare slots."""
        return tuple(
            its if exact or group.kind == "recurrent" or end % group.block_size == 0 else its[:-1]
            for group, its in zip(self.layout.groups, needed, strict=True)
        )

    def _sources(self, manifest: Manifest) -> list[Source]:
        """The tables that the producer ran with, whatever its connector offered."""
        sizes, groups, ours = manifest.block_sizes, self.layout.groups, manifests.own(self.caches)
        if not sizes and ours and ours.placement == manifest.profile.placement != "":
            sizes = [group.block_size for group in groups]  # an earlier infersan gives none
        if not len(manifest.tables) == len(sizes) == len(groups):
            return []
        return [*map(Source, manifest.tables, sizes)]

    def _against(self, manifest: Manifest, match: Match, load: LoadOrder) -> DigestOrder | None:
        recorder, ours, exact = self._recorder, manifests.own(self.caches), match.connector == NIXL
        wanted = bool(recorder.settings.deep) or self.sums_all(exact=exact)
        deep = bool(wanted and manifest.digests and manifest.digests.by_block)
        if not load.asynchronous:
            reason = "it is loaded in the step that reads it"
        elif not (ours and ours.packing and self.hears_all):
            reason = "this server cannot take checksums of its cache"
        elif ours.packing != manifest.profile.packing:
            reason = "the producer lays out its blocks differently"
        elif not (exact or deep):
            reason = "this connector's loads are checked only under INFERSAN_DEEP"
        elif manifest.digests is None or manifest.tokens != match.end:
            reason = "the producer took no checksums of these tokens"
        else:
            if wanted and not deep:
                reason = (
                    "all layers but one, in loads for which the producer summed no more: "
                    "it was not asked to, or runs an earlier infersan"
                )
                recorder.not_covered(["transfer.content"], reason)
            blocks = self.whole(load.blocks, match.end, exact=exact)
            return self.sum(blocks, manifests.key(manifest.nonce), deep=deep, before=True)
        reason = f"the data that a load brings, where {reason}"
        recorder.not_covered(["transfer.lease", "transfer.content"], reason)
        return None


def columns(group: CacheGroup, start: int, end: int) -> slice:
    """The part of a block table that holds positions `start` to `end`, as far as the token at
    `end` reads them."""
    if group.kind == "unknown":
        return slice(0, 0)
    first = max(start, group.first_read(end))
    return slice(first // group.block_size, -(-end // group.block_size) if first < end else 0)
