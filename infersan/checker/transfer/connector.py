"""Takes the events of one scheduler's KV connector."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from infersan.checker.channel import Channel
from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.checker.transfer.per_rank import RankTransfers
from infersan.checker.transfer.relayed import RelayedTransfers
from infersan.checker.transfer.tracker import Transfers
from infersan.events.channel import CALM, HAS_FINDINGS
from infersan.events.transfers import Cache, CacheReport, NewConnector


class Connector:
    """After a restart it knows only the transfers that begin once the ledger has had a step."""

    def __init__(
        self, monitor: Monitor, new: NewConnector, scheduler: Scheduler, line: Channel
    ) -> None:
        self._monitor, self._new, self._scheduler, self._line = monitor, new, scheduler, line
        self._caches: dict[int, CacheReport] = {}

    @cached_property
    def _transfers(self) -> Transfers:
        parts = self._monitor, self._scheduler, self._new
        if self._new.rank is not None:
            return RankTransfers(*parts)
        return RelayedTransfers(*parts, self._line, self._caches)

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        self.tick()
        return {Cache: lambda kept: self._caches.update({kept.rank: kept.cache})}

    def otherwise(self, event: object) -> object:
        return self._transfers.handlers[type(event)](event) if self._scheduler.has_begun else None

    @property
    def urgency(self) -> int:
        is_due = self._scheduler.has_begun and self._transfers.response.has_findings
        return HAS_FINDINGS if is_due else CALM

    def tick(self) -> None:
        if self._scheduler.has_begun:  # from then on, the replica passes it the workers' reports
            self._transfers.tick()

    def end(self) -> None:
        """The scheduler's own end deals with what has waited for a gate."""
