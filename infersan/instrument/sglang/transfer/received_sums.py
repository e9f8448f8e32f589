"""A decode rank's half of `transfer.content`: it sums what has arrived, and compares."""

import sys
import weakref
from typing import Any, NamedTuple

from infersan.events.transfers import Summed
from infersan.instrument.hooks import Guard
from infersan.instrument.links import SchedulerLink
from infersan.instrument.sglang import table
from infersan.instrument.sglang.scheduler.recomputation import MESSAGE
from infersan.instrument.sglang.transfer import digests
from infersan.instrument.sglang.transfer.completions import Completions, Load
from infersan.instrument.sglang.transfer.request_sums import RequestSums
from infersan.instrument.sglang.worker.host_copies import HostCopy


class _Summing(NamedTuple):
    request: Any
    theirs: digests.Digest
    copy: HostCopy


class ReceivedSums:
    """Sums a load once it has landed, on the scheduler's stream, for which the next forward waits.

    The ranks commit a load only when the least of their polls is a success. So where the mode waits
    for verdicts, a rank keeps a load back by its own poll, and under `contain` fails a damaged one
    for all ranks, before it is cached or read.
    """

    def __init__(
        self, scheduler: Any, completions: Completions, link: SchedulerLink, guard: Guard
    ) -> None:
        from sglang.srt.disaggregation.base import KVPoll

        self._completions, self._link, self._states = completions, link, KVPoll
        self._padding = digests.Padding(scheduler.disagg_metadata_buffers)
        self._sums = RequestSums(scheduler)
        self._summing: dict[Load, _Summing] = {}
        self._seen: weakref.WeakSet[Load] = weakref.WeakSet()
        gate = table.METADATA_GATE
        gate.patch(sys.modules[gate.owner], guard.after(self._on_polls))
        review, queue = guard.before(self._review), scheduler.disagg_decode_transfer_queue
        table.ARRIVALS.patch(queue, move_transferred_with_outcomes=review)
        # A step's tokens are about to leave, and its forward has waited for the sums.
        table.STREAMER.patch(type(scheduler.output_streamer), review)

    def _on_polls(self, _: None, polls: list[int], decode_reqs: Any, *__: Any, **___: Any) -> None:
        states, link = self._states, self._link
        for at, entry in enumerate(decode_reqs):
            if polls[at] != states.Success or not (load := self._completions.load_of(entry.req)):
                continue
            if load not in self._seen:
                self._start(load, entry)
            if load in self._summing and self._compare(load, may_refuse=link.contains):
                load.receiver.kv_mgr.record_failure(load.receiver.bootstrap_room, MESSAGE)
                polls[at] = int(states.Failed)
            elif load in self._summing and link.waits:
                polls[at] = int(states.Transferring)

    def _start(self, load: Load, entry: Any) -> None:
        self._seen.add(load)
        req = entry.req
        if {*load.handles()} != {"done"}:  # the rules on a load's order and outcome say more
            return
        theirs = self._padding.read(entry.metadata_buffer_index, req.bootstrap_room)
        if load.positions is None:
            gap = "loads into host memory"
        elif theirs is None:
            gap = "loads that came with no checksums"
        elif theirs.layout != self._sums.layout:
            gap = "loads from a server with another tensor-parallel size or layout of the cache"
        elif theirs.length != load.positions.stop:
            gap = "loads that were computed for a prompt of another length"
        else:
            copy = self._sums.start(req.kv.req_pool_idx, load.positions)
            self._summing[load] = _Summing(req, theirs, copy)
            return
        self._completions.recorder.not_covered(["transfer.content"], gap)

    def _review(self, *_: Any, **__: Any) -> None:
        for load, summing in [*self._summing.items()]:
            if self._completions.load_of(summing.request) is not load:
                del self._summing[load]  # its slots may have been another's by then
            elif load.is_committed:
                self._compare(load, may_refuse=False)

    def _compare(self, load: Load, *, may_refuse: bool) -> bool:
        """If the sums are back. Returns whether the load is to be failed."""
        _, theirs, copy = self._summing[load]
        if not copy.is_ready():
            return False
        del self._summing[load]
        polls, names = self._completions.polls, self._sums.parts
        ours = digests.of(theirs.layout, theirs.length, self._sums.read(copy))
        differences = digests.differences(ours, theirs, names)
        is_refused = may_refuse and bool(differences)
        polls.send(Summed(load.serial, differences, len(names), is_refused))
        if differences:
            polls.polled()
        return is_refused
