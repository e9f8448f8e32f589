"""Keeps the calls that an engine's loop makes between steps apart from those of its steps."""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from infersan.events.calls import Signature
from infersan.events.collectives import Group
from infersan.instrument.collectives.collectives import Collectives
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch.groups import Groups
from infersan.invariants.collective.sequence import is_lockstep
from infersan.trace.journal import Lane


class LoopGroups(Groups):
    """`stage` ranks in a row make a pipeline stage."""

    def __init__(self, recorder: Recorder, stage: int) -> None:
        self._stage = stage
        super().__init__(recorder, compares_results=False)
        self.watch.has_loop = True

    def lane(self, process_group: Any) -> Any:
        """While groups are made or weights arrive, one without a name is none of the engine's."""
        if self.watch.context.phase == "setup" and id(process_group) not in self._names:
            return None
        return super().lane(process_group)

    def reserve(self, process_group: Any) -> None:
        """The first lanes are the long ones."""
        group = self._group(process_group)
        if group and self._is_in_one_stage(group):
            self.world.lane(group, lockstep=is_lockstep(group))

    def _open(self, group: Group, is_queued: bool) -> Any:
        outer, lane = group.between_steps(), partial(self._marked, is_queued=is_queued)
        # What is in a step on one stage may be between two on another.
        return _Fork(self.watch, lane, group if self._is_in_one_stage(group) else outer, outer)

    def _is_in_one_stage(self, group: Group) -> bool:
        return len({member // self._stage for member in group.members}) == 1

    def _group(self, process_group: Any) -> Group | None:
        """A group that joins the engine to a trainer numbers its ranks for itself."""
        group = super()._group(process_group)
        is_ours = group and max(group.members) < self.world.size
        return group if group and is_ours and self._holds(group, process_group) else None

    def _holds(self, group: Group, process_group: Any) -> bool:
        return bool(group.members[process_group.rank()] == self.world.rank)


class _Fork:
    """Stands in for a lane. Other threads' calls are left out: they keep their own time, so a
    call that falls in a step on one rank does not on another."""

    __slots__ = ("_between", "_context", "_inner", "_lane", "_outer", "_watch", "_within")

    def __init__(
        self, watch: Collectives, lane: Callable[..., Lane], inner: Group, outer: Group
    ) -> None:
        self._watch, self._context, self._lane = watch, watch.context, lane
        self._inner, self._outer = inner, outer
        self._within: Callable[[Signature], None] = self._first_within
        self._between: Callable[[Signature], None] = self._first_between

    def record(self, signature: Signature) -> None:
        watch = self._watch
        if get_ident() == watch.thread:
            if watch.busy or self._context.captured is not None:
                self._within(signature)
            else:
                self._between(signature)

    def _first_within(self, signature: Signature) -> None:
        lockstep = self._inner.is_of_steps and is_lockstep(self._inner)
        self._within = self._lane(self._inner, lockstep=lockstep).record
        self._within(signature)

    def _first_between(self, signature: Signature) -> None:
        self._between = self._lane(self._outer).record
        self._between(signature)
