"""Hooks on the scheduler's half of any KV connector, through the interface that they all share."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

from infersan.catalog import TRANSFER_RULES
from infersan.events import CacheNews, RequestId, Tables
from infersan.events import transfers as events
from infersan.events.reports import RankReport
from infersan.instrument.hooks import Guard
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.scheduler.pool import PoolWatch
from infersan.instrument.vllm.scheduler.requests import arrival_of, inputs_of
from infersan.instrument.vllm.scheduler.stored import SpoiledCopies
from infersan.instrument.vllm.transfer import connectors, offload
from infersan.instrument.vllm.transfer.offers import Offers
from infersan.instrument.vllm.transfer.orders import Orders
from infersan.patches import Call, around

CARRIER = "infersan"  # the manifest's key among a request's transfer parameters
ORDERS = "infersan_transfers"  # the attribute of a step
_OFFER = "_infersan_load"
_NO_LOAD = (0, False)
_LONGEST_PEER = 120


def attach(
    recorder: Recorder,
    scheduler: Any,
    link: SchedulerLink,
    pool: PoolWatch,
    spoiled: SpoiledCopies,
    kv: Guard,
) -> "ConnectorWatch | None":
    """Call after the scheduler's own hooks, which these go around. `kv` guards those."""
    unless_suspect = partial(_unless_suspect, weakref.proxy(scheduler), spoiled)
    table.CONNECTOR.patch(
        scheduler.connector,
        update_state_after_alloc=kv.before(pool.loading),
        get_num_new_matched_tokens=kv.after(unless_suspect, replaces=True),
    )
    table.FAILED_LOADS.patch(scheduler, kv.before(lambda *_, **__: link.send(events.Rewinding())))
    table.FAILED_LOADS.patch(scheduler, kv.before(lambda *_, **__: pool.void()))
    rules = [*TRANSFER_RULES, "step.progress"]  # a stuck transfer is a stall
    guard = Guard(recorder, "the hook on the scheduler's connector", rules)
    kv.on_trip.append(lambda: setattr(guard, "on", False))  # transfers rest on the ledger
    parts = recorder, scheduler, link, pool, spoiled, guard
    watch: ConnectorWatch | None = guard(ConnectorWatch, *parts)
    return watch


def _unless_suspect(
    scheduler: Any, spoiled: SpoiledCopies, _matched: Any, request: Any, *_: Any, **__: Any
) -> Any:
    """Nothing may load back what was stored of a faulty run, or was computed from it. A prefill
    server's blocks are its own."""
    is_stale = spoiled.has_prefix_of(request) and not _params(request).get("do_remote_prefill")
    if not (is_stale or arrival_of(request).origin.recomputed):
        return None
    connectors.decline(scheduler.connector, request.request_id)
    return _NO_LOAD


@dataclass
class _Offer:
    match: events.Match
    groups: Any  # that it loads


class ConnectorWatch:
    def __init__(
        self,
        recorder: Recorder,
        scheduler: Any,
        link: SchedulerLink,
        pool: PoolWatch,
        spoiled: SpoiledCopies,
        guard: Guard,
    ) -> None:
        self._scheduler = weakref.proxy(scheduler)
        self._link = link
        self._step = 0  # the last that was scheduled
        self._pool, self._spoiled = pool, spoiled
        self._guard = guard
        ranks = scheduler.vllm_config.parallel_config.world_size
        reporters = scheduler.connector.get_finished_count() or ranks
        self._stores = bool(recorder.settings.deep) and offload.is_followed(scheduler)
        self._copies = offload.copies_of(scheduler)
        if self._copies is None:
            recorder.not_covered(["kv.content"], "what became of a block while a connector had it")
        self.has_foreign_store = self._copies is None and connectors.has_store(scheduler.connector)
        self._orders = Orders(recorder, link.layout, ranks, self._stores)
        self.offers = Offers(self._orders, connectors.label(scheduler.connector))
        self.source = recorder.declare(events.NewConnector(link.source, ranks, reporters))
        self._tell = partial(link.send_urgent, self.source)
        # Recovery from a worker's failure keeps the connector's reports and drops ours.
        parallel = scheduler.vllm_config.parallel_config
        self._lossy = bool(getattr(parallel, "enable_fault_tolerance", False))
        if self._lossy:
            recorder.not_covered(["transfer.order"], "each rank's report, under fault tolerance")

        connector, finished = scheduler.connector, guard.after(self._finished, replaces=True)
        table.CONNECTOR.patch(
            connector,
            get_num_new_matched_tokens=guard.after(self._matched, replaces=True),
            update_state_after_alloc=guard.after(self._allocated),
            request_finished=finished,
            update_connector_output=around(self._on_results),
        )
        table.PREFIX_GROUPS.patch(connector, guard.after(self._narrowed))
        table.ALL_GROUPS.patch(connector, finished)
        block_pool = scheduler.kv_cache_manager.block_pool
        table.POOL.patch(block_pool, get_new_blocks=guard.after(self._granted))
        table.SCHEDULER.patch(scheduler, schedule=guard.after(self._scheduled))
        pool.on_free = partial(guard, self._freed)
        self.hear = partial(guard, self._hear)

    def _hear(self, report: RankReport, step: int) -> None:
        self.offers.hear(report, step)
        for news in report.transfers:
            if news.cache:
                self._orders.caches[report.rank] = news.cache
                kept = events.Cache(report.rank, news.cache)
                self._link.channel.declare(self.source, kept, (self.source, report.rank))
            if news.retired:
                self._orders.caches.pop(report.rank, None)

    def _on_results(self, call: Call, connector_output: Any) -> Any:
        from_ranks = self._guard(_finished_ids, connector_output)
        result = call(connector_output)
        self._guard(self._results, connector_output, from_ranks)
        return result

    def _matched(self, matched: Any, request: Any, num_computed_tokens: int) -> Any:
        (count, asynchronous), start = matched, num_computed_tokens
        if not count or getattr(request, "skip_reading_external_kv", False):
            return None
        connector, extent = self._scheduler.connector, (start, start + count, asynchronous)
        loader = connectors.loader(connector, request.request_id)
        label = connectors.label(loader)
        # A request that does not fit is matched again at every step.
        if (offer := getattr(request, _OFFER, None)) and offer.match.connector == label:
            match = offer.match
            match.start, match.end, match.asynchronous = extent
        else:
            # The parameters are for the first load. After a preemption it comes from a store.
            params = _params(request) if not request.num_preemptions else {}
            match = events.Match(
                request.request_id,
                inputs_of(request, self._scheduler.vllm_config),
                *extent,
                label,
                _peer(params),
                self._orders.manifest(params.get(CARRIER), label),
                awaits_peer=bool(params.get("do_remote_prefill"))
                and not params.get("remote_block_ids"),
                ordered=connectors.is_ordered(loader),
            )
            if not (self._link.contains and match.manifest):
                self._tell(match)
            elif self._link.channel.ask(self.source, match) is True:
                return _NO_LOAD
        groups = compat.loaded_groups(connector, request, len(self._link.layout.groups))
        setattr(request, _OFFER, _Offer(match, groups))
        return None

    def _narrowed(self, groups: Any, request: Any, *_: Any, **__: Any) -> None:
        """From 0.36 the groups depend on how much of the match the scheduler takes."""
        if offer := getattr(request, _OFFER, None):
            offer.groups = tuple(groups)

    def _allocated(self, _: Any, request: Any, blocks: Any, num_external_tokens: int) -> None:
        name, offer = request.request_id, vars(request).pop(_OFFER, None)
        is_expected = bool(_params(request).get("do_remote_decode"))
        self.offers.admit(name, self._step + 1, is_expected=is_expected)
        if not (offer and num_external_tokens):
            return
        match, tables, allowed = offer.match, [], []
        for g, (group, held) in enumerate(
            zip(self._link.layout.groups, blocks.blocks, strict=True)
        ):
            tables.append([block.block_id for block in held] if g in offer.groups else [])
            first = 0 if group.kind == "unknown" else match.start // group.block_size
            new = (b for b in self._pool.ours(held[first:]) if not b.is_null)
            allowed += [b.block_id for b in new if group.kind != "unknown" or b.block_hash is None]
        match.end = match.start + num_external_tokens
        order = self._orders.load(match, tuple(tables), allowed)
        self._tell(events.Allocated(order, match.start, match.end))

    def _finished(self, result: Any, request: Any, block_ids: Any) -> Any:
        holds, params = result[0], result[1] or {}
        name, computed = request.request_id, request.num_computed_tokens
        if holds:
            tables = self._scheduler.kv_cache_manager.get_blocks(name).blocks
            nested = block_ids and isinstance(block_ids[0], list)
            offered = {b for held in (block_ids if nested else [block_ids]) for b in held}
            ours = {block.block_id for held in tables for block in self._pool.ours(held)}
            origin = arrival_of(request).origin
            awaits_peer = bool(params or _params(request).get("do_remote_decode"))
            serial = next(self._orders.serials)
            self._tell(events.Sending(name, origin, computed, offered & ours, awaits_peer, serial))
        # One of the two methods that end a request may call the other.
        is_offer = params and CARRIER not in params and (holds or params.get("do_remote_prefill"))
        if is_offer and computed:
            self._read_mail()
            inputs = inputs_of(request, self._scheduler.vllm_config)
            lengths = request.num_prompt_tokens, computed
            manifest = self.offers.manifest(name, inputs, *lengths, self._tables(name))
            result = holds, {**params, CARRIER: manifest}
        self.offers.drop(name)
        self._orders.unread.pop(name, None)
        self._link.channel.send(self.source, events.Finished(name))
        return result

    def _granted(self, blocks: Any, *_: Any, **__: Any) -> None:
        changed = events.PoolChanged([block.block_id for block in blocks], granted=True)
        self._link.channel.send(self.source, changed)

    def _freed(self, blocks: list[int]) -> None:
        self._spoiled.look()
        if blocks:  # a block that a transfer still touches must be taken back before the next step
            self._link.channel.send(self.source, events.PoolChanged(blocks, granted=False))
            self._link.due = self._link.channel.written

    def _scheduled(self, step: Any, *_: Any, **__: Any) -> None:
        link, orders, rows = self._link, self._orders, step.num_scheduled_tokens
        self._step = step.infersan.step
        self._read_mail()
        if self._stores:
            saved = offload.saved(self._scheduler, step.kv_connector_metadata)
            if (loaded := offload.loaded(step.kv_connector_metadata)) or saved:
                self._tell(orders.copied(saved, loaded))
        self._add_news(step)
        scheduled = events.TransfersScheduled(step.new_block_ids_to_zero or (), {})
        reads = [name for name in orders.unread if name in rows]
        for name in reads:
            cursor = self._scheduler.requests[name].num_computed_tokens
            if order := orders.first_read(name, cursor, self._tables):
                scheduled.summed[name] = order
        for name in [name for name in self.offers.expected if name in rows]:
            request = self._scheduler.requests[name]
            if request.num_computed_tokens >= request.num_tokens:
                self.offers.prompt_ends(name, request.num_tokens, self._tables(name))
        is_loading = reads or orders.next.loads
        if is_loading or orders.next.digests or orders.next.ended:
            setattr(step, ORDERS, orders.next)
            orders.next = events.TransferOrders()
        if is_loading and link.waits:
            link.gate(scheduled, self.source)
        else:
            link.channel.send(self.source, scheduled)
        link.due = link.channel.written

    def _add_news(self, step: Any) -> None:
        """An unknown connector that loads within the step may also rewrite the local hit."""
        saved, loaded = self._copies(step.kv_connector_metadata) if self._copies else ({}, {})
        loads = () if self._copies else self._orders.next.loads
        tables = [
            its for load in loads if not load.asynchronous for its in self._tables(load.request)
        ]
        if saved or loaded or tables:
            step.infersan.cache = news = step.infersan.cache or CacheNews()
            news.saved, news.loaded, news.is_urgent = saved, loaded, True
            news.granted = [*news.granted, *(block for its in tables for block in its)]

    def _read_mail(self) -> None:
        """As much as has come: nothing here is worth a wait."""
        spoiled = []
        for news in self._link.channel.take(self._link.source):
            if isinstance(news, events.Suspect):
                self.offers.suspect(news)
            elif isinstance(news, events.Spoiled):
                spoiled += news.blocks
            else:
                self._orders.next.ended.append(news.serial)
        self._spoiled.reported(spoiled)

    def _tables(self, request: RequestId) -> Tables:
        groups = self._scheduler.kv_cache_manager.get_blocks(request).blocks
        return tuple([block.block_id for block in held] for held in groups)

    def _results(self, output: Any, from_ranks: tuple[set[str], set[str]]) -> None:
        loads, sends = _finished_ids(output)
        if loads or sends or output.expected_finished_count > 0:
            heard, reporters = (
                (loads & from_ranks[0], sends & from_ranks[1]),
                output.expected_finished_count,
            )
            self._tell(events.TransfersEnded(*heard, self._lossy, max(0, reporters)))
            self._tell(events.TransfersEnded(loads - heard[0], sends - heard[1], True))
        if invalid := output.invalid_block_ids:
            running = self._scheduler.running
            credits = {r.request_id: r.num_computed_tokens for r in running}
            stale = (r for r in running if r.num_stale_output_tokens >= r.num_in_flight_tokens)
            muted = {r.request_id for r in stale if r.drop_stale_output}
            self._tell(events.LoadsFailed(invalid, credits, muted))


def _finished_ids(output: Any) -> tuple[set[str], set[str]]:
    return set(output.finished_recving or ()), set(output.finished_sending or ())


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def _peer(params: dict[str, Any]) -> str:
    """As the client's parameters name it."""
    host, port = params.get("remote_host"), params.get("remote_port")
    peer = f"{host}:{port}" if host else str(params.get("remote_engine_id") or "")
    return peer[:_LONGEST_PEER].encode(errors="replace").decode()
