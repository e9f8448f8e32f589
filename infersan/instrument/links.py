"""A scheduler's and a worker's lines to the checker, as any engine's hooks use them."""

import os
from collections.abc import Collection
from functools import partial
from typing import Any

from infersan.catalog import RULES
from infersan.events import CacheLayout, Finding, Gate, Identity, Relayed
from infersan.events.channel import BEHIND, HAS_FINDINGS
from infersan.events.process import PROCESS, NewScheduler, NewWorker
from infersan.instrument.recorder import Recorder
from infersan.records import RunKind
from infersan.settings import Mode


class _Link:
    def __init__(self, recorder: Recorder, event: object, without: Collection[str]) -> None:
        settings = recorder.settings
        self.source, self.channel = recorder.declare(event), recorder.channel
        self.send = partial(self.channel.send, self.source)
        self.rules = [name for name in RULES if name not in settings.skip and name not in without]
        self.follow(settings.mode)
        self.ordered = ""  # the mode, once an operator has given a command
        self.gates = self.contains  # whether a scheduler must pass a gate ahead of each step
        recorder.links.add(self)

    def follow(self, mode: Mode) -> None:
        self.waits = mode is not Mode.REPORT  # for the checker, before an output leaves
        self.contains = mode is Mode.CONTAIN
        self.ordered, self.gates = mode.value, True


class SchedulerLink(_Link):
    def __init__(
        self,
        recorder: Recorder,
        engine: int,
        layout: CacheLayout,
        actions: object,
        without: list[str],
        *,
        relayed: bool,
        leads: bool = True,
        worker: int = PROCESS,
    ) -> None:
        """`actions` implements `events.actions.Actions`."""
        self.identity = Identity(recorder.run, os.urandom(4).hex(), engine, relayed)
        self.layout, self._actions = layout, actions
        super().__init__(
            recorder, NewScheduler(self.identity, layout, without, leads, worker), without
        )
        recorder.schedulers.add(self.identity.replica)
        # How far the checker must have come before the next step is scheduled, and before any
        # output leaves. These are positions in the channel.
        self.due = self.urgent = 0

    def send_urgent(self, source: int, event: object) -> None:
        self.channel.send(source, event)
        self.due = self.urgent = self.channel.written

    def pass_gate(self) -> None:
        """Asks only if the checker has something to say, or under `contain` is behind."""
        if self.channel.urgency(self.due if self.contains else 0) >= HAS_FINDINGS:
            self.gate()

    def gate(self, event: object = None, source: int = 0) -> Any:
        """Waits for the event to be checked, and does meanwhile what the checker orders."""
        self.due = self.urgent = 0
        return self.channel.ask(source or self.source, event or Gate(), self._actions)


class WorkerLink(_Link):
    def __init__(self, recorder: Recorder, rank: int, engine: int, without: list[str]) -> None:
        super().__init__(recorder, NewWorker(rank, engine, without), without)
        self.number = rank
        self.worked = 0  # live steps that had tokens
        self.kind: RunKind = "warmup"  # of what the model is being run for; the hooks set it

    def findings(self, due: int) -> list[Finding]:
        """For a scheduler in another process: those of the events up to position `due`, or in
        report mode, as many as are there."""
        channel = self.channel
        if self.waits and channel.urgency(due) == BEHIND:
            channel.ask(self.source, Gate())
        if found := channel.take(self.source):
            self.send(Relayed([(each.invariant, each.step) for each in found]))
        return found
