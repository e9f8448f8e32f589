"""Keeps a seeded request's answer the same over a recomputation, on the V1 runner (through 0.33).

That runner gives each such request a generator, which a step moves on even if its token is dropped.
The V2 runner derives its random numbers from the seed and the position.
"""

import weakref
from typing import Any

from infersan.events import RequestId
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import table

_KEPT = 16  # more than the steps that can be in flight


class Seeds:
    def __init__(self, runner: Any, guard: Guard) -> None:
        self._runner = weakref.proxy(runner)
        # Each generator's state before it sampled the token at a position.
        self._states: dict[RequestId, dict[int, Any]] = {}
        self._resumed: set[RequestId] = set()
        # A recomputation has no drafts, and so draws other numbers whatever the state.
        if hasattr(runner, "_update_states") and not runner.speculative_config:
            table.V1_BATCH.patch(runner, _update_states=guard.after(self._updated))

    def _updated(self, _result: Any, step: Any, *_: Any, **__: Any) -> None:
        if not (self._states or self._runner.input_batch.generators):
            return
        self._resumed |= self._states.keys() & step.scheduled_cached_reqs.resumed_req_ids
        for request in step.finished_req_ids:
            self._states.pop(request, None)
            self._resumed.discard(request)
        batch = self._runner.input_batch
        for row, generator in batch.generators.items():
            request = batch.req_ids[row]
            state = self._runner.requests[request]
            position = state.num_computed_tokens + step.num_scheduled_tokens[request]
            if position < state.num_tokens:  # a chunk, for which the runner winds it back itself
                continue
            states = self._states.setdefault(request, {})
            if request in self._resumed and position in states:
                generator.set_state(states[position])
            self._resumed.discard(request)
            states[position] = generator.get_state()
            states.pop(position - _KEPT, None)
