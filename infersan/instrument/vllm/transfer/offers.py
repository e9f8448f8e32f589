"""The producing side of a transfer: describes the KV that a finished request leaves for a peer."""

import os
from dataclasses import dataclass, field
from typing import Any

from infersan.events import RequestId, Tables
from infersan.events.reports import RankReport
from infersan.events.transfers import DigestOrder, Digests, Inputs, Manifest, Profile, Suspect
from infersan.instrument.vllm.transfer.connectors import NIXL
from infersan.instrument.vllm.transfer.orders import Orders, columns
from infersan.invariants.transfer import digests, manifests


@dataclass
class _Export:
    """What is known of a request's KV when its prompt has been scheduled."""

    nonce: bytes = field(default_factory=lambda: os.urandom(manifests.NONCE_BYTES))
    length: int = 0
    tables: Tables = ()  # by its end, the engine has let go of the blocks behind a window
    order: DigestOrder | None = None
    checksums: dict[int, list[Any]] = field(default_factory=dict)  # by rank


class Offers:
    """Checksums are taken in the step that ends the prompt, so that they are there when the
    request finishes and its parameters leave."""

    def __init__(self, orders: Orders, connector: str) -> None:
        self.expected: set[RequestId] = set()  # a peer will load these, whose prompts are not done
        self.has_new_weights = False
        self._orders, self._connector = orders, connector
        self._admitted: dict[RequestId, int] = {}  # the step
        self._suspects: dict[RequestId, Suspect] = {}
        self._exports: dict[RequestId, _Export] = {}
        self._ordered: dict[int, _Export] = {}  # by serial
        self._adapters: dict[int, dict[int, int]] = {}  # id: each rank's digest of its weights

    def admit(self, request: RequestId, step: int, *, is_expected: bool) -> None:
        self.drop(request)
        self._admitted[request] = step
        if is_expected:
            self.expected.add(request)

    def drop(self, request: RequestId) -> None:
        self.expected.discard(request)
        self._admitted.pop(request, None)
        self._suspects.pop(request, None)
        if (export := self._exports.pop(request, None)) and export.order:
            del self._ordered[export.order.serial]

    def suspect(self, news: Suspect) -> None:
        if news.step >= self._admitted.get(news.request, news.step + 1):
            self._suspects.setdefault(news.request, news)

    def prompt_ends(self, request: RequestId, length: int, tables: Tables) -> None:
        self.expected.remove(request)
        self._exports[request] = export = _Export(length=length, tables=tables)
        orders, exact = self._orders, self._connector == NIXL
        deep = orders.is_picked() or orders.sums_all(exact=exact)
        if deep or exact:
            groups = zip(orders.layout.groups, tables, strict=True)
            needed = tuple(table[columns(group, 0, length)] for group, table in groups)
            blocks, key = orders.whole(needed, length, exact=exact), manifests.key(export.nonce)
            export.order = orders.sum(blocks, key, deep=deep, before=False)
            self._ordered[export.order.serial] = export

    def hear(self, report: RankReport, step: int) -> None:
        for adapter, digest in report.adapters.items():
            self._adapters.setdefault(adapter, {})[report.rank] = digest
        self.has_new_weights |= any(change.weights_since for change in report.memory)
        for finding in report.findings:  # the checker could tell of these only after their step
            if finding.severity == "corruption" and finding.taints:
                for request in finding.requests:
                    self.suspect(Suspect(request, finding.invariant, finding.step or step, 0))
        for news in report.transfers:
            for serial in news.digests.keys() & self._ordered.keys():
                self._ordered[serial].checksums[report.rank] = news.digests[serial]

    def manifest(
        self, request: RequestId, inputs: Inputs, prompt: int, computed: int, tables: Tables
    ) -> str:
        export = self._exports.get(request)
        if export is None or export.length != computed:
            export = _Export(tables=tables)
        nonce, origin, suspect = export.nonce, inputs.origin, self._suspects.get(request)
        lengths = {min(length, computed, len(inputs.tokens)) for length in (prompt, computed)}
        adapter = self._adapters.get(origin.adapter.id, {}) if origin.adapter else {}
        sizes = [group.block_size for group in self._orders.layout.groups]
        manifest = Manifest(
            nonce=nonce,
            connector=self._connector,
            profile=manifests.own(self._orders.caches, self.has_new_weights) or Profile(),
            tokens=computed,
            marks=[manifests.mark(nonce, inputs, length) for length in sorted(lengths)],
            media=inputs.media,
            salt=manifests.salt(nonce, origin),
            adapter=manifests.adapter(nonce, origin),
            adapter_weights=manifests.adapter_weights(nonce, adapter),
            tables=[its[: -(-computed // n)] for its, n in zip(export.tables, sizes, strict=True)],
            digests=self._digests(export),
            suspect=suspect.rule if suspect and suspect.position < computed else "",
            block_sizes=sizes,
        )
        return manifests.encode(manifest)

    def _digests(self, export: _Export) -> Digests | None:
        caches = self._orders.caches
        if export.order and self._orders.hears_all and export.checksums.keys() == caches.keys():
            return digests.summarize(export.checksums, caches, export.order.deep)
        return None
