"""Follows the target model's CUDA graphs from their capture to each replay.

SGLang captures them while it builds its scheduler, so this begins before the other hooks.
"""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from infersan.events.graphs import GraphKey, Moved, Replay
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import messages, table
from infersan.patches import Call, around

if TYPE_CHECKING:
    from infersan.instrument.torch.graph_addresses import AddressWatch, Capture

RULES = table.DECODE_CAPTURES.rules
_OURS = "_infersan_captured"


class _Known(NamedTuple):
    addresses: "AddressWatch"
    capture: "Capture"
    key: GraphKey | None  # of a decode graph


def install(recorder: Recorder, schedulers: Iterable[Any]) -> None:
    """`schedulers` will have the process's `SchedulerWatch`."""
    watch = GraphWatch(recorder, schedulers)
    captures, shape = around(watch.on_captures), watch.guard.before(watch.on_shape)
    table.DECODE_CAPTURES.on_import(recorder, capture=captures, capture_one_shape=shape)
    table.PREFILL_CAPTURES.on_import(recorder, captures)
    table.MESSAGES.on_import(recorder, watch.guard.before(watch.on_message))


class GraphWatch:
    def __init__(self, recorder: Recorder, schedulers: Iterable[Any]) -> None:
        self._recorder, self._schedulers = recorder, schedulers
        self.guard = Guard(recorder, "the hook on CUDA graphs", RULES)
        self._capturing: AddressWatch | None = None
        self._followed: weakref.WeakSet[AddressWatch] = weakref.WeakSet()
        self._key: GraphKey | None = None
        self._last: Replay | None = None

    def on_captures(self, call: Call, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Around all captures of the decode graphs, or of the prefill graphs."""
        self._capturing = self.guard(self._follow, executor)
        try:
            return call(executor, *args, **kwargs)
        finally:
            self._capturing = self._key = None

    def on_shape(self, executor: Any, size: int, *_: Any, **__: Any) -> None:
        width = executor.captured_req_width
        is_uniform = not (executor.ragged_verify_mode or executor.is_dllm)
        self._key = GraphKey(size * width, size, width, True, 0) if is_uniform else None

    def on_message(self, _: Any, message: Any, *__: Any, **___: Any) -> None:
        """An update's first step must not wait for the next look at the weights."""
        if self._followed and messages.kind(message).may_move:
            for addresses in self._followed:
                addresses.is_stirred = True

    def _follow(self, executor: Any) -> "AddressWatch | None":
        from infersan.instrument.torch import graphs  # these need torch
        from infersan.instrument.torch.graph_addresses import AddressWatch

        if executor.model_runner.is_draft_worker:  # a wrong draft changes no token
            return None
        graphs.observe(self)
        alive = weakref.ref(executor)

        def roots() -> dict[str, Any]:
            runner = getattr(alive(), "model_runner", None)
            return {"model": getattr(runner, "model", None), "runner": runner, "graphs": alive()}

        addresses = AddressWatch(self._recorder, roots, str(executor.model_runner.device))
        self._followed.add(addresses)
        return addresses

    def capturing(self, graph: Any) -> None:
        if self._capturing:
            self.guard(self._capturing.capturing)

    def captured(self, graph: Any) -> None:
        if self._capturing and (capture := self.guard(self._capturing.captured)):
            setattr(graph, _OURS, _Known(self._capturing, capture, self._key))

    def replay(self, graph: Any, run: Any) -> Any:
        if known := getattr(graph, _OURS, None):
            for watch in self._schedulers:
                if watch.runner.launch:
                    self.guard(self._check, known, watch)
        return run(graph)

    def _check(self, known: _Known, watch: Any) -> None:
        step, rank = watch.runner.launch.event, watch.rank
        if "graph.addresses" in rank.rules:
            known.addresses.may_have_freed |= not step.is_decode
            if lost := known.addresses.lost(known.capture, step.step):
                rank.send(Moved([*step.requests], *lost))
        if known.key and "graph.batch" in rank.rules:
            # Under speculation a decode has its drafts too, which the schedule does not count.
            counts = [known.key.longest] * len(step.counts) if step.is_decode else step.counts
            replay = Replay(known.key, step.requests, counts, 0, 0, [])
            if replay == self._last and not step.admitted:  # the checker has judged it
                self._recorder.add("checks/graph.batch")
            else:
                self._last = Replay(known.key, [*step.requests], [*counts], 0, 0, [])
                rank.send(replay)
