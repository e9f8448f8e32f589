"""Hooks on what the model is fed and on what is sampled from its logits.

They run on the forward stream, outside any graph, and wait for nothing. SGLang penalises, masks and
normalises logits in place, so the check reads a copy, unless the step is plainly greedy.
"""

from functools import partial
from typing import Any

import torch

from infersan.events.device import Sighting
from infersan.instrument.hooks import Guard
from infersan.instrument.kernels.step_check_layout import Shape
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import options, table
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.values.check import Check, Sampled
from infersan.instrument.sglang.values.coverage import CHOICE, FINITE, INPUTS, RULES
from infersan.instrument.sglang.values.requests import Requests
from infersan.instrument.sglang.values.steps import Reading, Step
from infersan.instrument.sglang.worker.host_copies import recorded, upload
from infersan.instrument.sglang.worker.runner import RunnerWatch
from infersan.instrument.values.choices import Judging
from infersan.patches import Call, around

_LARGEST_COPY = 256 << 20  # bytes of logits
_WIDEST = 8  # tokens in a row of a verification, unless more drafts are configured


class DeviceWatch:
    def __init__(
        self, recorder: Recorder, scheduler: Any, runner: RunnerWatch, rank: WorkerLink
    ) -> None:
        self._recorder, self._runner = recorder, runner
        self._rules = [rule for rule in RULES if rule in rank.rules]
        self._guard = Guard(recorder, "the hook on device tensors", self._rules)
        self._step: Step | None = None  # the latest
        self._logits: Any = None  # as the model left them, while they are being sampled
        self._masked: Any = None
        self._is_attached = bool({INPUTS, CHOICE} & {*self._rules})
        if self._is_attached:
            self._guard(self._attach, scheduler)

    def _attach(self, scheduler: Any) -> None:
        from sglang.srt.constrained.base_grammar_backend import GrammarMask
        from sglang.srt.sampling.sampling_pipeline import VerifyStep

        recorder, runner = self._recorder, scheduler.tp_worker.model_runner
        shape, self._is_speculative = _shape(scheduler), not scheduler.spec_algorithm.is_none()
        self._samples = scheduler.is_generation and scheduler.pp_group.is_last_rank
        self._may_be_flat = options.read("model.load_format") == "dummy"
        self._check = Check(shape, partial(recorder.log.warning, "infersan: %s"))
        recorder.add(f"screens/{self._check.way}")
        gap = partial(self._gap, [CHOICE])
        self._judging = (
            Judging(shape, self._check.kept, None, gap) if CHOICE in self._rules else None
        )
        self._requests = Requests(self._judging, gap)
        self._counters = {rule: recorder.counter(f"checks/{rule}") for rule in self._rules}
        if scheduler.is_generation and not self._samples:
            self._gap([INPUTS], "the sampled tokens that a pipeline's first stage is fed")
        guard = self._guard
        table.FEEDING.patch(runner, forward=guard.before(self._fed), sample=around(self._on_sample))
        # On the classes, whose instances last for one step. A process has one scheduler.
        table.GRAMMAR_MASK.patch(GrammarMask, around(self._on_mask))
        if self._is_speculative:
            adjust, commit = guard.before(self._verifying), guard.after(self._verified)
            table.VERIFY.patch(VerifyStep, adjust=adjust, commit=commit)

    def _gap(self, rules: list[str], reason: str) -> None:
        self._recorder.not_covered([rule for rule in rules if rule in self._rules], reason)

    def begin(self, launch: Launch | None) -> None:
        """Ahead of each step, on the scheduler's stream."""
        self._logits = self._masked = None
        if launch and self._is_attached:
            self._guard(self._begin, launch)

    def _begin(self, launch: Launch) -> None:
        requests, earlier = self._requests, self._step
        if earlier and not (earlier.checked and earlier.checked.has_choices):
            requests.lose_tokens()
        requests.follow(launch)
        opener = partial(self._guard, self._open)
        self._step = launch.values = Step(requests.rows, requests.prompts(launch), opener, launch)

    def _fed(self, forward_batch: Any, *_: Any, **__: Any) -> None:
        """A drafter may run on the target's runner, ahead of the verification."""
        launch, is_verify = self._runner.launch, forward_batch.forward_mode.is_target_verify()
        if not launch or not (step := launch.values) or step.has_run:
            return
        if self._is_speculative and launch.event.is_decode and not is_verify:
            return
        step.has_run, step.width = True, -is_verify
        self._requests.take_turns()
        if self._requests.beams:
            self._gap([INPUTS, CHOICE], "steps with beam search")
            return
        step.reads_logits = self._samples and not forward_batch.is_prefill_only
        if INPUTS in self._rules and forward_batch.input_ids is not None:
            given = [forward_batch.input_ids, forward_batch.req_pool_indices]
            step.fed = self._runner.copy_of(forward_batch, given)

    def _live(self) -> Step | None:
        step, launch = self._step, self._runner.launch
        is_due = step and launch and launch.values is step and not step.checked
        return step if step and is_due and step.reads_logits else None

    def _on_sample(self, call: Call, /, output: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._sampling, output, batch)
        tokens = call(output, batch, *args, **kwargs)
        if self._logits is not None:
            self._guard(self._sampled, tokens, batch)
        return tokens

    def _sampling(self, output: Any, batch: Any) -> None:
        if not (step := self._live()) or step.width:
            return
        logits, facts = output.next_token_logits, batch.sampling_info.facts
        if not self._check.can_read(logits, len(step.rows)):
            self._gap([FINITE, CHOICE], "logits of an unknown type or layout")
        elif facts.all_greedy and not facts.edits_logits:
            self._logits = logits
        elif self._may_copy(logits, facts):
            self._logits = logits.clone()
        else:
            self._launch(step, logits, None)

    def _may_copy(self, logits: Any, facts: Any) -> bool:
        if facts.watermark:
            self._gap([CHOICE], "steps with a watermarked request")
        elif logits.dtype != torch.float32:
            self._gap([CHOICE], "logits that are sampled in half precision")
        elif logits.nbytes > _LARGEST_COPY:
            self._gap([CHOICE], f"steps with over {_LARGEST_COPY >> 20} MiB of logits")
        else:
            return True
        return False

    def _on_mask(self, call: Call, mask: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(mask, *args, **kwargs)
        if self._logits is not None:
            self._guard(self._mask, call, mask)
        return result

    def _mask(self, apply: Call, mask: Any) -> None:
        """A request that has no grammar is judged by the logits without any."""
        self._masked = self._logits.clone()
        apply(mask, self._masked)

    def _take(self) -> tuple[Any, Any]:
        logits, masked, self._logits, self._masked = self._logits, self._masked, None, None
        return logits, logits if masked is None else masked

    def _sampled(self, tokens: Any, batch: Any) -> None:
        (logits, masked), step = self._take(), self._live()
        if not (step and step.launch):
            return
        event, device, counts, positions = step.launch.event, logits.device, None, None
        if step.launch.unsampled in event.requests:
            counts = upload(
                [name != step.launch.unsampled for name in event.requests], device
            ).int()
        if self._requests.with_minimum and self._is_speculative:  # only the device knows them
            positions = batch.seq_lens.long() - 1
        elif self._requests.with_minimum:
            lasts = [start + n - 1 for start, n in zip(event.starts, event.counts, strict=True)]
            positions = upload(lasts, device)
        tokens = tokens.view(len(step.rows), 1)
        self._launch(step, logits, Sampled(masked, tokens, counts, None, positions))

    def _verifying(self, verify: Any, output: Any, **_: Any) -> None:
        if not (step := self._live()) or not step.width:
            return
        logits, rows = output.next_token_logits, verify.rows
        if rows.is_block:
            self._gap(RULES, "the verification of drafts that come in blocks")
            step.fed = None
            return
        step.width = rows.width
        is_whole = output.next_token_logits_layout is None
        if not (is_whole and self._check.can_read(logits, len(step.rows) * rows.width)):
            self._gap([FINITE, CHOICE], "logits of an unknown type or layout, such as shards")
        elif self._may_copy(logits, verify.batch.sampling_info.facts):
            self._logits = logits.clone()
        else:
            self._gap([FINITE], "verifications whose choices are not judged")

    def _verified(self, accept: Any, verify: Any, *_: Any, **__: Any) -> None:
        """The check gets the lines of each row's accepted path through its tree of drafts."""
        (logits, masked), step = self._take(), self._live()
        if logits is None or not step:
            return
        rows, path = verify.rows, accept.accept_rows()
        lines = path.flatten().clamp(0, logits.shape[0] - 1)
        on_path = logits.index_select(0, lines)
        sampled = Sampled(
            on_path if masked is logits else masked.index_select(0, lines),
            accept.tokens.index_select(0, lines).view(path.shape),
            accept.accept_lens.int().contiguous(),
            rows.draft_tokens.flatten().index_select(0, lines).int(),
            rows.positions.index_select(0, lines).long() if self._requests.with_minimum else None,
        )
        self._launch(step, on_path, sampled)

    def _launch(self, step: Step, logits: Any, sampled: Sampled | None) -> None:
        step.rules = [each.rules for each in step.rows]
        step.checked = self._check.launch(self._requests, self._judging, logits, sampled)
        step.done = recorded(self._check.shape.device)

    def _open(self, step: Step) -> list[Sighting]:
        if not step.has_run:
            self._gap(RULES, "steps that run the model in a way of their own")
        reading = Reading(step, self._gap)
        seen = reading.inputs() + reading.choices(may_be_flat=self._may_be_flat)
        if step.checked:
            self._check.release(step.checked.page)
        for rule, counter in self._counters.items():
            self._recorder.counts[counter] += reading.checks[rule]
        return seen


def _shape(scheduler: Any) -> Shape:
    table = scheduler.req_to_token_pool.req_to_token
    seats, longest = table.shape
    width = 1
    if not scheduler.spec_algorithm.is_none():
        width = max(_WIDEST, options.read("spec.speculative_num_draft_tokens") or 0)
    return Shape(
        table.device, (), max(2, seats * width), longest, seats, scheduler.model_config.vocab_size
    )
