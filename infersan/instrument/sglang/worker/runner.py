"""Hooks on the model runner: the path that a step took, its inputs and its samples."""

import weakref
from typing import Any

from infersan.events import Ran
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import table
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.worker.checkpoints import Checkpoints
from infersan.instrument.sglang.worker.host_copies import HostCopy
from infersan.patches import Call, around

_PREFILL_PATHS = {"Piecewise": "piecewise", "Breakable": "breakable"}
_NONE = "", None


class RunnerWatch:
    """The hooks run on the forward stream, so their copies end before the step's own output."""

    def __init__(self, recorder: Recorder, runner: Any, rank: WorkerLink, guard: Guard) -> None:
        self.launch: Launch | None = None  # while a live step runs
        # Of a runner's executors, the one that last ran. A platform may rename it in a subclass.
        self.executed: tuple[str, Any] = _NONE  # the name of its base class, and itself
        self.has_run = False
        self.path = "eager"  # of the last forward pass
        self._rank = rank
        self._pool = weakref.ref(runner.req_to_token_pool)
        self._checkpoints: Checkpoints | None = None  # while a forward saves some
        self._checks_logits = "device.finite" in rank.rules
        self._guard, self._paths = guard, Guard(recorder, "the record of paths", ["paths"])
        table.RUNNER.patch(
            runner, forward=around(self._on_forward), sample=guard.after(self._sampled)
        )

    def _on_forward(self, call: Call, /, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.executed = _NONE
        if self.launch:
            self._guard(self._before, self.launch, forward_batch)
        output = call(forward_batch, *args, **kwargs)
        self._paths(self._record, forward_batch)
        if self.launch:
            self._guard(self._after, self.launch, output)
        return output

    def _before(self, launch: Launch, batch: Any) -> None:
        self.has_run = True
        if launch.slots and len(batch.seq_lens) == len(launch.event.counts):
            extents = [] if batch.positions is None else [batch.seq_lens, batch.positions]
            launch.inputs = HostCopy([batch.out_cache_loc, *extents])
            if launch.saving:
                self._checkpoints = Checkpoints(self._pool(), batch, launch.saving)

    def _after(self, launch: Launch, output: Any) -> None:
        """Ahead of the sampler, which masks logits in place and may replace a NaN."""
        logits = getattr(output.logits_output, "next_token_logits", None)
        if self._checks_logits and logits is not None and len(logits) >= len(launch.event.counts):
            launch.finite = HostCopy([logits[: len(launch.event.counts)].amax(-1) < float("inf")])
        if self._checkpoints:
            launch.saved, self._checkpoints = self._checkpoints.compare(), None

    def _sampled(self, tokens: Any, *_: Any, **__: Any) -> None:
        if self.launch:
            self.launch.outputs = HostCopy([tokens.flatten()])

    def _record(self, batch: Any) -> None:
        (kind, executor), launch, rows = self.executed, self.launch, batch.batch_size
        padded_rows = rows
        tokens = padded = rows if batch.input_ids is None else len(batch.input_ids)
        path = "eager"
        if "Decode" in kind:
            path, padded_rows = "full", executor.bs
            padded = max(tokens, padded_rows * executor.captured_req_width)
        elif "Prefill" in kind:
            backend = type(executor.backend).__name__
            path = next((p for word, p in _PREFILL_PATHS.items() if word in backend), "full")
            padded = min((n for n in executor.capture_num_tokens if n >= tokens), default=tokens)
        elif "CPUGraph" in kind:
            path = "compiled"
        self.path = path
        if launch and not batch.forward_mode.is_target_verify():  # without the ranks' padding
            rows, tokens = len(launch.event.counts), sum(launch.event.counts)
        self._rank.send(Ran(self._rank.kind, path, rows, tokens, padded_rows, padded))
