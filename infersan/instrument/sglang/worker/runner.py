"""Hooks on the model runner: the path that a step took, its inputs and its samples."""

import weakref
from typing import Any

from infersan.events import Ran
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import table
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.worker import states
from infersan.instrument.sglang.worker.checkpoints import Checkpoints
from infersan.instrument.sglang.worker.host_copies import FedCopy, HostCopy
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
        self.follows_states = self.follows_hits = False  # of a recurrent model
        self.path = "eager"  # of the last forward pass
        self._rank = rank
        self._fed: FedCopy | None = None  # of the forward that is running
        self._width = 1  # the logits of each request in the forward that is running
        self._pool = weakref.ref(runner.req_to_token_pool)
        self._checkpoints: Checkpoints | None = None  # while a forward saves some
        self._checks_logits = "device.finite" in rank.rules
        self._guard, self._paths = guard, Guard(recorder, "the record of paths", ["paths"])
        table.RUNNER.patch(
            runner, forward=around(self._on_forward), sample=guard.after(self._sampled)
        )

    def copy_of(self, batch: Any, tensors: list[Any]) -> HostCopy:
        """Of some that the forward pass of `batch` is about to be given."""
        if not self.launch:
            return HostCopy(tensors)
        self._fed = self._fed or FedCopy(batch)
        return self._fed.of(tensors)

    def _on_forward(self, call: Call, /, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.executed = _NONE
        if self.launch:
            self._guard(self._before, self.launch, forward_batch)
        output = call(forward_batch, *args, **kwargs)
        self._fed = None
        self._paths(self._record, forward_batch)
        if self.launch:
            self._guard(self._after, self.launch, output)
        return output

    def _before(self, launch: Launch, batch: Any) -> None:
        self.has_run = True
        is_verifying = batch.forward_mode.is_target_verify()
        self._width = batch.spec_info.draft_token_num if is_verifying else 1
        if launch.slots and len(batch.seq_lens) == len(launch.event.counts):
            extents = [] if batch.positions is None else [batch.seq_lens, batch.positions]
            if extents and is_verifying and _are_chains(batch.spec_info):
                extents.append(batch.input_ids)
            launch.inputs = self.copy_of(batch, [batch.out_cache_loc, *extents])
            if self.follows_states:
                hits = self.follows_hits
                launch.states = states.read(launch, self._pool(), batch, follows_hits=hits)
            if launch.saving:
                self._checkpoints = Checkpoints(self._pool(), batch, launch.saving)

    def _after(self, launch: Launch, output: Any) -> None:
        """Ahead of the sampler, which masks logits in place and may replace a NaN."""
        logits = getattr(output.logits_output, "next_token_logits", None)
        logits = None if launch.values and launch.values.reads_logits else logits
        rows = len(launch.event.counts) * self._width
        if self._checks_logits and logits is not None and len(logits) >= rows:
            highest = logits[:rows].unflatten(0, (-1, self._width)).amax((1, 2))
            launch.finite = HostCopy([highest < float("inf")])
        if self._checkpoints:
            launch.saved, self._checkpoints = self._checkpoints.compare(), None

    def _sampled(self, tokens: Any, *_: Any, **__: Any) -> None:
        """The check of values sees them too, but the ledger must not lose any if that fails."""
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


def _are_chains(drafts: Any) -> bool:
    """Whether a row's accepted tokens must be its first drafts. A benchmark may make them up."""
    from sglang.srt.environ import envs

    return getattr(drafts, "tree_topk", 0) == 1 and envs.SGLANG_SIMULATE_ACC_LEN.get() <= 0
