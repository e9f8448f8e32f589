"""The receiving side of a transfer: holds a load against its producer's manifest."""

from collections.abc import Iterator
from typing import Any

from infersan.checker.monitor import Monitor
from infersan.checker.transfer.producer import checked_blocks, checks_all
from infersan.events.transfers import DigestOrder, Manifest, Match, Profile, Source
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.transfers import TransferState
from infersan.invariants.shadow.transit import Adapted, Compared, Fact, Transit
from infersan.invariants.transfer import digests, manifests

_NEED_MANIFEST = ("transfer.identity", "transfer.geometry", "transfer.content")
_NEED_CHECKSUMS = ("transfer.lease", "transfer.content")


class Consumer:
    def __init__(self, monitor: Monitor, ledger: Ledger, books: TransferState) -> None:
        self._monitor = monitor
        self._ledger = ledger
        self._books = books
        # Loads whose first step is in flight, by step; and the checksums that it will bring.
        self.reading: dict[int, list[tuple[Transit, DigestOrder | None]]] = {}
        self._checksums: dict[int, dict[int, list[Any]]] = {}

    def manifest(self, match: Match, *, summed: bool) -> Manifest | None:
        """`summed`: the load's content is checked without one."""
        manifest = None if match.carrier is None else manifests.decode(match.carrier)
        if manifest and manifest.connector == match.connector:
            return manifest
        if manifest or match.carrier is None:
            reason = (
                f"loads through {match.connector} that come with no manifest: the producer does "
                "not run infersan, or the connector or the proxy does not carry its parameters"
            )
        else:
            reason = "loads whose manifest is damaged, too large, or from a newer infersan"
        self._monitor.not_covered(_NEED_MANIFEST[:2] if summed else _NEED_MANIFEST, reason)
        return None

    def sources(self, load: Transit, ours: Profile | None) -> list[Source]:
        """The producer's tables as its own ledger had them, whatever its connector offered."""
        manifest, groups = load.manifest, self._ledger.layout.groups
        if manifest is None:
            return []
        sizes = manifest.block_sizes
        if not sizes and ours and ours.placement == manifest.profile.placement != "":
            sizes = [group.block_size for group in groups]  # an earlier infersan gives none
        if not len(manifest.tables) == len(sizes) == len(groups):
            return []
        return [*map(Source, manifest.tables, sizes)]

    def first_read(self, load: Transit, step: int, ours: Profile | None) -> DigestOrder | None:
        if load.manifest is None or load.cause or load.failed:
            return None
        order = self._order(load, load.manifest, ours)
        self.reading.setdefault(step, []).append((load, order))
        if order:
            self._checksums[order.serial] = {}
        return order

    def hear(self, rank: int, serial: int, checksums: list[Any]) -> None:
        if serial in self._checksums:
            self._checksums[serial][rank] = checksums

    def ended(self, step: int) -> Iterator[Fact]:
        """Call once the step's verdicts have been heard."""
        for number in [number for number in self.reading if number <= step]:
            for load, order in self.reading.pop(number):
                assert load.manifest is not None
                if adapter := load.origin.adapter:
                    by_rank = self._ledger.adapters.get(adapter.id, {})
                    ours = manifests.adapter_weights(load.manifest.nonce, by_rank)
                    yield Adapted(load, ours, load.manifest.adapter_weights)
                if order and (compared := self._compare(load, load.manifest, order)):
                    yield compared

    def _order(self, load: Transit, manifest: Manifest, ours: Profile | None) -> DigestOrder | None:
        settings = self._monitor.settings
        wanted = bool(settings.deep) or checks_all(self._books, settings, exact=load.exact)
        deep = bool(wanted and manifest.digests and manifest.digests.by_block)
        if not load.asynchronous:
            reason = "it is loaded in the step that reads it"
        elif not (ours and ours.packing and self._books.hears_all):
            reason = "this server cannot take checksums of its cache"
        elif ours.packing != manifest.profile.packing:
            reason = "the producer lays out its blocks differently"
        elif not (load.exact or deep):
            reason = "this connector's loads are checked only under INFERSAN_DEEP"
        elif manifest.digests is None or manifest.tokens != load.end:
            reason = "the producer took no checksums of these tokens"
        else:
            if wanted and not deep:
                reason = (
                    "all layers but one, in loads for which the producer summed no more: "
                    "it was not asked to, or runs an earlier infersan"
                )
                self._monitor.not_covered(["transfer.content"], reason)
            blocks = checked_blocks(self._ledger.layout, load.needed, load.end, exact=load.exact)
            key = manifests.key(manifest.nonce)
            return DigestOrder(load.serial, blocks, key, deep, before=True)
        self._monitor.not_covered(_NEED_CHECKSUMS, f"the data that a load brings, where {reason}")
        return None

    def _compare(self, load: Transit, manifest: Manifest, order: DigestOrder) -> Compared | None:
        caches, checksums = self._books.caches, self._checksums.pop(order.serial)
        found = None
        if manifest.digests and checksums.keys() == caches.keys():
            found = digests.compare(manifest.digests, checksums, caches, order.deep)
        if found is None:
            self._monitor.not_covered(_NEED_CHECKSUMS, "loads whose checksums are incomplete")
            return None
        return Compared(load, order.deep, found, order.blocks, caches[min(caches)].buffers)
