"""Containment in SGLang, where each rank has a scheduler and all must decide alike.

Only a replica's first rank talks to clients, so it alone withholds a request's output, which
changes nothing that is scheduled. What does change the schedule rides SGLang's broadcast of new
requests, and so every rank acts on it between the same two steps.
"""

import contextlib
import json
from collections.abc import Collection, Iterator
from http import HTTPStatus
from typing import Any

import wrapt

from infersan.events import BlockId, RequestId
from infersan.events.actions import Retry
from infersan.instrument.recorder import Recorder
from infersan.settings import Mode

MESSAGE = "infersan stopped this request: its answer would have been computed from corrupt data"
# Begins the message of the abort that carries an order. A client cannot choose such a message.
_CARRIER = "infersan-order:"
_HELD_BACK = ("finished_reason", "finished_len", "return_logprob", "return_hidden_states")


class _Exactly(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """SGLang's own abort also ends every request whose id begins with the given one."""

    def matches(self, rid: str) -> bool:
        return bool(rid == self.rid)


class SchedulerActions:
    """Implements `events.actions.Actions`. `scheduler` is a weak proxy."""

    def __init__(self, scheduler: Any, recorder: Recorder, *, leads: bool, has_loads: bool) -> None:
        self._recorder, self._mode = recorder, ""
        self.condemned: dict[RequestId, Any] = {}  # until their clients have the error
        self.order: dict[str, Any] | None = None  # until the broadcast has brought it back
        self.namespace = ""
        self.tracks_slots = True  # or nobody knows which slots a fault has touched
        self._scheduler = scheduler
        self._leads = leads
        self._has_loads = has_loads
        self._epoch = 0
        self.streaming: Collection[Any] = ()  # they may have finished, and still be withheld

    def open_requests(self) -> set[RequestId]:
        return {request.rid for request in self._requests() if not request.finished_output}

    def fail(self, request: RequestId) -> None:
        found = self._find(request) if self._leads else None
        if found and self.condemned.get(request) is not found:
            # Some ways of ending a request pass the output stream by.
            queued = {id(each) for each in self._requests()}
            self.condemned = {n: each for n, each in self.condemned.items() if id(each) in queued}
            self.condemned[request] = found
            self._pending()["fail"].append(request)

    def evict(self, blocks: Collection[BlockId]) -> str:
        """The radix tree cannot drop a node that is in use. Later requests get a namespace of
        their own in it instead, and the old entries age out."""
        is_suspect = bool(blocks) or not self.tracks_slots
        if self._leads and is_suspect:
            self._pending()["retire"] = True
        return "retired the prefix cache" if is_suspect else ""

    def holds(self, request: RequestId, blocks: set[BlockId]) -> bool:
        return False

    def recompute(self, retries: list[Retry]) -> Collection[RequestId]:
        return [retry.request for retry in retries]

    def discard_load(self, request: RequestId) -> bool:
        return False

    def scrub(self, blocks: Collection[BlockId]) -> bool:
        return False

    def mend_pool(self) -> None: ...

    def avoid_graphs(self, requests: list[RequestId] | None) -> None: ...

    def count_as_loaded(self, request: RequestId, start: int, end: int) -> None: ...

    def pin(self, blocks: Collection[BlockId]) -> None: ...

    def unpin(self, blocks: Collection[BlockId]) -> None: ...

    def spread(self, mode: str) -> None:
        """The mode that an operator has given the first rank."""
        if self._leads and mode != self._mode:
            self._mode = self._pending()["mode"] = mode

    def _pending(self) -> dict[str, Any]:
        self.order = self.order or {"fail": [], "retire": False}
        return self.order

    def _requests(self) -> Iterator[Any]:
        lists = (self.streaming, *self._scheduler.request_lists().values())
        return (getattr(entry, "req", entry) for entries in lists for entry in entries)

    def _find(self, name: RequestId) -> Any:
        return next((r for r in self._requests() if r.rid == name and not r.finished_output), None)

    def carrier(self) -> Any:
        from sglang.srt.managers.io_struct import AbortReq

        assert self.order is not None
        names = self.order["fail"]
        names[:] = [n for n in names if n in self.condemned and self._find(n) is self.condemned[n]]
        return AbortReq(rid="\0", abort_message=_CARRIER + json.dumps(self.order))

    def confirm(self, received: list[Any]) -> None:
        """SGLang may skip a broadcast, and with it the carrier."""
        if any(map(_order_in, received)):
            self.order = None

    def obey(self, inputs: list[Any]) -> list[Any]:
        """On every rank of every stage. Returns the inputs that are SGLang's own."""
        rest = []
        for each in inputs:
            if order := _order_in(each):
                self._carry_out(json.loads(order))
            else:
                rest.append(each)
        return rest

    def _carry_out(self, order: dict[str, Any]) -> None:
        from sglang.srt.managers.io_struct import AbortReq

        for name in order["fail"]:
            abort = AbortReq(rid=name, abort_message=MESSAGE, finished_reason=_error().to_json())
            self._scheduler.abort_request(_Exactly(abort))
        if order.get("mode") and not self._leads:
            self._recorder.switch(Mode(order["mode"]))
        if order["retire"]:
            self._epoch += 1
            self.namespace = f"|infersan-{self._epoch}"
            for request in self._scheduler.waiting_queue:
                self.rehouse(request)

    def rehouse(self, request: Any) -> None:
        """Where KV is loaded, a request may hold cache entries from its arrival on. It then keeps
        its namespace, and a hit on what was retired is a violation of its own."""
        before = getattr(request, "_infersan_epoch", None)
        if before is None or (before != self._epoch and not self._has_loads):
            request._infersan_epoch = self._epoch
            if self.namespace:
                request.extra_key = (request.extra_key or "") + self.namespace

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
                _assign(request, [_error(), request.send_token_offset, False, False])
        try:
            yield shown
        finally:
            for request, values in saved:
                _assign(request, values)


def _order_in(message: Any) -> str:
    text: str = getattr(message, "abort_message", None) or ""
    return text.removeprefix(_CARRIER) if text.startswith(_CARRIER) else ""


def _assign(request: Any, values: list[Any]) -> None:
    for name, value in zip(_HELD_BACK, values, strict=True):
        setattr(request, name, value)


def _error() -> Any:
    from sglang.srt.managers.req_types import FINISH_ABORT

    return FINISH_ABORT(MESSAGE, HTTPStatus.INTERNAL_SERVER_ERROR)
