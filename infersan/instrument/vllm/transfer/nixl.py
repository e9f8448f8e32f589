"""Hooks under vLLM's NIXL connector, on the agent: its descriptors and its handles."""

import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from infersan.catalog import TRANSFER_RULES
from infersan.events import RequestId
from infersan.events.transfers import HandleState, LoadOrder, Wire
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.instrument.vllm.transfer import connectors
from infersan.instrument.vllm.transfer.addresses import Coverage
from infersan.instrument.vllm.transfer.descriptors import DescriptorList, Descriptors, Peer, regions
from infersan.patches import Call, around

if TYPE_CHECKING:
    from infersan.instrument.vllm.transfer.staging import Arrived

_RULES = [rule for rule in TRANSFER_RULES if rule != "transfer.identity"]
_BY_ADDRESS = ("transfer.lease", "transfer.outcome", "transfer.geometry")
_STATES: dict[str, HandleState] = {"NIXL_SUCCESS": "unseen", "NIXL_IN_PROG": "open"}


@dataclass
class _Handle:
    handle: Any
    seen: str = ""  # the last state that the engine was told
    final: HandleState | None = None  # when it was released

    def state(self) -> HandleState:
        """Asked of NIXL's own binding, below anything that may have been put around it."""
        if self.final or self.seen == "ERR":
            return self.final or "failed"
        handle, seen_done = self.handle, self.seen == "DONE"
        if handle._released:  # behind the agent's back; it must not be touched again
            return "done" if seen_done else "abandoned"
        ask, number = handle._agent.getXferStatus, handle._handle
        try:
            state = _STATES.get(ask(number).name, "failed")
        except Exception as error:  # NIXL raises for most states
            if seen_done and "Disconnect" in type(error).__name__:
                return "done"
            return "abandoned" if "NotPosted" in type(error).__name__ else "failed"
        return "done" if state == "unseen" and seen_done else state


@dataclass
class _Load:
    order: LoadOrder
    handles: list[_Handle] = field(default_factory=list)
    pieces: list[Descriptors] = field(default_factory=list)
    wire: Wire = field(default_factory=Wire)
    arrived: "Arrived | None" = None  # before the connector converted it

    def states(self) -> list[HandleState]:
        return [handle.state() for handle in self.handles]


class NixlWatch:
    """Does nothing if there is no NIXL among the connectors. `orders` is kept by the caller."""

    def __init__(
        self, recorder: Recorder, connector: Any, orders: Mapping[RequestId, LoadOrder]
    ) -> None:
        self._recorder = recorder
        self._guard = Guard(recorder, "the hook on NIXL's handles", _RULES)
        self._staging_guard = Guard(
            recorder, "the hook on NIXL's conversions", ["transfer.content"]
        )
        self._orders = orders
        self._loads: dict[int, _Load] = {}
        self._lingering: dict[int, _Load] = {}
        # By id, as NIXL's objects take no attributes.
        self._lists: dict[int, tuple[DescriptorList, Peer | None]] = {}
        self._handles: dict[int, _Handle] = {}
        self._reading: _Load | None = None
        self._coverage: Coverage | None = None
        self._handshake = threading.local()  # they prepare their lists on another thread
        self._worker: Any = None
        self._cache: Any = None  # if NIXL writes it directly
        self.registered = partial(self._guard, self._registered)
        self.is_plain = False  # blocks arrive as they are, in the place where they are read
        for leaf in connectors.leaves(connector):
            label = connectors.label(leaf)
            if label == connectors.NIXL and hasattr(leaf.connector_worker, "_read_blocks_for_req"):
                self._guard(self._attach, leaf.connector_worker)
            else:
                reason = f"what {type(leaf).__name__} really moves: its reports are taken on trust"
                recorder.not_covered(["transfer.order", *_BY_ADDRESS], reason)

    def _registered(self, cache: Any) -> None:
        if worker := self._worker:
            targets = (
                worker.host_xfer_buffers if worker.use_host_buffer else worker.device_kv_caches
            )
            if cache.is_regular:
                self._coverage = Coverage(self._recorder, cache, targets)
                self._cache = None if worker.use_host_buffer else weakref.proxy(cache)
            else:
                reason = "the addresses that NIXL writes in this cache"
                self._recorder.not_covered(_BY_ADDRESS, reason)

    def landed(self, order: LoadOrder) -> Wire | None:
        load = self._loads.pop(order.serial, None)
        wire: Wire | None = self._guard(self._landed, order, load) if load else None
        return wire

    def settled(self) -> list[int]:
        """Loads that were reported with a handle open, and have none now."""
        if not self._lingering:
            return []
        over = [
            serial
            for serial, load in self._lingering.items()
            if "open" not in (self._guard(load.states) or ())
        ]
        for serial in over:
            self._close(self._lingering.pop(serial))
        return over

    def _attach(self, worker: Any) -> None:
        read, meet = around(self._on_read), around(self._on_meet)
        table.NIXL_READS.patch(worker, _read_blocks_for_req=read, add_remote_agent=meet)
        # From 0.36 a restored checkpoint gets a new agent, and may have had none.
        renews = table.NIXL_RESTORE.patch(worker, self._guard.after(self._watch))
        if hasattr(worker, "nixl_wrapper") or not renews:
            self._watch(worker.nixl_wrapper)
        if self._recorder.settings.deep:
            guard = self._staging_guard
            guard(table.NIXL_CONVERSION.patch, worker, guard.before(self._joining))
        self._worker = weakref.proxy(worker)
        permutes = worker.kv_transfer_config.enable_permute_local_kv
        self.is_plain = not (
            worker.use_host_buffer or permutes or worker.backend_name == "CPU_ATTN"
        )

    def _on_read(self, call: Call, /, req_id: str, *args: Any, **kwargs: Any) -> Any:
        order = self._orders.get(req_id) if self._guard.on else None
        self._reading = load = self._loads.setdefault(order.serial, _Load(order)) if order else None
        try:
            return call(req_id, *args, **kwargs)
        finally:
            self._reading = None
            if load:  # now, while the data is on its way
                self._guard(self._assess, load)

    def _on_meet(self, call: Call, /, nixl_agent_meta: Any, *args: Any, **kwargs: Any) -> Any:
        self._handshake.peer = self._guard(self._peer, nixl_agent_meta)  # vLLM goes on to edit it
        try:
            return call(nixl_agent_meta, *args, **kwargs)
        finally:
            self._handshake.peer = None

    def _watch(self, agent: Any, *_: Any, **__: Any) -> None:
        after = self._guard.after
        table.NIXL_AGENT.patch(
            agent,
            check_xfer_state=around(self._on_check),
            release_xfer_handle=around(self._on_release),
            get_xfer_descs=after(self._converting),
            prep_xfer_dlist=after(self._prepared),
            make_prepped_xfer=after(self._made),
            transfer=after(self._told),
            release_dlist_handle=after(self._dropped),
        )

    def _on_check(self, call: Call, handle: Any) -> Any:
        state = "ERR"
        try:
            state = call(handle)
            return state
        finally:
            self._guard(self._told, state, handle)

    def _on_release(self, call: Call, handle: Any) -> Any:
        ours = self._handles.get(id(handle))
        state = self._guard(ours.state) if ours else None
        result = call(handle)  # raises if the transfer cannot be cancelled
        if ours and state:
            ours.final = "abandoned" if state == "open" else state
        return result

    def _joining(self, block_size_ratio: int, *_: Any, **__: Any) -> None:
        from infersan.instrument.vllm.transfer.staging import Arrived  # it needs torch

        for load in self._loads.values() if self._cache and block_size_ratio > 1 else ():
            if load.arrived is None and {handle.final for handle in load.handles} == {"done"}:
                load.arrived = Arrived(self._cache, load.order, load.pieces, block_size_ratio)

    def _peer(self, handshake: Any) -> Peer:
        is_converted = handshake.block_size != self._worker.block_size
        if self._coverage is None:
            return Peer({}, [], is_converted)
        return self._coverage.peer(regions(handshake), is_converted=is_converted)

    def _converting(self, result: Any, descs: Any, *_: Any, **__: Any) -> None:
        if result is not descs:
            self._handshake.last = result, descs

    def _prepared(self, handle: Any, agent_name: str, xfer_list: Any, *_: Any, **__: Any) -> None:
        converted, rows = vars(self._handshake).pop("last", (None, None))
        listed = DescriptorList(rows if converted is xfer_list else xfer_list)
        self._lists[id(handle)] = listed, getattr(self._handshake, "peer", None)

    def _dropped(self, _: Any, handle: Any) -> None:
        self._lists.pop(id(handle), None)

    def _told(self, state: str, handle: Any, *_: Any, **__: Any) -> None:
        if ours := self._handles.get(id(handle)):
            ours.seen = state

    def _made(
        self,
        handle: Any,
        operation: str,
        local_xfer_side: Any,
        local_indices: Any,
        remote_xfer_side: Any,
        remote_indices: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        if load := self._reading:
            self._handles[id(handle)] = ours = _Handle(handle)
            load.handles.append(ours)
            local = self._lists[id(local_xfer_side)][0]
            remote, peer = self._lists[id(remote_xfer_side)]
            sources = remote.resolve(remote_indices)[0]
            load.pieces.append(Descriptors(*local.resolve(local_indices), sources, peer))

    def _assess(self, load: _Load) -> None:
        if self._coverage:
            load.wire = self._coverage.assess(load.order, load.pieces)
        else:
            load.wire.bytes = sum(int(piece.lengths.sum()) for piece in load.pieces)

    def _landed(self, order: LoadOrder, load: _Load) -> Wire:
        wire, worker = load.wire, self._worker
        wire.handles = load.states()
        if load.arrived:
            wire.lost = self._staging_guard(load.arrived.lost) or {}
        wire.staged = bool(
            worker.use_host_buffer
            or worker.enable_permute_local_kv
            or worker.enable_heterogeneous_attn_post_process
            or any(piece.peer and piece.peer.is_converted for piece in load.pieces)
        )
        if "open" in wire.handles:
            self._lingering[order.serial] = load
        else:
            self._close(load)
        return wire

    def _close(self, load: _Load) -> None:
        for ours in load.handles:
            del self._handles[id(ours.handle)]
