"""Hooks under vLLM's NIXL connector, on the agent: its descriptors and its handles."""

import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from infersan.events import RequestId
from infersan.events.transfers import HandleState, LoadOrder, Wire
from infersan.instrument.hooks import Guard, original
from infersan.instrument.vllm import connectors
from infersan.instrument.vllm.coverage import Coverage, Descriptors
from infersan.monitor.process import Monitor

if TYPE_CHECKING:
    from infersan.instrument.vllm.staging import Arrived

_RULES = ("transfer.order", "transfer.outcome", "transfer.geometry")
_CONVERT = "post_process_device_kv_on_receive"
_STATES: dict[str, HandleState] = {"NIXL_SUCCESS": "unseen", "NIXL_IN_PROG": "open"}


class _List:
    """A prepared list of descriptors: rows of address, length and device, which may go on with a
    stride and a count."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows = np.asarray(rows)
        self._counts = rows[:, 4].astype(np.int64) if rows.shape[1] == 5 else None
        self.length = len(rows) if self._counts is None else int(self._counts.sum())

    def resolve(self, indices: Any) -> tuple[Any, Any]:
        if self._counts is None:
            rows = self._rows[indices].astype(np.int64)
            return rows[:, 0], rows[:, 1]
        firsts = np.cumsum(self._counts) - self._counts
        row = np.searchsorted(firsts, indices, "right") - 1
        addresses, lengths, _, strides, _ = self._rows.astype(np.int64).T
        return addresses[row] + (indices - firsts[row]) * strides[row], lengths[row]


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
        self, monitor: Monitor, connector: Any, orders: Mapping[RequestId, LoadOrder]
    ) -> None:
        self._monitor = monitor
        self._guard = Guard(monitor, "the hook on NIXL's handles", _RULES)
        self._staging_guard = Guard(monitor, "the hook on NIXL's conversions", ["transfer.content"])
        self._orders = orders
        self._loads: dict[int, _Load] = {}
        self._lingering: dict[int, _Load] = {}
        # NIXL's objects take no attributes. A peer's list can be large: only its length is kept.
        self._lists: dict[int, _List] = {}
        self._lengths: dict[int, int] = {}
        self._handles: dict[int, _Handle] = {}
        self._reading: _Load | None = None
        self._coverage: Coverage | None = None
        self._converted = threading.local()  # handshakes prepare their lists on another thread
        self._worker: Any = None
        self._cache: Any = None  # if NIXL writes it directly
        self.is_plain = False  # blocks arrive as they are, in the place where they are read
        for leaf in connectors.leaves(connector):
            label = connectors.label(leaf)
            if label == connectors.NIXL and hasattr(leaf.connector_worker, "_read_blocks_for_req"):
                self._guard(self._attach, leaf.connector_worker)
            else:
                reason = f"what {type(leaf).__name__} really moves: its reports are taken on trust"
                monitor.not_covered(_RULES[:2], reason)

    def registered(self, cache: Any) -> None:
        if worker := self._worker:
            targets = (
                worker.host_xfer_buffers if worker.use_host_buffer else worker.device_kv_caches
            )
            if cache.is_regular:
                self._coverage = self._guard(Coverage, cache, targets)
                self._cache = None if worker.use_host_buffer else weakref.proxy(cache)
            else:
                self._monitor.not_covered(
                    _RULES[1:], "the addresses that NIXL writes in this cache"
                )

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
        agent, guard = worker.nixl_wrapper, self._guard
        read = original(worker, "_read_blocks_for_req")
        check, release = original(agent, "check_xfer_state"), original(agent, "release_xfer_handle")

        def on_read(req_id: str, *args: Any, **kwargs: Any) -> Any:
            order = self._orders.get(req_id) if guard.on else None
            load = self._loads.setdefault(order.serial, _Load(order)) if order else None
            self._reading = load
            try:
                return read(req_id, *args, **kwargs)
            finally:
                self._reading = None
                if load:  # now, while the data is on its way
                    guard(self._assess, order, load)

        def on_check(handle: Any) -> Any:
            state = "ERR"
            try:
                state = check(handle)
                return state
            finally:
                guard(self._told, state, handle)

        def on_release(handle: Any) -> Any:
            ours = self._handles.get(id(handle))
            state = guard(ours.state) if ours else None
            result = release(handle)  # raises if the transfer cannot be cancelled
            if ours and state:
                ours.final = "abandoned" if state == "open" else state
            return result

        worker._read_blocks_for_req = on_read
        agent.check_xfer_state, agent.release_xfer_handle = on_check, on_release
        for name, observer in (
            ("get_xfer_descs", self._converting),
            ("prep_xfer_dlist", self._prepared),
            ("make_prepped_xfer", self._made),
            ("transfer", self._told),
            ("release_dlist_handle", self._dropped),
        ):
            setattr(agent, name, _observed(original(agent, name), guard, observer))
        if self._monitor.settings.deep:
            self._staging_guard(self._follow_conversions, worker)
        self._worker = weakref.proxy(worker)
        permutes = worker.kv_transfer_config.enable_permute_local_kv
        self.is_plain = not (
            worker.use_host_buffer or permutes or worker.backend_name == "CPU_ATTN"
        )

    def _follow_conversions(self, worker: Any) -> None:
        from infersan.instrument.vllm.staging import Arrived  # it needs torch

        convert = original(worker, _CONVERT)

        def count(block_size_ratio: int, *_: Any, **__: Any) -> None:
            for load in self._loads.values() if self._cache and block_size_ratio > 1 else ():
                if load.arrived is None and {handle.final for handle in load.handles} == {"done"}:
                    load.arrived = Arrived(self._cache, load.order, load.pieces, block_size_ratio)

        def on_convert(*args: Any, **kwargs: Any) -> Any:
            self._staging_guard(lambda: count(*args, **kwargs))
            return convert(*args, **kwargs)

        setattr(worker, _CONVERT, on_convert)

    def _converting(self, result: Any, descs: Any, *_: Any, **__: Any) -> None:
        if result is not descs:
            self._converted.last = result, descs

    def _prepared(self, handle: Any, agent_name: str, xfer_list: Any, *_: Any, **__: Any) -> None:
        converted, rows = vars(self._converted).pop("last", (None, None))
        rows = _List(rows if converted is xfer_list else xfer_list)
        if agent_name in ("", "NIXL_INIT_AGENT"):
            self._lists[id(handle)] = rows
        else:
            self._lengths[id(handle)] = rows.length

    def _dropped(self, _: Any, handle: Any) -> None:
        self._lists.pop(id(handle), None)
        self._lengths.pop(id(handle), None)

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
            local, listed = self._lists[id(local_xfer_side)], self._lengths[id(remote_xfer_side)]
            addresses, lengths = local.resolve(np.asarray(local_indices, np.int64))
            sources = np.asarray(remote_indices, np.int64)
            load.pieces.append(Descriptors(addresses, lengths, sources, [listed]))

    def _assess(self, order: LoadOrder, load: _Load) -> None:
        if load.pieces:
            load.wire = self._cover(order, load.pieces)

    def _cover(self, order: LoadOrder, pieces: list[Descriptors]) -> Wire:
        addresses, lengths, sources = (
            np.concatenate([np.zeros(0, np.int64), *(piece[column] for piece in pieces)])
            for column in range(3)
        )
        whole = Descriptors(addresses, lengths, sources, [n for p in pieces for n in p.listed])
        if self._coverage is None:
            return Wire(bytes=int(whole.lengths.sum()))
        return self._coverage.assess(order, whole)

    def _landed(self, order: LoadOrder, load: _Load) -> Wire:
        wire = load.wire if load.pieces else self._cover(order, [])
        worker = self._worker
        wire.handles = load.states()
        if load.arrived:
            wire.lost = self._staging_guard(load.arrived.lost) or {}
        wire.staged = bool(
            worker.use_host_buffer
            or worker.enable_permute_local_kv
            or worker.enable_heterogeneous_attn_post_process
            or len(worker.src_xfer_handles_by_block_size) > 1
        )
        if "open" in wire.handles:
            self._lingering[order.serial] = load
        else:
            self._close(load)
        return wire

    def _close(self, load: _Load) -> None:
        for ours in load.handles:
            del self._handles[id(ours.handle)]


def _observed(call: Any, guard: Guard, observer: Any) -> Any:
    def hook(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        guard(lambda: observer(result, *args, **kwargs))
        return result

    return hook
