"""Hooks on a prefill or a decode server's transfers."""

import weakref
from typing import Any

from infersan.catalog import TRANSFER_RULES
from infersan.events import Origin
from infersan.events.transfers import NewConnector, Polled, Sending
from infersan.ids import shorten
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import table
from infersan.instrument.sglang.transfer import labels
from infersan.instrument.sglang.transfer.completions import Completions, Polls
from infersan.instrument.sglang.transfer.received_sums import ReceivedSums
from infersan.instrument.sglang.transfer.sent_sums import SentSums
from infersan.patches import Call, around, undo

_CONTENT = "transfer.content"


def attach(recorder: Recorder, scheduler: Any, watch: Any) -> None:
    new = NewConnector(watch.link.source, 1, 1, rank=watch.rank.number, leads=watch.leads)
    polls = Polls(weakref.proxy(watch), recorder.declare(new))
    guard = Guard(recorder, "the hook on disaggregation", [*TRANSFER_RULES, "step.progress"])
    recorder.not_covered(["transfer.geometry"], "SGLang's transfers, which carry no manifest")
    summing = Guard(recorder, "the checksums of transfers", [_CONTENT])
    summing.on = _CONTENT in watch.link.rules
    buffers = scheduler.disagg_metadata_buffers
    unknown = "the weights, the media and which adapter a prefill server used"
    reason = unknown if labels.has_room(buffers) else "metadata that is kept on a device"
    recorder.not_covered(["transfer.identity"], reason)
    if scheduler.disaggregation_mode.name == "DECODE":
        completions = Completions(recorder, scheduler, polls)
        _hook_decode(scheduler, completions, guard)
        guard.on_trip.append(lambda: setattr(summing, "on", False))  # it rests on the loads
        summing(ReceivedSums, scheduler, completions, watch.link, summing)
    else:
        summing(SentSums, scheduler, summing)
        recorder.not_covered(["transfer.lease"], "the slots that a prefill server sends from")
        if labels.has_room(buffers):
            label = guard.after(lambda _, req, *__, **___: labels.write(buffers, req))
            table.METADATA.patch(buffers, label)
        sends = _Sends(polls)
        chunk, review = guard.before(sends.on_chunk), guard.before(sends.review)
        table.SENDS.patch(scheduler, _send_kv=chunk, process_disagg_prefill_transfer_queue=review)


def _hook_decode(scheduler: Any, completions: Completions, guard: Guard) -> None:
    waiting, queue = scheduler.disagg_decode_prealloc_queue, scheduler.disagg_decode_transfer_queue
    manager = waiting.kv_manager
    if not hasattr(manager, "apply_prefill_status"):
        completions.recorder.not_covered(TRANSFER_RULES, f"transfers by {type(manager).__name__}")
        return

    has_labels = labels.has_room(queue.metadata_buffers)

    def on_destination(entry: Any, *_: Any, receive_rows: Any = None, **__: Any) -> None:
        """The slots may be published later, once a step in flight has ended."""
        receiver = entry.kv_receiver
        if getattr(receiver, "kv_mgr", None) is manager and hasattr(receiver, "bootstrap_infos"):

            def publishing(pages: Any, *_: Any, **__: Any) -> None:
                undo(once)
                completions.published(entry, pages, receive_rows)

            once = table.KV_RECEIVER.patch(receiver, guard.before(publishing))

    def on_commit(call: Call, entry: Any) -> Any:
        handles = guard(completions.handles, entry)  # committing clears what the engine knows
        if has_labels:
            guard(completions.read_label, queue.metadata_buffers, entry)
        result = call(entry)
        if handles is not None:
            guard(completions.committed, entry, handles)
        return result

    table.ARRIVALS.patch(
        queue,
        _commit_transfer_to_req=around(on_commit),
        move_transferred_with_outcomes=guard.after(lambda *_, **__: completions.review()),
    )
    status, ack = guard.before(completions.on_status), guard.before(completions.on_acknowledgement)
    table.KV_MANAGER.patch(manager, apply_prefill_status=status, note_abort_ack=ack)
    table.DECODE_ROWS.patch(scheduler.req_to_token_pool, guard.before(completions.released))
    table.DESTINATIONS.patch(waiting, guard.before(on_destination))


class _Sends:
    """A send is followed from its last chunk on: until then it goes at the prompt's pace."""

    def __init__(self, polls: Polls) -> None:
        self._polls = polls
        self._new: list[Any] = []
        self._open: dict[str, tuple[Any, Any]] = {}  # a request and its sender

    def on_chunk(self, request: Any, end_idx: int, *_: Any, **__: Any) -> None:
        is_real = hasattr(request.disagg_kv_sender, "num_kv_indices")  # a warm-up's is not
        if is_real and end_idx == len(request.origin_input_ids):
            self._new.append(request)  # the checker does not have this step's slots yet

    def review(self) -> None:
        if not (self._new or self._open):
            return
        for name, (request, sender) in [*self._open.items()]:
            if sender.conclude_state is not None or request.kv.req_pool_idx is None:
                del self._open[name]
                self._polls.send(Polled(self._polls.upcoming, [name]))
        while self._new:
            request = self._new.pop(0)
            if request.rid not in self._open:
                self._open[request.rid] = request, request.disagg_kv_sender
                origin, end = (
                    Origin(shorten(request.rid), None, None),
                    len(request.origin_input_ids),
                )
                self._polls.send(Sending(request.rid, origin, end, None, request.pending_bootstrap))
        self._polls.polled()
