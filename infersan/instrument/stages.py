"""Records both ends of a transport that carries micro-batch stages between ranks."""

from typing import Any

from infersan.events.collectives import Declared, Group
from infersan.instrument.collectives import collectives
from infersan.instrument.collectives.store import agree
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import graphs
from infersan.instrument.torch.groups import Signatures
from infersan.trace.journal import Lane


class StageLinks:
    """Each sender and receiver make a group, in which the nth send meets the nth slice."""

    def __init__(self, recorder: Recorder, store: Any, rank: int, size: int, name: str) -> None:
        if not recorder.is_open:
            recorder.run = agree(store, "run", recorder.run)
        self._watch = watch = collectives.of(recorder)
        self._world = watch.enter(store, name, rank, size)
        self._name = name
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._sent, self._sliced = Signatures("sent"), Signatures("sliced")
        self._told: set[int] = set()
        writer = recorder.open("rank")
        self._counts, self._two_stage = writer.counts, writer.counter("paths/two-stage")
        graphs.follow(watch)

    def sent(
        self, receiver: int, stage: int, tensor: Any, declared: int | None, live: bool = True
    ) -> None:
        signature = self._sent[tensor.shape, tensor.dtype, stage]
        live = self._record((receiver, self._world.rank), stage, signature, live)
        if declared in (None, len(tensor)):
            self._told.discard(stage)
        elif live and declared is not None and stage not in self._told:  # not for every layer
            self._told.add(stage)
            what = f"the transport from rank {self._world.rank}"
            self._watch.declared(Declared(what, stage, len(tensor), declared), self._world)

    def sliced(self, sender: int, stage: int, rows: int, live: bool = True) -> None:
        self._record((self._world.rank, sender), stage, self._sliced[(rows,), "", stage], live)

    def close(self) -> None:
        self._watch.leave(self._world)

    def _record(self, ends: tuple[int, int], stage: int, signature: Any, live: bool) -> bool:
        context = self._watch.context
        if not live and context.captured is None:
            return False  # the two sides may warm up with invented sizes
        if (lane := self._lanes.get(ends)) is None:
            group = Group(f"{self._name} {ends[1]} to {ends[0]}", ends, "stage")
            lane = self._lanes[ends] = self._world.lane(group)
        if stage != context.stage:
            context.set(context.step, context.tokens, stage, context.phase)
        lane.record(signature)
        self._counts[self._two_stage] += bool(
            live and stage and context.phase not in ("setup", "dummy")
        )
        return live
