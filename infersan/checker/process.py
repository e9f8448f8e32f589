"""The checker of one engine process: hands each event to the part that follows its source."""

import dataclasses
import gc
import logging
import os
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol, cast

from infersan.catalog import RULES, TRANSFER_RULES
from infersan.checker import workers
from infersan.checker.actions import RemoteActions
from infersan.checker.answers import Answers
from infersan.checker.audits import Audits
from infersan.checker.channel import Channel
from infersan.checker.collectives import Collectives
from infersan.checker.control import ControlPort
from infersan.checker.heartbeat import Heartbeat
from infersan.checker.monitor import Monitor
from infersan.checker.peer_schedulers import PeerSchedulers
from infersan.checker.rank import Rank
from infersan.checker.scheduler import Scheduler
from infersan.checker.transfer.connector import Connector
from infersan.events import Poll
from infersan.events import channel as shared
from infersan.events import process as events
from infersan.events.collectives import NewRank, Pulse
from infersan.events.output import Answer, Served
from infersan.events.replay import NewAuditor
from infersan.events.transfers import NewConnector
from infersan.records import FixState
from infersan.settings import Mode
from infersan.trace import health
from infersan.trace.format import RETIRED
from infersan.trace.process import SWITCHED

# How often the ring is read. A verdict that a step's output needs must not lag by a step. Otherwise
# long bursts are cheapest, since the first events after a sleep meet cold caches.
_PROMPT_SECONDS, _RELAXED_SECONDS, _IDLE_SECONDS = 0.0005, 0.05, 0.1
_TICK_NANOSECONDS = 20 * 10**6
_IDLE_EVENTS = frozenset((Poll, Pulse, events.Beat))


class Part(Protocol):
    """Follows one scheduler, worker or connector."""

    @property
    def urgency(self) -> int: ...

    def handlers(self) -> Mapping[type, Callable[[Any], object]]: ...

    def otherwise(self, event: object) -> object: ...

    def tick(self) -> None: ...

    def end(self) -> None: ...


class Checker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._parts: dict[int, Part] = {}
        self._handlers: dict[int, Mapping[type, Callable[[Any], object]]] = {}
        self._counted: dict[int, tuple[str, int]] = {}  # by slot: a name, and its last value
        self._hearts: dict[tuple[str, int | None], Heartbeat] = {}
        self._own: dict[type, Callable[[Any], object]] = {events.Start: self._start}
        self._waits = self._is_prompt = self._is_over = False
        self._port: ControlPort | None = None
        self._ticked = self._busy_until = 0

    def run(self) -> None:
        channel = self._channel
        while not self._is_over:
            is_idle = time.monotonic_ns() > self._busy_until
            busy = _PROMPT_SECONDS if self._is_prompt and self._parts else _RELAXED_SECONDS
            channel.wait(_IDLE_SECONDS if is_idle else busy, is_idle=is_idle)
            began, has_ended = time.time_ns(), channel.has_ended()
            for frame in channel.frames():
                self._check(*frame)
            if has_ended or channel.is_out_of_time:
                self._close()
            elif abs(began - self._ticked) > _TICK_NANOSECONDS and not self._is_over:
                self._tick(began)

    def _check(self, source: int, when: int, ticket: int, event: Any) -> None:
        channel, kind, answer = self._channel, type(event), None
        channel.ticket = ticket
        if kind is not events.Start:
            self._monitor.now = when
        if kind not in _IDLE_EVENTS:
            self._busy_until = time.monotonic_ns() + int(_IDLE_SECONDS * 1e9)
        self._source = source
        try:
            if isinstance(event, Exception) and (source in self._parts or source == events.PROCESS):
                # Its text gives two types and a place, and no value.
                self._monitor.log.error("infersan: an event cannot be read: %s", event)
                raise event
            if part := self._parts.get(source):
                answer = self._handlers[source].get(kind, part.otherwise)(event)
            elif handler := self._own.get(kind):
                answer = handler(event)
        except Exception as error:
            if kind is events.Start:
                raise
            self._switch_off(source, error)
        self._publish()
        channel.answer(answer)
        channel.ticket = 0

    def _publish(self) -> None:
        if self._waits:
            parts: Iterable[Part] = self._parts.values()
            if self._monitor.settings.mode is Mode.REPORT:  # only an operator's orders hold it up
                parts = self._schedulers()
            urgencies = [part.urgency for part in parts]
            self._channel.words[shared.URGENCY] = max(urgencies, default=shared.CALM)

    def _switch_off(self, source: int, error: Exception) -> None:
        part = self._parts.pop(source, None)
        rules: Iterable[str] = TRANSFER_RULES if isinstance(part, Connector) else RULES
        if isinstance(part, Rank | Collectives | PeerSchedulers | Audits):
            rules = part.rules
        if isinstance(part, PeerSchedulers):  # each rank now announces for itself
            self._monitor.peers = None
        where = f"the checks of a {type(part).__name__.lower()}" if part else "the checker's record"
        self._monitor.broke(where, error, rules if part else [])

    def _start(self, start: events.Start) -> None:
        log = logging.Logger("infersan", logging.INFO)
        log.addHandler(self._channel)
        settings, otel = pickle.loads(start.settings)
        info = start.info
        info["checker"], info["journal"] = os.getpid(), start.journal
        self._monitor = monitor = Monitor(settings, start.run, info, log, start.restarts)
        monitor.stop = self._stop
        self._waits = self._is_prompt = settings.mode is not Mode.REPORT
        self._doubt = start.doubt
        if start.restarts:
            monitor.restarted(start.why)
        self._own = {
            events.Counter: self._name_counter,
            events.Gaps: lambda e: monitor.note(e.rules, e.reason, missed=e.missed),
            events.Expected: lambda e: monitor.duties.declare(e.rules, e.occasion, e.number),
            events.Bypassed: lambda e: monitor.duties.bypassed(e.rules, e.reason),
            events.Broke: lambda e: monitor.switched_off(e.where, e.error, e.rules),
            FixState: monitor.fix_state,
            events.Sync: self._sync,
            events.Switch: self._switch,
            events.Beat: self._beat,
            events.WorkersEnding: lambda e: workers.post_mortem(
                monitor, e, self._channel.has_ended
            ),
            events.PeerSchedulers: self._new_peers,
            events.NewScheduler: self._new_scheduler,
            events.NewWorker: self._new_worker,
            NewRank: self._new_rank,
            NewConnector: self._new_connector,
            NewAuditor: self._new_auditor,
            events.Gone: self._forget,
            **dict.fromkeys((Answer, Served), Answers(monitor).check),
        }
        if otel:
            from infersan.checker.telemetry import Telemetry

            engine = str(info.get("engine"))
            monitor.telemetry = Telemetry(
                monitor, otel, "infersan" if engine == "torch" else engine
            )
            monitor.telemetry.start()
        self._tick(1)
        gc.freeze()
        self._channel.ready()

    def _add(self, part: Part) -> None:
        self._parts[self._source], self._handlers[self._source] = part, part.handlers()

    def _new_peers(self, place: events.PeerSchedulers) -> None:
        mail = partial(self._channel.mail, self._source)
        self._monitor.peers = PeerSchedulers(self._monitor, place, mail)
        self._add(self._monitor.peers)

    def _new_scheduler(self, new: events.NewScheduler) -> None:
        worker = cast(Rank | None, self._parts.get(new.worker))
        actions = RemoteActions(self._channel)
        self._add(Scheduler(self._monitor, new, actions, worker))
        if new.leads and not self._port:
            mail = partial(self._channel.mail, events.PROCESS)
            self._port = ControlPort(self._monitor, self._doubt, self._schedulers, mail)

    def _schedulers(self) -> list[Scheduler]:
        return [part for part in self._parts.values() if isinstance(part, Scheduler)]

    def _switch(self, switch: events.Switch) -> None:
        monitor, mode = self._monitor, Mode(switch.mode)
        monitor.settings = dataclasses.replace(monitor.settings, mode=mode)
        monitor.set(SWITCHED, 2 if mode is Mode.CONTAIN else 1)
        self._waits, self._is_prompt = True, self._is_prompt or mode is Mode.CONTAIN
        for scheduler in self._schedulers():
            scheduler.replica.switch(contains=mode is Mode.CONTAIN)
        self._publish()  # before the operator hears that it is done
        self._with_port(ControlPort.switched)

    def _with_port(self, call: Callable[[ControlPort], None]) -> None:
        """After an error no more commands are taken, and the checks go on."""
        if port := self._port:
            try:
                call(port)
            except Exception as error:
                self._port = None
                port.close()
                self._monitor.broke("the socket of `infersan control`", error, [])

    def _new_worker(self, new: events.NewWorker) -> None:
        source = self._source

        def mail(findings: list[Any]) -> None:
            self._channel.mail(source, findings)

        def scheduler_of(replica: str) -> Scheduler | None:
            ours = self._schedulers()
            found = next((part for part in ours if part.identity.replica == replica), None)
            self._is_prompt |= found is None  # or a cause would be told after its effects
            return found

        self._add(Rank(self._monitor, new, mail, scheduler_of))

    def _new_rank(self, _: NewRank) -> None:
        def tell(worker: int, found: events.Found) -> None:
            if worker in self._parts:
                self._handlers[worker][events.Found](found)
            else:
                workers.announce(self._monitor, found, [])

        self._add(Collectives(self._monitor, self._channel, self._source, tell))

    def _new_connector(self, new: NewConnector) -> None:
        if isinstance(scheduler := self._parts.get(new.scheduler), Scheduler):
            self._add(Connector(self._monitor, new, scheduler, self._channel))

    def _new_auditor(self, new: NewAuditor) -> None:
        if isinstance(scheduler := self._parts.get(new.scheduler), Scheduler):
            mail = partial(self._channel.mail, self._source)
            self._add(Audits(self._monitor, new, scheduler, mail))

    def _forget(self, gone: events.Gone) -> None:
        for source in gone.sources:
            if part := self._parts.pop(source, None):
                del self._handlers[source]
                part.end()

    def _name_counter(self, counter: events.Counter) -> None:
        before = self._channel.counts[counter.slot] if self._monitor.restarts else 0
        self._counted[counter.slot] = counter.name, before

    def _beat(self, beat: events.Beat) -> None:
        key = self._monitor.run, beat.engine  # a worker may join another run, with another file
        if key not in self._hearts:
            limit = self._monitor.settings.stall_seconds
            self._hearts[key] = Heartbeat(self._monitor.writer, limit, beat.engine)
        if beat.mark is None:
            self._hearts[key].stop()
        else:
            own = (each for each in self._schedulers() if each.identity.engine == beat.engine)
            is_vain = any(each.is_looping for each in own)
            self._hearts[key].beat(beat.mark, busy=beat.busy, is_vain=is_vain)

    def _sync(self, sync: events.Sync) -> None:
        if sync.then == "close":
            self._close()
            return
        for scheduler in self._schedulers():
            scheduler.replica.recorder.flush()
        self._tick(time.time_ns(), is_thorough=True)
        if sync.then == "flush":
            self._monitor.flush()

    def _tick(self, caught_up: int, *, is_thorough: bool = False) -> None:
        """Everything that was sent before `caught_up` has been checked."""
        monitor, self._ticked = self._monitor, caught_up
        for source, part in [*self._parts.items()]:
            try:
                part.tick()
            except Exception as error:
                self._switch_off(source, error)
        self._with_port(ControlPort.tick)
        self._publish()
        for slot, (name, before) in self._counted.items():
            if (now := self._channel.counts[slot]) != before:
                monitor.add(name, now - before)
                self._counted[slot] = name, now
        monitor.tick(self._channel.journal, caught_up, is_thorough=is_thorough)

    def _close(self) -> None:
        if self._is_over:
            return
        self._is_over = True
        words = self._channel.words
        words[shared.FINISHED] = 1
        is_cut_short = (
            self._channel.is_out_of_time and words[shared.CHECKED] < words[shared.WRITTEN]
        )
        if is_cut_short and not words[shared.RETIRED]:
            self._monitor.lost("it was too far behind when its process ended")
        for source, part in [*self._parts.items()]:
            try:
                part.end()
            except Exception as error:
                self._switch_off(source, error)
        self._parts = {}
        if self._port:
            self._port.close()
        if words[shared.RETIRED]:
            self._monitor.set(RETIRED, 1)
        else:  # so readers know that no other checker will come
            self._monitor.set(health.HEARTBEAT, 0)
        self._tick(self._ticked, is_thorough=True)  # a reader waits for the close itself
        self._monitor.close()

    def _stop(self) -> None:
        """Under `strict`. The engine ends itself on seeing the word, and this checker gone."""
        self._channel.words[shared.STOPPING] = 1
        self._parts = {}
        self._close()
        self._monitor.close()
        os._exit(0)
