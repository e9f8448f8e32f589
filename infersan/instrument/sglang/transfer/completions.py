"""What a decode rank has really heard from the prefill ranks that write into its cache."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from infersan.events.transfers import HandleState, Labelled, Polled, Progressed, Published
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang.transfer import labels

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
        """After a change, a request may be about to run, so `contain` waits for the checker."""
        link, now = self._watch.link, time.monotonic()
        if link.waits and not self._next:
            link.gate(Polled(self.upcoming), self._source)
        elif now > self._next:
            link.channel.send(self._source, Polled(self.upcoming))
        else:
            return
        self._next = now + _POLL_SECONDS


@dataclass(eq=False)
class Load:
    """To the rules, each prefill rank's part of a load is one handle."""

    serial: int
    has_blocks: bool
    receiver: Any
    writers: int
    positions: range | None  # None if it goes to host memory
    # These two are by prefill rank, and filled by SGLang's listening thread.
    reports: dict[int, HandleState] = field(default_factory=dict)
    drained: set[int] = field(default_factory=set)  # it writes no more, after an abort
    has_landed: bool = False
    is_committed: bool = False
    is_moving: bool = False  # it landed with a handle open
    released: float = 0.0  # when

    def handles(self) -> list[HandleState]:
        states: dict[int, HandleState] = dict.fromkeys(self.drained.copy(), "abandoned")
        heard = [*(states | self.reports).values()]
        silent: list[HandleState] = ["open"]
        return heard + silent * (self.writers - len(heard))


class Completions:
    def __init__(self, recorder: Recorder, scheduler: Any, polls: Polls) -> None:
        self.recorder = recorder
        self.polls, self._serials = polls, itertools.count(1)
        self._manager = manager = scheduler.disagg_decode_prealloc_queue.kv_manager
        self._caches = not scheduler.tree_cache.disable
        self._rooms: dict[int, Load] = {}  # while a prefill rank may still write
        self._holders: dict[Any, Load] = {}  # by request, while it has its slots
        self._has_released = self._lacks_labels = False
        # Elsewhere the ids that a peer gets are not those of the pool, or move.
        self._knows_pages = not (scheduler.enable_hisparse or scheduler.enable_unified_memory)
        if not self._knows_pages:
            recorder.not_covered(["transfer.lease"], "loads under HiSparse or unified memory")
        self._hears_drains = getattr(manager, "enable_deferred_decode_kv_release", False)
        if not self._hears_drains:
            reason = "the next user of an aborted load's slots, where SGLang frees them at once"
            recorder.not_covered(["transfer.lease"], reason)
        reason = "what a transport really moves: a prefill rank's report is taken on trust"
        recorder.not_covered(["transfer.order", "transfer.outcome"], reason)

    def published(self, entry: Any, pages: Any, rows: tuple[int, int] | None) -> None:
        request, receiver = entry.req, entry.kv_receiver
        if receiver.bootstrap_infos is None:  # nobody is told
            return
        if rows is None:
            self.recorder.not_covered(["transfer.lease"], "loads into host memory")
        blocks = pages.tolist() if rows and self._knows_pages else []
        start, end = rows or (0, len(request.origin_input_ids))
        peer = receiver.bootstrap_addr[:_LONGEST_PEER].encode(errors="replace").decode()
        if earlier := self._rooms.get(receiver.bootstrap_room):
            self._give_up(earlier)  # their reports cannot be told apart
        serial = next(self._serials)
        self.polls.send(Published(serial, request.rid, peer, start, end, blocks))
        # Those that get the addresses, not the number that the engine waits for.
        writers = sum(not info["is_dummy"] for info in receiver.bootstrap_infos)
        load = Load(serial, bool(blocks), receiver, writers, range(*rows) if rows else None)
        self._rooms[receiver.bootstrap_room] = self._holders[request] = load

    def on_status(self, *, bootstrap_room: int, status: int, prefill_rank: int, **_: Any) -> None:
        """On the listening thread, before the engine hears it."""
        load = self._rooms.get(bootstrap_room)
        if load and status == _FAILED:
            load.reports.setdefault(prefill_rank, "failed")
        elif load and status == _SUCCESS:
            is_late = self._manager.request_status.get(bootstrap_room) == _SUCCESS
            load.reports.setdefault(prefill_rank, "unseen" if is_late else "done")

    def on_acknowledgement(self, bootstrap_room: int, prefill_rank: int, *_: Any) -> None:
        if load := self._rooms.get(bootstrap_room):
            load.drained.add(prefill_rank)

    def load_of(self, request: Any) -> Load | None:
        """Until the request lets go of its slots."""
        return self._holders.get(request)

    def handles(self, entry: Any) -> list[HandleState] | None:
        """As the queue is about to commit the request."""
        if (load := self._holders.get(entry.req)) is None:
            return None
        if load.receiver.conclude_state == _SUCCESS:
            return load.handles()
        return ["unseen" if state == "done" else state for state in load.handles()]

    def read_label(self, buffers: Any, entry: Any) -> None:
        if load := self._holders.get(entry.req):
            if (differences := labels.differences(buffers, entry)) is not None:
                self.polls.send(Labelled(load.serial, differences))
            elif not (entry.is_rebootstrap or self._lacks_labels):
                self._lacks_labels = True
                self.recorder.not_covered(["transfer.identity"], "loads that came with no label")

    def committed(self, entry: Any, handles: list[HandleState]) -> None:
        load = self._holders[entry.req]
        # SGLang refuses a commit for which the first token has not come.
        is_refused = entry.req.finished()
        self._land(load, handles, failed=is_refused)
        if not is_refused:
            load.is_committed = True
            self.polls.send(Progressed(load.serial, "committed", is_cached=self._caches))
        self._act()

    def released(self, request: Any) -> None:
        if (load := self._holders.pop(request, None)) is None:
            return
        load.released, self._has_released = time.monotonic(), True
        self._land(load, load.handles(), failed=True)
        if not (self._hears_drains and load.has_blocks):
            self.polls.send(Progressed(load.serial, "abandoned"))
            self._give_up(load)
        self._follow(load)
        self.polls.send(Progressed(load.serial, "released"))

    def review(self) -> None:
        """In each turn of the scheduler's loop."""
        if self._rooms or self._has_released:
            for load in [*self._rooms.values()]:
                self._follow(load)
            self._act()

    def _follow(self, load: Load) -> None:
        if not load.has_landed:
            concluded = load.receiver.conclude_state
            if concluded is None:
                return
            # A success that is not one does no harm unless the queue commits it.
            handles = load.handles()
            if concluded == _FAILED or {*handles} == {"done"}:
                self._land(load, handles, failed=concluded == _FAILED)
            else:
                return
        is_dead = load.is_moving and (
            load.receiver.bootstrap_addr not in self._manager.prefill_info_table
        )
        limit = self.recorder.settings.stall_seconds
        is_lost = load.released and time.monotonic() - load.released > limit
        if is_dead or is_lost or "open" not in load.handles():
            self._give_up(load)

    def _land(self, load: Load, handles: list[HandleState], *, failed: bool) -> None:
        if not load.has_landed:
            load.has_landed, load.is_moving = True, "open" in handles
            self.polls.send(Progressed(load.serial, "failed" if failed else "landed", handles))

    def _give_up(self, load: Load) -> None:
        """Nothing more is expected of its prefill ranks."""
        self._land(load, [], failed=True)
        load.is_moving = False
        self.polls.send(Progressed(load.serial, "settled"))
        if self._rooms.get(room := load.receiver.bootstrap_room) is load:
            del self._rooms[room]

    def _act(self) -> None:
        self._has_released = False
        self.polls.polled()
