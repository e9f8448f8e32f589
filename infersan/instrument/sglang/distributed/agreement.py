"""In a sampled step, compares what the ranks that run the same batch should hold alike."""

from functools import partial
from typing import Any

import torch

from infersan.events.collectives import Fingerprints, Gathered
from infersan.instrument.sglang import table
from infersan.instrument.torch import runs
from infersan.instrument.torch.fingerprint_exchange import FingerprintExchange, OutOfStepError
from infersan.instrument.torch.groups import Groups
from infersan.instrument.torch.results import RULE, Results
from infersan.patches import Call


class Agreement:
    """Its hooks are set before the model is compiled: later ones would make it compile again."""

    def __init__(self, groups: Groups, coordinator: Any, *, hidden_too: bool) -> None:
        self._watch, self._recorder = groups.watch, groups.watch.recorder
        self._world = groups.world.name
        self._prefix = f"{self._world}-{coordinator.ranks[0]}"
        self._results = results = Results(self._recorder)
        self._post: FingerprintExchange | None = None
        self._step = 0
        if len({runs.offered("deep", rank) for rank in coordinator.ranks}) > 1:
            self._recorder.not_covered([RULE], "ranks whose INFERSAN_DEEP is not the same")
            return
        self._post = FingerprintExchange(coordinator.ranks)
        for op in ("all_reduce", "all_gather"):
            hook = partial(results.on_collective, op, coordinator.unique_name)
            table.RESULTS.patch(coordinator, **{op: partial(_unless_compiling, hook)})
        if hidden_too:
            from sglang.srt.layers.logits_processor import LogitsProcessor

            table.LOGITS.patch(LogitsProcessor, partial(_see_hidden_states, results))

    def begin(self, step: int, is_live: bool) -> None:
        if self._post:
            self._step = step
            self._results.begin(step, is_live)

    def end(self) -> None:
        if self._post and self._results.taken is not None:
            own = self._results.end(f"{self._prefix}-{self._step}")
            # This wait is ours and is bounded, but from outside it looks like a stuck collective.
            self._watch.excuse = "waiting for the other ranks' fingerprints"
            try:
                for step, heard in self._post.swap(self._step, own):
                    self._watch.send(Gathered(Fingerprints(heard, []), self._world, step))
            except OutOfStepError:
                # Kept, because ending it would wait for the calls that are under way.
                self._abandoned, self._post = self._post, None
                self._recorder.missed([RULE], "a rank stopped sending what it holds")
            finally:
                self._watch.excuse = ""


def _unless_compiling(hook: Call, call: Call) -> Call:
    def collective(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        return hook(call, *args, **kwargs)

    return collective


def _see_hidden_states(results: Results, call: Call) -> Call:
    """They show a sum that was spoiled above the coordinator, or made by a fused kernel."""

    def on_logits(processor: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            results.hidden(hidden_states)
        return call(processor, hidden_states, *args, **kwargs)

    return on_logits
