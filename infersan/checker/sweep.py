"""Clears away what faults have left behind while they were only reported."""

import contextlib
import time

from infersan.catalog import RULES
from infersan.checker.channel import LateError
from infersan.checker.monitor import Monitor
from infersan.checker.response import Response
from infersan.checker.weights import Weights
from infersan.dashboards.text import counted
from infersan.events import BlockId
from infersan.invariants.rule import Rule
from infersan.invariants.shadow import lineage
from infersan.invariants.shadow.ledger import Ledger
from infersan.invariants.shadow.sequence import SOUND, Sequence
from infersan.records import Control


class Sweep:
    """Victims that are left to run go on filling the cache, so their blocks are evicted ahead of
    each step until they have ended."""

    def __init__(
        self, monitor: Monitor, engine: int, ledger: Ledger, response: Response, weights: Weights
    ) -> None:
        self._weights = weights
        self._monitor, self._engine, self._ledger = monitor, engine, ledger
        self._response, self._actions = response, response.actions
        self._command = ""  # that has yet to be carried out
        self._is_following = False
        self.outcome = ""

    @property
    def is_due(self) -> bool:
        return bool(self._command)

    @property
    def has_work(self) -> bool:
        return self.is_due or self._is_following

    def order(self, command: str) -> None:
        self._command, self.outcome = command, "it has no work, and evicts before its next step"

    def act(self) -> None:
        """At a gate, ahead of a step."""
        with contextlib.suppress(LateError):
            if self._command:
                self._sweep()
            elif victims := self._victims():
                self._actions.evict(self._written_by(victims))
            else:
                self._is_following = False

    def _sweep(self) -> None:
        self._weights.blame_cache()
        ledger, actions, victims = self._ledger, self._actions, self._victims()
        blocks = {*ledger.blocks.suspects(), *self._written_by(victims)}
        if unsafe := [block for block in blocks if self._harms_next_user(block)]:
            actions.scrub(unsafe)
        # Some victims are preempted, or have been sent a wrong token from sound KV.
        watched = dict.fromkeys([*(s.request for s in victims), *self._response.escaping])
        running = [request for request in watched if actions.is_open(request)]
        failed = running if self._response.contains else []
        for request in failed:
            actions.fail(request)
            self._response.incidents.contained(request, "failed")
            if sequence := ledger.live.get(request):
                sequence.action = "failed"
        evicted = actions.evict(blocks) or 0
        said = [evicted if isinstance(evicted, str) else f"evicted {counted(evicted, 'block')}"]
        if failed:
            said.append(f"failed {counted(len(failed), 'request')}")
        elif running:
            said.append(f"left {counted(len(running), 'victim')} running")
        # An engine that retires its whole cache has also parted it from what they go on to write.
        self._is_following = bool(victims) and not (failed or isinstance(evicted, str))
        command, self._command, self.outcome = self._command, "", " and ".join(said)
        if evicted or running or command == "evict":
            when = ledger.step + 1, time.time_ns()
            self._monitor.keep(Control(self._engine, *when, command, self.outcome))
            self._monitor.log.warning("infersan: on `control %s`, %s", command, self.outcome)

    def _victims(self) -> list[Sequence]:
        self._ledger.catch_up()
        return [s for s in self._ledger.live.values() if s.bad_from != SOUND and not s.action]

    def _written_by(self, victims: list[Sequence]) -> set[BlockId]:
        return {b for each in victims for b in lineage.descendant_blocks(self._ledger, each)}

    def _harms_next_user(self, block: BlockId) -> bool:
        incident = self._ledger.blocks.damaged_by(block)
        return bool(incident and RULES.get(incident.violation.invariant, Rule).zeroes_blocks)
