"""Transfers that report success and bring other bytes.

Each fault strikes the last rank's part of the requests whose id contains its name. They need
`transfers.install`, and one request at a time.
"""

import ctypes
import os
from typing import Any

import numpy as np

from lab.faults import patch
from lab.sglang.faults.transfers import manager_class, strikes

_COMMON = "sglang.srt.disaggregation.common.conn"


def install() -> None:
    _in_prefill()
    _in_decode()


def _is_last_rank(manager: Any) -> bool:
    return bool(manager.attn_tp_rank == manager.attn_tp_size - 1)


def _in_prefill() -> None:
    earlier: list[int] = []  # the first page of the last request's last chunk
    short: list[int] = []  # how many pages the next write leaves off its end

    @patch(f"{manager_class()}._queue_transfer_chunk")
    def queue(wrapped, manager, args, kwargs):
        chunk = args[0]
        if chunk.is_last_chunk and _is_last_rank(manager):
            pages = chunk.prefill_kv_indices = np.asarray(chunk.prefill_kv_indices).copy()
            own = pages[:1].tolist()
            if strikes("swapped_pages", chunk.room):
                pages[:2] = pages[1], pages[0]
            elif strikes("foreign_page", chunk.room):
                pages[0] = earlier[0]
            elif strikes("unsent_layer", chunk.room):
                short.append(len(pages))
            elif strikes("unsent_side_buffer", chunk.room):
                chunk.state_indices = None
            earlier[:] = own
        return wrapped(*args, **kwargs)

    @patch("sglang.srt.disaggregation.nixl.transport:NixlTransport.write_prepared")
    def write(wrapped, _, args, kwargs):
        """Its indices go buffer by buffer, so the last ones are the last layer's."""
        if short:
            count = short.pop()
            kwargs |= {name: kwargs[name][:-count] for name in ("src_indices", "dst_indices")}
        return wrapped(*args, **kwargs)

    @patch("sglang.srt.disaggregation.mooncake.transport:MooncakeTransport.write_all")
    def write_all(wrapped, _, args, kwargs):
        """It has a copy for each buffer."""
        if short and short.pop():
            return wrapped(args[0], args[1][:-1])
        return wrapped(*args, **kwargs)


def _in_decode() -> None:
    from sglang.srt.disaggregation.base import KVPoll

    destinations: dict[int, tuple[Any, Any]] = {}  # pages and side buffers' rows, by room

    @patch(f"{_COMMON}:CommonKVReceiver.send_metadata")
    def publish(wrapped, receiver, args, kwargs):
        destinations[receiver.bootstrap_room] = args[0], args[2]
        return wrapped(*args, **kwargs)

    @patch(f"{_COMMON}:CommonKVManager.apply_prefill_status")
    def on_status(wrapped, manager, args, kwargs):
        room, cache = kwargs["bootstrap_room"], manager.kv_args
        if kwargs["status"] == KVPoll.Success and _is_last_rank(manager):
            pages, rows = destinations.pop(room, (None, None))
            if strikes("flipped_bit", room):
                _flip(cache.kv_data_ptrs[0], cache.kv_item_lens[0], pages)
            elif strikes("flipped_side_bit", room):
                _flip(cache.state_data_ptrs[0][0], cache.state_item_lens[0][0], rows[0])
        return wrapped(*args, **kwargs)


def _flip(address: int, row_bytes: int, rows: Any) -> None:
    """The lowest bit of the last row's first number, which no answer would show."""
    ctypes.c_uint8.from_address(address + int(np.ravel(rows)[-1]) * row_bytes).value ^= 1


def busy_device() -> None:
    """No defect: checksums take a few turns of the scheduler's loop to come back, as on a GPU."""

    @patch("infersan.instrument.sglang.transfer.request_sums:RequestSums.start")
    def start(wrapped, _, args, kwargs):
        return _Late(wrapped(*args, **kwargs))


class _Late:
    def __init__(self, copy: Any) -> None:
        self._copy, self._looks_left = copy, 4

    def is_ready(self) -> bool:
        self._looks_left -= 1
        return self._looks_left <= 0

    def wait(self) -> None:
        self._looks_left = 0

    def open(self) -> Any:
        assert self._looks_left <= 0
        return self._copy.open()


def broken_sums() -> None:
    """A defect of infersan's own, in a server that has `LAB_BROKEN_SUMS`."""

    @patch("infersan.instrument.sglang.transfer.request_sums:RequestSums.read")
    def read(wrapped, _, args, kwargs):
        if os.environ.get("LAB_BROKEN_SUMS"):
            raise RuntimeError("lab: broken sums")
        return wrapped(*args, **kwargs)
