"""Hooks on the scheduler's half of any KV connector, through the interface that they all share."""

import weakref
from typing import Any

from infersan.catalog import TRANSFER_RULES
from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.checker.transfer.tracker import Transfers
from infersan.events.transfers import Match
from infersan.instrument.hooks import Guard, original
from infersan.instrument.vllm import compat
from infersan.instrument.vllm.scheduler.pool import PoolWatch
from infersan.instrument.vllm.scheduler.requests import arrival_of, inputs_of
from infersan.instrument.vllm.transfer import connectors, offload

CARRIER = "infersan"  # the manifest's key among a request's transfer parameters
ORDERS = "infersan_transfers"  # the attribute of a step
_OFFER = "_infersan_load"
_NO_LOAD = (0, False)
_LONGEST_PEER = 120
_GROUPS_FOR_PREFIX = "get_loaded_kv_cache_group_ids_for_prefix"


def attach(monitor: Monitor, scheduler: Any, replica: Replica, pool: PoolWatch, kv: Guard) -> None:
    """Call after the scheduler's own hooks, which these go around. `kv` guards those."""
    connector = scheduler.connector
    after_alloc = original(connector, "update_state_after_alloc")
    match = original(connector, "get_num_new_matched_tokens")
    rewind = original(scheduler, "_update_requests_with_invalid_blocks")

    def on_load(*args: Any, **kwargs: Any) -> Any:
        kv(lambda: pool.loading(*args, **kwargs))
        return after_alloc(*args, **kwargs)

    def on_match(request: Any, *args: Any, **kwargs: Any) -> Any:
        matched = match(request, *args, **kwargs)
        # A recomputation must not load back what was stored of its faulty run.
        return _NO_LOAD if kv(lambda: arrival_of(request).origin.recomputed) else matched

    def on_failure(*args: Any, **kwargs: Any) -> Any:
        replica.ledger.load_failed()
        return rewind(*args, **kwargs)

    connector.update_state_after_alloc = on_load
    connector.get_num_new_matched_tokens = on_match
    scheduler._update_requests_with_invalid_blocks = on_failure
    rules = [*TRANSFER_RULES, "step.progress"]  # a stuck transfer is a stall
    guard = Guard(monitor, "the hook on the scheduler's connector", rules)
    guard(ConnectorWatch, monitor, scheduler, replica, pool, guard, kv)


class ConnectorWatch:
    def __init__(
        self,
        monitor: Monitor,
        scheduler: Any,
        replica: Replica,
        pool: PoolWatch,
        guard: Guard,
        kv: Guard,
    ) -> None:
        self._scheduler = weakref.proxy(scheduler)
        self._replica = replica
        self._pool = pool
        self._guard = guard
        self._kv = kv
        self._label = connectors.label(scheduler.connector)
        ranks = scheduler.vllm_config.parallel_config.world_size
        reporters = scheduler.connector.get_finished_count() or ranks
        self._stores = bool(monitor.settings.deep) and offload.is_followed(scheduler)
        self._transfers = Transfers(monitor, replica, ranks, reporters, stores=self._stores)
        # Recovery from a worker's failure keeps the connector's reports and drops ours.
        parallel = scheduler.vllm_config.parallel_config
        self._lossy = bool(getattr(parallel, "enable_fault_tolerance", False))
        if self._lossy:
            monitor.not_covered(["transfer.order"], "each rank's report, under fault tolerance")
        hear = replica.on_verdicts
        replica.on_verdicts = lambda *args: self._observe(hear, *args)

        connector, block_pool = scheduler.connector, scheduler.kv_cache_manager.block_pool
        self._after(connector, "get_num_new_matched_tokens", self._matched)
        if hasattr(connector, _GROUPS_FOR_PREFIX):
            self._after(connector, _GROUPS_FOR_PREFIX, self._narrowed)
        self._after(connector, "update_state_after_alloc", self._allocated)
        self._after(connector, "request_finished", self._finished)
        if hasattr(connector, "request_finished_all_groups"):
            self._after(connector, "request_finished_all_groups", self._finished)
        self._after(block_pool, "get_new_blocks", self._granted)
        self._after(scheduler, "schedule", self._scheduled)
        pool.on_free = lambda blocks: self._observe(self._freed, blocks)
        self._hook_results(connector)

    def _observe(self, observer: Any, *args: Any) -> Any:
        """The books of transfers rest on the ledger."""
        return self._guard(observer, *args) if self._kv.on else None

    def _after(self, owner: Any, name: str, observer: Any) -> None:
        """`observer` gets the result and the arguments, and may return another result."""
        call = original(owner, name)

        def hook(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            other = self._observe(lambda: observer(result, *args, **kwargs))
            return result if other is None else other

        setattr(owner, name, hook)

    def _hook_results(self, connector: Any) -> None:
        update = original(connector, "update_connector_output")

        def on_results(connector_output: Any) -> Any:
            from_ranks = self._observe(_finished_ids, connector_output)
            result = update(connector_output)
            self._observe(self._results, connector_output, from_ranks)
            return result

        connector.update_connector_output = on_results

    def _matched(self, matched: Any, request: Any, num_computed_tokens: int) -> Any:
        (count, asynchronous), start = matched, num_computed_tokens
        if not count or getattr(request, "skip_reading_external_kv", False):
            return None
        connector = self._scheduler.connector
        loader = connectors.loader(connector, request.request_id)
        label = connectors.label(loader)
        # A request that does not fit is matched again at every step.
        load, _ = getattr(request, _OFFER, (None, ()))
        if load is None or load.connector != label:
            # The parameters are for the first load. After a preemption it comes from a store.
            params = _params(request) if not request.num_preemptions else {}
            match = Match(
                request.request_id,
                inputs_of(request, self._scheduler.vllm_config),
                start,
                start + count,
                asynchronous,
                label,
                _peer(params),
                params.get(CARRIER),
                exact=label == connectors.NIXL,
                awaits_peer=bool(params.get("do_remote_prefill"))
                and not params.get("remote_block_ids"),
                ordered=connectors.is_ordered(loader),
            )
            if (load := self._transfers.matched(match)) is None:
                return _NO_LOAD
        load.start, load.asynchronous = start, asynchronous
        groups = len(self._replica.ledger.layout.groups)
        setattr(request, _OFFER, (load, compat.loaded_groups(connector, request, groups)))
        return None

    def _narrowed(self, groups: Any, request: Any, *_: Any, **__: Any) -> None:
        """From 0.36 the groups depend on how much of the match the scheduler takes."""
        if offer := getattr(request, _OFFER, None):
            setattr(request, _OFFER, (offer[0], tuple(groups)))

    def _allocated(self, _: Any, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if _params(request).get("do_remote_decode"):
            self._transfers.offers.expect(request.request_id, exact=self._label == connectors.NIXL)
        load, loaded = getattr(request, _OFFER, (None, ()))
        if load is None:
            return
        delattr(request, _OFFER)
        if not num_external_tokens:
            return
        load.end = load.start + num_external_tokens
        groups, tables, allowed = self._replica.ledger.layout.groups, [], []
        for g, (group, table) in enumerate(zip(groups, blocks.blocks, strict=True)):
            tables.append([block.block_id for block in table] if g in loaded else [])
            first = 0 if group.kind == "unknown" else load.start // group.block_size
            new = (b for b in self._pool.ours(table[first:]) if not b.is_null)
            allowed += [b.block_id for b in new if group.kind != "unknown" or b.block_hash is None]
        self._transfers.issued(load, tuple(tables), allowed)

    def _finished(self, result: Any, request: Any, block_ids: Any) -> Any:
        transfers, holds = self._transfers, result[0]
        params = result[1] or {}
        request_id, computed = request.request_id, request.num_computed_tokens
        sequence = self._replica.ledger.live.get(request_id)
        loading = request_id in transfers.books.loads
        if holds and not loading and request_id not in transfers.books.sends:
            tables = self._scheduler.kv_cache_manager.get_blocks(request_id).blocks
            nested = block_ids and isinstance(block_ids[0], list)
            offered = {b for table in (block_ids if nested else [block_ids]) for b in table}
            ours = {block.block_id for table in tables for block in self._pool.ours(table)}
            origin = arrival_of(request).origin
            awaits_peer = bool(params or _params(request).get("do_remote_decode"))
            transfers.sending(request_id, origin, computed, offered & ours, awaits_peer)
        # One of the two methods that end a request may call the other.
        is_offer = params and CARRIER not in params and (holds or params.get("do_remote_prefill"))
        if is_offer and sequence and computed:
            inputs = inputs_of(request, self._scheduler.vllm_config)
            lengths = request.num_prompt_tokens, computed
            manifest = transfers.offers.manifest(sequence, inputs, *lengths, self._label)
            result = holds, {**params, CARRIER: manifest}
        transfers.finished(request_id)
        return result

    def _granted(self, blocks: Any, *_: Any, **__: Any) -> None:
        self._transfers.pool_changed([block.block_id for block in blocks], granted=True)

    def _freed(self, blocks: list[int]) -> None:
        self._transfers.pool_changed(blocks, granted=False)

    def _scheduled(self, step: Any, *_: Any, **__: Any) -> None:
        dispatched, zeroed = self._replica.last, step.new_block_ids_to_zero or ()
        assert dispatched is not None
        if self._stores and (copies := offload.copies(self._scheduler, step)):
            self._transfers.copied(copies, dispatched)
        if orders := self._transfers.scheduled(dispatched, step.num_scheduled_tokens, zeroed):
            setattr(step, ORDERS, orders)

    def _results(self, output: Any, from_ranks: tuple[set[str], set[str]]) -> None:
        transfers = self._transfers
        if output.expected_finished_count > 0:
            transfers.books.reporters = output.expected_finished_count
        loads, sends = _finished_ids(output)
        if loads or sends:
            transfers.completed(loads & from_ranks[0], sends & from_ranks[1], self._lossy)
            transfers.completed(loads - from_ranks[0], sends - from_ranks[1], vouched=True)
        if invalid := output.invalid_block_ids:
            running = self._scheduler.running
            credits = {r.request_id: r.num_computed_tokens for r in running}
            stale = (r for r in running if r.num_stale_output_tokens >= r.num_in_flight_tokens)
            transfers.failed(invalid, credits, {r.request_id for r in stale if r.drop_stale_output})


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
