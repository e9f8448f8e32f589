"""What a decode rank has really heard from the prefill ranks that write into its cache."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from infersan.events.transfers import HandleState, Polled, Progressed, Published
from infersan.instrument.recorder import Recorder

_FAILED, _SUCCESS = 0, 4  # of KVPoll
_LONGEST_PEER = 120
_POLL_SECONDS = 0.02


class Polls:
    """Tells the checker of a rank's transfers. SGLang's loop spins, so not of every turn."""

    def __init__(self, watch: Any, source: int) -> None:
        self._watch, self._source = watch, source
        self._next = 0.0

    @property
    def upcoming(self) -> int:
        return int(self._watch.launched + 1)

    def send(self, event: object) -> None:
        self._watch.link.send_urgent(self._source, event)
        self._next = 0

    def polled(self) -> None:
        """After news, a request may be about to run, and so `contain` waits for the verdict."""
        link, now = self._watch.link, time.monotonic()
        if link.waits and not self._next:
            link.gate(Polled(self.upcoming), self._source)
        elif now > self._next:
            link.channel.send(self._source, Polled(self.upcoming))
        else:
            return
        self._next = now + _POLL_SECONDS


@dataclass(eq=False)
class _Receipt:
    """To the rules, each prefill rank's part of a load is one handle."""

    serial: int
    has_blocks: bool
    receiver: Any
    writers: int
    # These two are by prefill rank, and filled by SGLang's listening thread.
    reports: dict[int, HandleState] = field(default_factory=dict)
    drained: set[int] = field(default_factory=set)  # it writes no more, after an abort
    has_landed: bool = False
    is_moving: bool = False  # it landed with a handle open
    released: float = 0.0  # when

    def handles(self) -> list[HandleState]:
        states: dict[int, HandleState] = dict.fromkeys(self.drained.copy(), "abandoned")
        heard = [*(states | self.reports).values()]
        silent: list[HandleState] = ["open"]
        return heard + silent * (self.writers - len(heard))


class Completions:
    def __init__(self, monitor: Recorder, scheduler: Any, polls: Polls) -> None:
        self.monitor = monitor
        self._polls, self._serials = polls, itertools.count(1)
        self._manager = manager = scheduler.disagg_decode_prealloc_queue.kv_manager
        self._caches = not scheduler.tree_cache.disable
        self._rooms: dict[int, _Receipt] = {}  # while a prefill rank may still write
        self._holders: dict[Any, _Receipt] = {}  # by request, while it has its slots
        self._has_news = False
        # Elsewhere the ids that a peer gets are not those of the pool, or move.
        self._knows_pages = not (scheduler.enable_hisparse or scheduler.enable_unified_memory)
        if not self._knows_pages:
            monitor.not_covered(["transfer.lease"], "loads under HiSparse or unified memory")
        self._hears_drains = getattr(manager, "enable_deferred_decode_kv_release", False)
        if not self._hears_drains:
            reason = "the next user of an aborted load's slots, where SGLang frees them at once"
            monitor.not_covered(["transfer.lease"], reason)
        reason = "what a transport really moves: a prefill rank's report is taken on trust"
        monitor.not_covered(["transfer.order", "transfer.outcome"], reason)

    def published(self, entry: Any, pages: Any, rows: tuple[int, int] | None) -> None:
        request, receiver = entry.req, entry.kv_receiver
        if receiver.bootstrap_infos is None:  # nobody is told
            return
        if rows is None:
            self.monitor.not_covered(["transfer.lease"], "loads into host memory")
        blocks = pages.tolist() if rows and self._knows_pages else []
        start, end = rows or (0, len(request.origin_input_ids))
        peer = receiver.bootstrap_addr[:_LONGEST_PEER].encode(errors="replace").decode()
        if earlier := self._rooms.get(receiver.bootstrap_room):
            self._give_up(earlier)  # their reports cannot be told apart
        serial = next(self._serials)
        self._polls.send(Published(serial, request.rid, peer, start, end, blocks))
        # Those that get the addresses, not the number that the engine waits for.
        writers = sum(not info["is_dummy"] for info in receiver.bootstrap_infos)
        receipt = _Receipt(serial, bool(blocks), receiver, writers)
        self._rooms[receiver.bootstrap_room] = self._holders[request] = receipt

    def on_status(self, *, bootstrap_room: int, status: int, prefill_rank: int, **_: Any) -> None:
        """On the listening thread, before the engine hears it."""
        receipt = self._rooms.get(bootstrap_room)
        if receipt and status == _FAILED:
            receipt.reports.setdefault(prefill_rank, "failed")
        elif receipt and status == _SUCCESS:
            is_late = self._manager.request_status.get(bootstrap_room) == _SUCCESS
            receipt.reports.setdefault(prefill_rank, "unseen" if is_late else "done")

    def on_acknowledgement(self, bootstrap_room: int, prefill_rank: int, *_: Any) -> None:
        if receipt := self._rooms.get(bootstrap_room):
            receipt.drained.add(prefill_rank)

    def handles(self, entry: Any) -> list[HandleState] | None:
        """As the queue is about to commit the request."""
        if (receipt := self._holders.get(entry.req)) is None:
            return None
        if receipt.receiver.conclude_state == _SUCCESS:
            return receipt.handles()
        return ["unseen" if state == "done" else state for state in receipt.handles()]

    def committed(self, entry: Any, handles: list[HandleState]) -> None:
        receipt = self._holders[entry.req]
        # SGLang refuses a commit for which the first token has not come.
        is_refused = entry.req.finished()
        self._land(receipt, handles, failed=is_refused)
        if not is_refused:
            self._polls.send(Progressed(receipt.serial, "committed", is_cached=self._caches))
        self._act()

    def released(self, request: Any) -> None:
        if (receipt := self._holders.pop(request, None)) is None:
            return
        receipt.released, self._has_news = time.monotonic(), True
        self._land(receipt, receipt.handles(), failed=True)
        if not (self._hears_drains and receipt.has_blocks):
            self._polls.send(Progressed(receipt.serial, "abandoned"))
            self._give_up(receipt)
        self._follow(receipt)
        self._polls.send(Progressed(receipt.serial, "released"))

    def review(self) -> None:
        """In each turn of the scheduler's loop."""
        if self._rooms or self._has_news:
            for receipt in [*self._rooms.values()]:
                self._follow(receipt)
            self._act()

    def _follow(self, receipt: _Receipt) -> None:
        if not receipt.has_landed:
            concluded = receipt.receiver.conclude_state
            if concluded is None:
                return
            # A success that is not one does no harm unless the queue commits it.
            handles = receipt.handles()
            if concluded == _FAILED or {*handles} == {"done"}:
                self._land(receipt, handles, failed=concluded == _FAILED)
            else:
                return
        is_dead = receipt.is_moving and (
            receipt.receiver.bootstrap_addr not in self._manager.prefill_info_table
        )
        limit = self.monitor.settings.stall_seconds
        is_lost = receipt.released and time.monotonic() - receipt.released > limit
        if is_dead or is_lost or "open" not in receipt.handles():
            self._give_up(receipt)

    def _land(self, receipt: _Receipt, handles: list[HandleState], *, failed: bool) -> None:
        if not receipt.has_landed:
            receipt.has_landed, receipt.is_moving = True, "open" in handles
            self._polls.send(Progressed(receipt.serial, "failed" if failed else "landed", handles))

    def _give_up(self, receipt: _Receipt) -> None:
        """Nothing more is expected of its prefill ranks."""
        self._land(receipt, [], failed=True)
        receipt.is_moving = False
        self._polls.send(Progressed(receipt.serial, "settled"))
        if self._rooms.get(room := receipt.receiver.bootstrap_room) is receipt:
            del self._rooms[room]

    def _act(self) -> None:
        self._has_news = False
        self._polls.polled()
