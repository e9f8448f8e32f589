"""Takes one scheduler's events, and has it act whenever it waits at a gate."""

import contextlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from infersan import ids
from infersan.checker import workers
from infersan.checker.actions import RemoteActions
from infersan.checker.monitor import Monitor
from infersan.checker.rank import Rank
from infersan.checker.replica import Output, Replica
from infersan.checker.slot_states import StateSlots
from infersan.checker.slot_steps import SlotEvidence
from infersan.checker.step_spans import StepSpans
from infersan.events import Delivered, Gate, Origin, Poll, RequestId, Schedule, WeightsChanged
from infersan.events.actions import Actions
from infersan.events.channel import CALM, HAS_FINDINGS
from infersan.events.device import Ungrammatical
from infersan.events.process import NewScheduler
from infersan.events.reports import RankReport, Reported, Sampled
from infersan.events.slots import SlotResult, SlotStep, Unfollowed
from infersan.events.transfers import Rewinding
from infersan.invariants.shadow.facts import Dispatched
from infersan.settings import Mode

_MOST_WAITING = 4096  # preempted requests, of an engine that does not say when such a one ends


class Scheduler:
    def __init__(
        self, monitor: Monitor, new: NewScheduler, actions: RemoteActions, worker: Rank | None
    ) -> None:
        self.identity, self.actions = new.identity, actions
        self.has_begun = not monitor.restarts  # or it does not know the step's number yet
        self.origins: dict[RequestId, Origin] = {}
        self._states = StateSlots()
        self._looping: set[RequestId] = set()  # named in a stall, and still being preempted
        self._unjudged: tuple[SlotStep, SlotEvidence, Schedule, Dispatched] | None = None
        self._has_slots = False  # its steps come as `SlotStep`
        self._monitor, self._new = monitor, new
        self._worker, self._peers = worker, monitor.peers
        self._spans = StepSpans(monitor.telemetry, self.origins) if monitor.telemetry else None
        self.replica = self._follow(0)

    def _follow(self, after: int) -> Replica:
        new, actions = self._new, cast(Actions, self.actions)
        parts = self._monitor, new.identity, new.layout, actions
        return Replica(*parts, without=new.without, leads=new.leads, after=after)

    def handlers(self) -> Mapping[type, Callable[[Any], object]]:
        return {
            Schedule: self._schedule,
            Sampled: self._sampled,
            Delivered: self._delivered,
            Reported: lambda reported: self.replica.reported(reported.reports),
            SlotStep: self._slot_step,
            SlotResult: self._slot_result,
            Ungrammatical: self._ungrammatical,
            Gate: self._gate,
            Poll: self._poll,
            WeightsChanged: lambda _: self.replica.weights_changed(),
            Rewinding: lambda _: self.replica.ledger.load_failed(),
            Unfollowed: self._unfollowed,
        }

    def otherwise(self, event: object) -> None:
        raise TypeError

    @property
    def urgency(self) -> int:
        if self.actions.deferred or self.replica.sweep.has_work:
            return HAS_FINDINGS
        if self._monitor.settings.mode is Mode.REPORT:
            return CALM
        return HAS_FINDINGS if self._peers and self._peers.heard else self.replica.urgency

    @property
    def is_looping(self) -> bool:
        """Its steps have work in them, and yet are no progress."""
        return bool(self._looping)

    def origin(self, request: RequestId, sent: Origin) -> Origin:
        """The one object for a request, which gathers its history."""
        known = self.origins.get(request)
        if known is None or known.serial != sent.serial:
            known = self.origins[request] = sent
        return known

    @contextlib.contextmanager
    def at_gate(self) -> Iterator[None]:
        self.actions.enter()
        try:
            self._hear_peers()
            self.replica.act()
            yield
        finally:
            self.actions.leave()

    def tick(self) -> None:
        self.replica.response.incidents.flush()
        if not self.replica.response.contains:
            self._gate(None)

    def end(self) -> None:
        self.replica.end()

    def _gate(self, _: Gate | None) -> None:
        with self.at_gate():
            if self.replica.sweep.has_work and self.actions.are_possible:
                self.replica.sweep.act()

    def _begin(self, step: int) -> None:
        if not self.has_begun:
            self.has_begun, self.replica = True, self._follow(step - 1)

    def _unfollowed(self, unfollowed: Unfollowed) -> None:
        self._new.without += unfollowed.rules  # after a restart, the replica is made anew
        self.replica.rules.drop(unfollowed.rules)

    def _schedule(self, schedule: Schedule) -> None:
        self._begin(schedule.step)
        self._dispatch(schedule, judges=True)

    def _dispatch(self, schedule: Schedule, *, judges: bool) -> Dispatched:
        if update := schedule.batch_update:
            for request in update.finished:
                self.origins.pop(request, None)
            for admission in update.admissions:
                admission.origin = self.origin(admission.request, admission.origin)
                admission.tokens = array("i", admission.tokens)
        step = self.replica.dispatch(schedule, judges=judges)
        if self._spans:
            self._spans.dispatched(schedule, step, self.identity, self._monitor.now)
        return step

    def _sampled(self, sampled: Sampled) -> None:
        if self._spans:
            self._spans.ended(sampled.step, self._monitor.now)
        with self.at_gate():
            self.replica.sampled(sampled.step, sampled.requests, sampled.tokens, sampled.reports)

    def _delivered(self, delivered: Delivered) -> None:
        with self.at_gate():
            self.replica.delivered(delivered.step, delivered.outputs, are_known=delivered.are_known)
        if self._has_slots:
            self._finish(delivered.step, delivered.outputs)

    def _finish(self, number: int, outputs: list[Output]) -> None:
        if (step := self.replica.last) and step.step == number:
            self.replica.recorder.finish(step, outputs)

    def _ungrammatical(self, event: Ungrammatical) -> None:
        with self.at_gate():
            self.replica.leaving(event.step, event)

    def _slot_step(self, step: SlotStep) -> None:
        """The ledger gets such a step late, since its slots come from the device. The device runs
        steps in the same order, so the ledger is still right."""
        self._begin(step.step)
        with self.at_gate():
            evidence = SlotEvidence(step, self.replica.ledger)
            schedule = evidence.schedule()
            self._unjudged = step, evidence, schedule, self._dispatch(schedule, judges=False)
        if step.result:
            self._slot_result(step.result)

    def _slot_result(self, result: SlotResult) -> None:
        if not self._unjudged:  # its step went to the checker before this one
            return
        assert self._worker is not None
        (step, evidence, schedule, dispatched), self._unjudged = self._unjudged, None
        if self._peers:
            self._peers.can_act = result.is_early
        replica = self.replica
        with self.at_gate():
            replica.judge_schedule(schedule, dispatched)
            report = RankReport(self._worker.number, seen=evidence.sightings(result))
            sampled = result.sampled or [[] for _ in step.requests]
            replica.sampled(step.step, step.requests, sampled, [report])
            for fact in self._states.advance(step, dispatched, replica.ledger):
                replica.leaving(step.step, fact)
            if not result.is_early:
                replica.delivered(step.step, result.sent, are_known=result.sampled is not None)
        self._has_slots = True
        self._finish(step.step, result.sent)
        checked = {"device.slots": step.inputs, "device.finite": result.finite}
        checked["state.continuity"] = step.states
        for rule, values in (checked | {"step.inputs": result.sampled}).items():
            if values is not None and rule in replica.rules.names:
                self._monitor.add(f"checks/{rule}", len(step.requests))
        if len(self.origins) > len(replica.ledger.live) + _MOST_WAITING:
            del self.origins[next(r for r in self.origins if r not in replica.ledger.live)]

    def _poll(self, poll: Poll) -> None:
        if poll.places:
            is_excused, places = workers.look(self._monitor, poll.workers)
            poll.is_excused, poll.places = poll.is_excused or is_excused, places or poll.places
        if self._spans and poll.census is not None:
            self._spans.queued = poll.census
        names = {pending.request: pending.name for pending in poll.census or ()} | poll.in_flight
        poll.preemptions = preemptions = self.replica.preemptions
        self._looping = {request for request in self._looping if request in preemptions}
        for finding in self.replica.rules.check(poll):
            self._looping |= preemptions.keys() & finding.requests
            self.replica.give_up_waiting()
            stuck = [names[request] for request in finding.requests]
            self.replica.response.announce(finding, poll.dispatched, stuck)

    def _hear_peers(self) -> None:
        peers, actions = self._peers, self.actions
        is_able = actions.are_possible or not self.replica.response.contains
        while peers and self._worker and peers.heard and is_able:
            finding = peers.heard.popleft()
            starts = self._worker.starts_since(finding.step)
            # Their violation has short ids.
            whole = ids.restorer([*starts, *actions.open_requests()])
            finding.requests = [whole.get(name, name) for name in finding.requests]
            finding.starts = {r: starts[r] for r in finding.requests or starts if r in starts}
            if finding.starts:
                self.replica.hear(finding)
            elif self.replica.response.contains:  # a load, of a request that has not run yet
                names = [name for name in finding.requests if actions.is_open(name)]
                for name in names:
                    actions.soon("fail", name)
                peers.failed(finding.identifier, [*map(ids.shorten, names)])
