"""A prefill rank's half of `transfer.content`: it sums what it sends."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from infersan.instrument.hooks import Guard
from infersan.instrument.sglang import table
from infersan.instrument.sglang.transfer import digests
from infersan.instrument.sglang.transfer.request_sums import RequestSums
from infersan.instrument.sglang.worker.host_copies import HostCopy


class SentSums:
    """Sums all that a request sends as its last chunk is queued, by when its forwards have ended.

    SGLang holds the slots until the transfer is over, and that waits for the sums. So they need no
    place in the scheduler's stream, where its next read of page ids would wait for them.
    """

    def __init__(self, scheduler: Any, guard: Guard) -> None:
        buffers = scheduler.disagg_metadata_buffers
        self._guard, self._padding = guard, digests.Padding(buffers)
        self._sums = RequestSums(scheduler)
        self._device = torch.get_device_module(scheduler.req_to_token_pool.req_to_token.device)
        self._stream = self._device.Stream(priority=-1)  # or a running forward would starve it
        guard.on_trip.append(partial(self._padding.erase, slice(None)))
        table.METADATA.patch(buffers, guard.after(self._on_last_chunk))

    def _on_last_chunk(self, _: None, req: Any, *__: Any, **___: Any) -> None:
        sender, row = req.disagg_kv_sender, req.metadata_buffer_index
        self._padding.erase(row)
        if not hasattr(sender, "num_kv_indices"):  # a warm-up's
            return
        positions = range(req.disagg_decode_prefix_len, len(req.origin_input_ids))
        self._stream.wait_stream(self._device.current_stream())
        with self._device.stream(self._stream):
            copy = self._sums.start(req.kv.req_pool_idx, positions)
        earlier, room = sender._next_send_wait_event, req.bootstrap_room

        def synchronize() -> None:
            """SGLang's transfer thread calls this before it sends the chunk and its metadata."""
            if earlier is not None:
                earlier.synchronize()
            self._guard(self._write, copy, row, room, positions.stop)

        sender._next_send_wait_event = SimpleNamespace(synchronize=synchronize)

    def _write(self, copy: HostCopy, row: int, room: int, length: int) -> None:
        copy.wait()
        self._padding.write(row, room, digests.of(self._sums.layout, length, self._sums.read(copy)))
