"""Defects of disaggregated serving. Each strikes the requests whose id contains its name."""

import os
import time
from pathlib import Path
from typing import Any

from lab.faults import patch

STRUCK = "lab: struck"
OPEN = "open-"

_DISAGGREGATION = "sglang.srt.disaggregation"
_MANAGERS = {
    "nixl": f"{_DISAGGREGATION}.nixl.conn:NixlKVManager",
    "mooncake": f"{_DISAGGREGATION}.mooncake.conn:MooncakeKVManager",
}
_names: dict[int, str] = {}  # of this server's requests, by room


def install() -> None:
    @patch("sglang.srt.managers.scheduler:Scheduler._add_request_to_queue")
    def name_room(wrapped, _, args, kwargs):
        _names[args[0].bootstrap_room] = args[0].rid
        return wrapped(*args, **kwargs)

    _in_prefill()
    _in_decode()


def manager_class() -> str:
    """Of the transport that the pair was started with."""
    return _MANAGERS[os.environ["LAB_TRANSPORT"]]


def strikes(fault: str, room: int) -> bool:
    if fault not in (name := _names.get(room, "")):
        return False
    os.write(2, f"{STRUCK} {fault} {name}\n".encode())
    return True


def _in_prefill() -> None:
    """The last rank's link is the bad one."""
    from sglang.srt.disaggregation.base import KVPoll

    broken: set[int] = set()
    slow: list[_Link] = []

    @patch(f"{manager_class()}._queue_transfer_chunk")
    def link(wrapped, manager, args, kwargs):
        chunk = args[0]
        if chunk.is_last_chunk and manager.attn_tp_rank == manager.attn_tp_size - 1:
            # The worker waits for this event, with the chunk counted as in flight.
            if strikes("held_link", chunk.room):
                chunk.wait_event = _Link(_names[chunk.room], chunk.wait_event)
            elif "slow_wire" in _names.get(chunk.room, ""):
                slow.append(_Link(_names[chunk.room]))
            elif strikes("broken_link", chunk.room):
                chunk.prefill_kv_indices = chunk.prefill_kv_indices[:0]
                broken.add(chunk.room)
        return wrapped(*args, **kwargs)

    @patch(f"{manager_class()}.send_kvcache")
    def wire(wrapped, _, args, kwargs):
        """Unlike a held link, this write is past the point at which an abort can stop it."""
        if not slow:
            return wrapped(*args, **kwargs)
        link = slow.pop()
        os.write(2, f"{STRUCK} slow_wire {link.name}\n".encode())
        link.synchronize()
        return wrapped(*args, **kwargs)

    @patch(f"{_DISAGGREGATION}.common.conn:CommonKVManager.send_kv_status_message")
    def report(wrapped, _, args, kwargs):
        if kwargs["bootstrap_room"] in broken:
            kwargs.update(status=KVPoll.Failed, failure_reason="the link is broken")
        return wrapped(*args, **kwargs)


class _Link:
    def __init__(self, name: str, earlier: Any = None) -> None:
        self.name, self._earlier = name, earlier
        self._sign = Path(os.environ["LAB_LINK"], f"{OPEN}{name}")

    def synchronize(self) -> None:
        if self._earlier is not None:
            self._earlier.synchronize()
        while not self._sign.exists():
            time.sleep(0.01)


def _in_decode() -> None:
    from sglang.srt.disaggregation.base import KVPoll

    @patch(f"{_DISAGGREGATION}.common.conn:CommonKVManager.apply_prefill_status")
    def on_status(wrapped, manager, args, kwargs):
        room = kwargs["bootstrap_room"]
        if strikes("first_report", room):
            manager.required_prefill_response_num_table[room] = 1
        if kwargs["status"] == KVPoll.Failed and strikes("ignored_failure", room):
            kwargs["status"] = KVPoll.Success
        return wrapped(*args, **kwargs)

    @patch(f"{_DISAGGREGATION}.common.conn:CommonKVReceiver.poll")
    def on_poll(wrapped, receiver, args, kwargs):
        room = receiver.bootstrap_room
        # Luck has it that the transfer is over whenever the receiver would not have looked.
        if receiver.kv_mgr.check_status(room) == KVPoll.Success and strikes("won_race", room):
            return KVPoll.Success
        return wrapped(*args, **kwargs)

    @patch(f"{_DISAGGREGATION}.decode:DecodeTransferQueue._defer_release")
    def on_abort(wrapped, queue, args, kwargs):
        entry: Any = args[0]
        if strikes("freed_destination", entry.req.bootstrap_room):
            return queue._do_release(entry, entry.metadata_buffer_index)
        return wrapped(*args, **kwargs)
