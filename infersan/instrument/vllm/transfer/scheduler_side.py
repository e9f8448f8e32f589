"""Hooks on the scheduler's half of any KV connector, through the interface that they all share."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

from infersan.catalog import TRANSFER_RULES
from infersan.events import RequestId
from infersan.events import transfers as events
from infersan.instrument.channel import LATE
from infersan.instrument.hooks import Guard
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.scheduler.pool import PoolWatch
from infersan.instrument.vllm.scheduler.requests import arrival_of, inputs_of
from infersan.instrument.vllm.transfer import connectors, offload
from infersan.invariants.transfer.manifests import MOST_CHARACTERS
from infersan.patches import Call, around

CARRIER = "infersan"  # the manifest's key among a request's transfer parameters
ORDERS = "infersan_transfers"  # the attribute of a step
_OFFER = "_infersan_load"
_NO_LOAD = (0, False)
_LONGEST_PEER = 120


def attach(
    recorder: Recorder, scheduler: Any, link: SchedulerLink, pool: PoolWatch, kv: Guard
) -> int:
    """Call after the scheduler's own hooks, which these go around. `kv` guards those.

    Returns the source of the connector's events.
    """
    table.CONNECTOR.patch(
        scheduler.connector,
        update_state_after_alloc=kv.before(pool.loading),
        get_num_new_matched_tokens=kv.after(_unless_recomputed, replaces=True),
    )
    table.FAILED_LOADS.patch(scheduler, kv.before(lambda *_, **__: link.send(events.Rewinding())))
    rules = [*TRANSFER_RULES, "step.progress"]  # a stuck transfer is a stall
    guard = Guard(recorder, "the hook on the scheduler's connector", rules)
    kv.on_trip.append(lambda: setattr(guard, "on", False))  # transfers rest on the ledger
    watch = guard(ConnectorWatch, recorder, scheduler, link, pool, guard)
    return watch.source if watch else 0


def _unless_recomputed(_matched: Any, request: Any, *_: Any, **__: Any) -> Any:
    """A recomputation must not load back what was stored of its faulty run."""
    return _NO_LOAD if arrival_of(request).origin.recomputed else None


@dataclass
class _Offer:
    connector: str
    start: int = 0
    asynchronous: bool = False
    groups: Any = ()  # that it loads


class ConnectorWatch:
    """The workers must know with a step what it loads and which checksums it takes, and a peer
    needs a manifest. For these the scheduler waits, in every mode."""

    def __init__(
        self, recorder: Recorder, scheduler: Any, link: SchedulerLink, pool: PoolWatch, guard: Guard
    ) -> None:
        self._scheduler = weakref.proxy(scheduler)
        self._link = link
        self._followed: dict[RequestId, Any] = {}  # they load or are exported, until they decode
        self._has_loads = False  # in the step that is being scheduled
        self._restarts = link.channel.restarts
        self._pool = pool
        self._guard = guard
        self._label = connectors.label(scheduler.connector)
        ranks = scheduler.vllm_config.parallel_config.world_size
        reporters = scheduler.connector.get_finished_count() or ranks
        self._stores = bool(recorder.settings.deep) and offload.is_followed(scheduler)
        self.source = recorder.declare(
            events.NewConnector(link.source, ranks, reporters, self._stores)
        )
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

    def _on_results(self, call: Call, connector_output: Any) -> Any:
        from_ranks = self._guard(_finished_ids, connector_output)
        result = call(connector_output)
        self._guard(self._results, connector_output, from_ranks)
        return result

    def _matched(self, matched: Any, request: Any, num_computed_tokens: int) -> Any:
        (count, asynchronous), start = matched, num_computed_tokens
        if not count or getattr(request, "skip_reading_external_kv", False):
            return None
        connector = self._scheduler.connector
        loader = connectors.loader(connector, request.request_id)
        label = connectors.label(loader)
        # A request that does not fit is matched again at every step.
        offer = getattr(request, _OFFER, None)
        if offer is None or offer.connector != label:
            # The parameters are for the first load. After a preemption it comes from a store.
            params = _params(request) if not request.num_preemptions else {}
            match = events.Match(
                request.request_id,
                inputs_of(request, self._scheduler.vllm_config),
                start,
                start + count,
                asynchronous,
                label,
                _peer(params),
                _carrier(params.get(CARRIER)),
                exact=label == connectors.NIXL,
                awaits_peer=bool(params.get("do_remote_prefill"))
                and not params.get("remote_block_ids"),
                ordered=connectors.is_ordered(loader),
            )
            if not (self._link.contains and match.carrier):
                self._tell(match)
            elif self._link.channel.ask(self.source, match) is True:
                return _NO_LOAD
        groups = compat.loaded_groups(connector, request, len(self._link.layout.groups))
        setattr(request, _OFFER, _Offer(label, start, asynchronous, groups))
        return None

    def _narrowed(self, groups: Any, request: Any, *_: Any, **__: Any) -> None:
        """From 0.36 the groups depend on how much of the match the scheduler takes."""
        if offer := getattr(request, _OFFER, None):
            offer.groups = tuple(groups)

    def _allocated(self, _: Any, request: Any, blocks: Any, num_external_tokens: int) -> None:
        name, offer = request.request_id, vars(request).pop(_OFFER, None)
        if not self._link.channel.is_up:  # it could not give the workers their orders
            return
        if _params(request).get("do_remote_decode"):
            self._followed[name] = request
            self._tell(events.Exported(name, self._label == connectors.NIXL))
        if not (offer and num_external_tokens):
            return
        tables, allowed = [], []
        for g, (group, held) in enumerate(
            zip(self._link.layout.groups, blocks.blocks, strict=True)
        ):
            tables.append([block.block_id for block in held] if g in offer.groups else [])
            first = 0 if group.kind == "unknown" else offer.start // group.block_size
            new = (b for b in self._pool.ours(held[first:]) if not b.is_null)
            allowed += [b.block_id for b in new if group.kind != "unknown" or b.block_hash is None]
        self._followed[name], self._has_loads = request, True
        extent = offer.start, offer.start + num_external_tokens, offer.asynchronous
        self._tell(events.Allocated(name, *extent, tuple(tables), allowed))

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
            self._tell(events.Sending(name, origin, computed, offered & ours, awaits_peer))
        # One of the two methods that end a request may call the other.
        is_offer = params and CARRIER not in params and (holds or params.get("do_remote_prefill"))
        if is_offer and computed:
            inputs = inputs_of(request, self._scheduler.vllm_config)
            offer = events.Offered(name, inputs, request.num_prompt_tokens, computed, self._label)
            if isinstance(manifest := self._link.channel.ask(self.source, offer), str):
                result = holds, {**params, CARRIER: manifest}
        self._followed.pop(name, None)
        self._link.channel.send(self.source, events.Finished(name))
        return result

    def _granted(self, blocks: Any, *_: Any, **__: Any) -> None:
        changed = events.PoolChanged([block.block_id for block in blocks], granted=True)
        self._link.channel.send(self.source, changed)

    def _freed(self, blocks: list[int]) -> None:
        if blocks:  # a block that a transfer still touches must be taken back before the next step
            self._link.channel.send(self.source, events.PoolChanged(blocks, granted=False))
            self._link.due = self._link.channel.written

    def _scheduled(self, step: Any, *_: Any, **__: Any) -> None:
        link, channel, followed = self._link, self._link.channel, self._followed
        if self._restarts != channel.restarts or not channel.is_up:
            self._restarts, self._has_loads = channel.restarts, False
            followed.clear()
        copies = offload.copies(self._scheduler, step) if self._stores else None
        if copies:
            self._tell(copies)
        rows = [name for name in followed if name in step.num_scheduled_tokens]
        scheduled = events.TransfersScheduled(rows, step.new_block_ids_to_zero or ())
        if not (rows or self._has_loads or (copies and channel.is_up)):
            channel.send(self.source, scheduled)
            link.due = channel.written
            return
        self._has_loads = False
        for name in rows:
            if followed[name].num_computed_tokens >= followed[name].num_tokens:
                del followed[name]
        orders = link.gate(scheduled, self.source)
        if orders is LATE:  # it would wait in vain for the workers' reports
            channel.replace("it was too late with a step's transfers")
        elif orders:
            setattr(step, ORDERS, orders)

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


def _carrier(value: object) -> str | None:
    """A client can put anything there."""
    if value is None:
        return None
    return value if isinstance(value, str) and len(value) <= MOST_CHARACTERS else ""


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
