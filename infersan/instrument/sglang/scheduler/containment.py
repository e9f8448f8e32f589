"""Containment in SGLang, where each rank has a scheduler and all must decide alike.

Only a replica's first rank talks to clients, so it alone withholds a request's output, which
changes nothing that is scheduled. What does change the schedule is an order, on which every rank
acts at the same point. The first rank's ride SGLang's broadcast of new requests. Under `contain`
the ranks also share theirs ahead of each step's result, so that none commits a suspect token.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from typing import Any

import wrapt

from infersan.events import BlockId, RequestId
from infersan.events.actions import Retry
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang.scheduler import namespaces, recomputation
from infersan.instrument.sglang.scheduler.eviction import Eviction
from infersan.instrument.sglang.scheduler.ranks import Ranks
from infersan.instrument.sglang.scheduler.recomputation import MESSAGE, Recomputation, error
from infersan.instrument.sglang.scheduler.scrubber import Scrubber
from infersan.settings import Mode

# Begins the message of the abort that carries an order. A client cannot choose such a message.
_CARRIER = "infersan-order:"
_HELD_BACK = ("finished_reason", "finished_len", "return_logprob", "return_hidden_states")


class _Exactly(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """SGLang's own abort also ends every request whose id begins with the given one."""

    def matches(self, rid: str) -> bool:
        return bool(rid == self.rid)


class SchedulerActions:
    """Implements `events.actions.Actions`. `scheduler` is a weak proxy."""

    def __init__(
        self,
        scheduler: Any,
        recorder: Recorder,
        ranks: Ranks | None,
        *,
        leads: bool,
        has_loads: bool,
    ) -> None:
        """Without `ranks`, requests can only be failed and the cache only retired."""
        self._recorder, self._mode = recorder, ""
        self.condemned: dict[RequestId, Any] = {}  # until their clients have the error
        self.order: dict[str, Any] | None = None  # until all ranks have it
        self.namespace = ""
        self.tracks_slots = True  # or nobody knows which slots a fault has touched
        self.confers = False  # the ranks share their orders ahead of each result
        self.is_committing = False  # SGLang is taking a step's tokens, so it is too late for those
        self.recomputation = Recomputation(scheduler)
        cache = scheduler.tree_cache
        is_prunable = hasattr(cache, "tree_core") and not (has_loads or cache.disable)
        self.eviction = Eviction(scheduler, ranks) if ranks and is_prunable else None
        self.scrubber = Scrubber(scheduler)
        self._scheduler, self._ranks = scheduler, ranks
        self._leads = leads
        self._has_loads = has_loads
        self._is_to_confer = False
        self.streaming: Collection[Any] = ()  # they may have finished, and still be withheld

    def open_requests(self) -> set[RequestId]:
        return {request.rid for request in self._requests() if not request.finished_output}

    def fail(self, request: RequestId) -> None:
        if (self._leads or self.confers) and self._condemn(request):
            self._pending()["fail"].append(request)

    def _condemn(self, request: RequestId) -> bool:
        found = self._find(request)
        if not found or self.condemned.get(request) is found:
            return False
        # Some ways of ending a request pass the output stream by.
        queued = {id(each) for each in self._requests()}
        self.condemned = {n: each for n, each in self.condemned.items() if id(each) in queued}
        self.condemned[request] = found
        return True

    def evict(self, blocks: Collection[BlockId]) -> str:
        """Where the tree cannot be pruned, later requests get a namespace of their own in it, and
        the old entries age out."""
        if getattr(self._scheduler.tree_cache, "disable", False):
            return ""
        if self.eviction and self.tracks_slots:
            cached = self.eviction.note(blocks)
            # Also for no blocks: another rank may know of some.
            if self._leads or self.confers:
                self._pending()["evict"] = os.urandom(8).hex()
            if cached:
                return f"evicted {_blocks(cached)}"
            return f"kept {_blocks(len(blocks))} out of the cache" if blocks else ""
        is_suspect = bool(blocks) or not self.tracks_slots
        if is_suspect and (self._leads or self.confers):
            self._pending()["retire"] = os.urandom(8).hex()
        return "retired the prefix cache" if is_suspect else ""

    def holds(self, request: RequestId, blocks: set[BlockId]) -> bool:
        return False

    def recompute(self, retries: list[Retry]) -> Collection[RequestId]:
        if not self.confers or self.is_committing:
            return [retry.request for retry in retries]
        requests, refused = {request.rid: request for request in self._requests()}, []
        for name, namespace, _ in retries:  # one that is to use no cache has a namespace to itself
            if name in requests and recomputation.is_possible(requests[name]):
                digest = hashlib.sha256(namespace.encode(errors="replace")).hexdigest()[:32]
                self._pending()["recompute"].append((name, namespace and digest))
            else:
                refused.append(name)
        return refused

    def discard_load(self, request: RequestId) -> bool:
        return False

    def scrub(self, blocks: Collection[BlockId]) -> bool:
        """Not where they would stay in a retired cache."""
        is_freed = self.eviction or (self._ranks and self._scheduler.tree_cache.disable)
        if not (is_freed and self.tracks_slots and self.scrubber.is_able):
            return False
        if self._leads or self.confers:
            self._pending().setdefault("scrub", []).extend(blocks)
        return True

    def mend_pool(self) -> None:
        if self.eviction and self.tracks_slots:
            self._pending()["mend"] = True

    def avoid_graphs(self, requests: list[RequestId] | None) -> None:
        """A request comes back in a prefill, so no decode graph need be avoided for that. Ranks
        that share a step with other replicas' cannot choose their path alone."""
        if requests is None and self._ranks and not self._scheduler.require_mlp_sync:
            self._pending()["eager"] = True

    def count_as_loaded(self, request: RequestId, start: int, end: int) -> None: ...

    def pin(self, blocks: Collection[BlockId]) -> None: ...

    def unpin(self, blocks: Collection[BlockId]) -> None: ...

    def spread(self, mode: str, contains: bool) -> None:
        """`mode` is the one that an operator has given the first rank."""
        if not self._leads:
            return
        if mode != self._mode:
            self._mode = self._pending()["mode"] = mode
        if self._ranks and contains != self._is_to_confer and self._ranks.are_present():
            self._is_to_confer = self._pending()["confer"] = contains

    def _pending(self) -> dict[str, Any]:
        self.order = self.order or {"fail": [], "recompute": []}
        return self.order

    def _requests(self) -> Iterator[Any]:
        lists = (self.streaming, *self._scheduler.request_lists().values())
        return (getattr(entry, "req", entry) for entries in lists for entry in entries)

    def _find(self, name: RequestId) -> Any:
        return next((r for r in self._requests() if r.rid == name and not r.finished_output), None)

    def carrier(self) -> Any:
        from sglang.srt.managers.io_struct import AbortReq

        if not self._leads:
            return None
        return AbortReq(rid="\0", abort_message=_CARRIER + json.dumps(self._current()))

    def _current(self) -> dict[str, Any]:
        assert self.order is not None
        names = self.order["fail"]
        names[:] = [n for n in names if n in self.condemned and self._find(n) is self.condemned[n]]
        return self.order

    def confirm(self, received: list[Any]) -> None:
        """SGLang may skip a broadcast, and with it the carrier."""
        if self._leads and any(map(_order_in, received)):
            self.order = None

    def obey(self, inputs: list[Any]) -> list[Any]:
        """On every rank of every stage. Returns the inputs that are SGLang's own."""
        rest = []
        for each in inputs:
            if order := _order_in(each):
                self.carry_out(json.loads(order))
            else:
                rest.append(each)
        return rest

    def confer(self) -> list[dict[str, Any]]:
        """The orders of all ranks. It must be called on each, whatever has failed there."""
        assert self._ranks is not None
        own, self.order = self.order and self._current(), None
        return self._ranks.share(own)

    def carry_out(self, order: dict[str, Any], step: tuple[Any, Any] | None = None) -> None:
        from sglang.srt.managers.io_struct import AbortReq

        self.confers = order.get("confer", self.confers)
        if "scrub" in order:
            self.scrubber.add(order["scrub"])
        for name in order["fail"]:
            if self._leads and step:  # the order may be another rank's
                self._condemn(name)
            abort = AbortReq(rid=name, abort_message=MESSAGE, finished_reason=error().to_json())
            self._scheduler.abort_request(_Exactly(abort))
        if order["recompute"]:
            requests = {each.rid: each for each in self._requests() if not each.finished()}
            for name, namespace in order["recompute"]:
                if name in requests:
                    self.recomputation.suspend(requests[name], namespace, step)
        if order.get("mode") and not self._leads:
            self._recorder.switch(Mode(order["mode"]))
        if self.eviction:
            self.eviction.order = order.get("evict", self.eviction.order)
            self.eviction.mends |= order.get("mend", False)
        if order.get("eager"):
            runner = self._scheduler.tp_worker.model_runner
            for graphs in filter(
                None, (runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner)
            ):
                graphs.can_run_graph = lambda *_, **__: False
        if "retire" in order:
            self._retire(order["retire"])

    def clear_up(self, running_batch: Any, last_batch: Any) -> None:
        """Ahead of the scheduling of a step. Retraction comes first, since it unlocks nodes."""
        if self.recomputation.suspended:
            self.recomputation.retract(running_batch, last_batch)
        if (eviction := self.eviction) and eviction.is_due:
            name = eviction.order or eviction.holders[0].namespace
            if not eviction.carry_out():
                self._retire(f"{name}-{self._scheduler.forward_ct}")
                self._recorder.log.warning("infersan: could not evict, so retired the prefix cache")
        if self.scrubber.turns:
            self.scrubber.turn()

    def _retire(self, namespace: str) -> None:
        self.namespace = namespace
        for request in self._scheduler.waiting_queue:
            self.rehouse(request)

    def rehouse(self, request: Any) -> None:
        """Where KV is loaded, a request may hold cache entries from its arrival on. It then keeps
        its namespace, and a hit on what was retired is a violation of its own."""
        before = getattr(request, "_infersan_epoch", None)
        if before is None or (before != self.namespace and not self._has_loads):
            request._infersan_epoch = self.namespace
            if self.namespace:
                namespaces.move(request, self.namespace)
        if self.eviction:
            self.eviction.divert(request)

    @contextlib.contextmanager
    def withholding(self, requests: list[Any]) -> Iterator[list[Any]]:
        """Leaves out a condemned request until it ends, and then sends an error and no token.

        What it changes on a request is put back, since the other ranks never saw it.
        """
        shown, saved = [], []
        for request in requests:
            if id(self.condemned.get(request.rid)) != id(request):
                shown.append(request)
            elif request.finished():
                del self.condemned[request.rid]
                shown.append(request)
                saved.append((request, [getattr(request, name) for name in _HELD_BACK]))
                _assign(request, [error(), request.send_token_offset, False, False])
        try:
            yield shown
        finally:
            for request, values in saved:
                _assign(request, values)


def _blocks(count: int) -> str:
    return f"{count} block{'' if count == 1 else 's'}"


def _order_in(message: Any) -> str:
    text: str = getattr(message, "abort_message", None) or ""
    return text.removeprefix(_CARRIER) if text.startswith(_CARRIER) else ""


def _assign(request: Any, values: list[Any]) -> None:
    for name, value in zip(_HELD_BACK, values, strict=True):
        setattr(request, name, value)
