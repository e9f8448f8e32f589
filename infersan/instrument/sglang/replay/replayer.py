"""A rank's side of a replay: runs one chunk through the model runner.

It enters below `ModelRunner.forward`, which counts the pass for metrics and profiles. Nothing is
sampled, so no generator moves and no drafter runs.
"""

import contextlib
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.runtime_context import get_forward

from infersan.events.replay import Readings
from infersan.instrument.hooks import Guard
from infersan.instrument.replay.auditor import NO_ROOM
from infersan.instrument.replay.modules import ModuleLook
from infersan.instrument.replay.orders import LOOKING, Answer
from infersan.instrument.sglang import table
from infersan.instrument.sglang.replay import batches, recordings
from infersan.instrument.sglang.replay.orders import Chunk, Subject
from infersan.instrument.sglang.replay.ranks import Ranks
from infersan.instrument.sglang.replay.reserve import Reserve
from infersan.instrument.sglang.replay.room import Room
from infersan.instrument.sglang.scheduler import scrubber
from infersan.patches import Call, undo

OTHER_LOGITS = "a model that makes its logits in a way of its own"
# Most of its models say so only inside their loaders.
_PACKED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_REFUSALS = "", NO_ROOM, "its adapter is not on the device", "broken"


class Replayer:
    def __init__(self, scheduler: Any, ranks: Ranks, guard: Guard, *, leads: bool) -> None:
        """`scheduler` is a weak proxy."""
        self._scheduler, self._ranks, self._guard, self._leads = scheduler, ranks, guard, leads
        self._runner = runner = scheduler.tp_worker.model_runner
        self._heads = [each for each in runner.model.modules() if isinstance(each, LogitsProcessor)]
        allocator, rows = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
        self.room = Room(allocator, rows, guard)
        self.reserve = Reserve(allocator, scheduler.tree_cache, rows)
        self._subject: Subject | None = None

    @property
    def verifies_alike(self) -> bool:
        """Whether drafts are verified with the head that a prefill has."""
        return all(head.verify_lm_head is None for head in self._heads)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """On the forward stream, and with no step in flight: those still read the runner's buffers,
        and they and copies to the host may use slots that are free by now."""
        scheduler = self._scheduler
        scheduler.device_module.synchronize()
        with scheduler.device_module.stream(scheduler.forward_stream):
            try:
                yield
            finally:
                self._drain()

    def _drain(self) -> None:
        if self._runner.device != "cpu":
            self._scheduler.forward_stream.synchronize()

    def run(self, chunk: Chunk) -> Answer:
        """Never raises. No rank enters the model's collectives unless all can."""
        answer = Answer()
        if chunk.evicts:
            self._despite_guard(self.reserve.keep, chunk.replay.end)
        else:
            self._despite_guard(self.reserve.release)
        with contextlib.ExitStack() as stack:
            batch, level = self._guard(self._prepare, chunk, stack) or (None, len(_REFUSALS) - 1)
            if level := self._ranks.worst(level):
                answer.refusal = _REFUSALS[level]
            else:
                self._guard(self._run, chunk, batch, answer)
                if chunk.replay.way == "as loaded":
                    self._guard(_add_shares, answer, self._ranks.gather(answer.modules)[1:])
            self._despite_guard(stack.close)
        if level or chunk.end == chunk.replay.end:
            self._despite_guard(self.reserve.release)
        if answer.refusal or chunk.end == chunk.replay.end:
            self._guard(self.room.release)
            self._subject = None
        answer.is_broken = not self._guard.on or answer.refusal == _REFUSALS[-1]
        return answer

    def _despite_guard(self, call: Call, *args: Any) -> None:
        try:
            call(*args)
        except Exception as error:
            self._guard.trip(error)

    def _prepare(self, chunk: Chunk, stack: contextlib.ExitStack) -> tuple[Any, int]:
        scheduler, room, adapters = self._scheduler, self.room, self._runner.lora_manager
        self._subject = subject = chunk.subject or self._subject
        assert subject
        stack.enter_context(self.alone())
        if chunk.subject:
            room.take(chunk.replay.end)
        if not (room.is_free() and (rows := scheduler.req_to_token_pool.free_slots)):
            return None, 1
        # To load it would put another out.
        if adapters and subject.adapter not in adapters.memory_pool.uid_to_buffer_id:
            return None, 2
        # As ahead of any prefill: it may wait in buffers that a forward pass overwrites.
        scheduler.future_map.flush_deferred_relay()
        scheduler.tp_worker.set_hicache_consumer(-1)
        if room.window is not None:
            windows = scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping
            stack.callback(windows.index_copy_, 0, room.slots, windows[room.slots])
            windows[room.slots] = room.window
        self._hide(stack, is_eager=chunk.replay.way in LOOKING)
        return batches.build(scheduler, chunk, subject, room, rows[0]), 0

    def _hide(self, stack: contextlib.ExitStack, *, is_eager: bool) -> None:
        """From the parts of SGLang that count on each forward pass being the scheduler's."""
        runner = self._runner
        # The scheduler would take our pass's event for that of its next step.
        names = ["device_timer", "shared_read_done_event"]
        for name in names + ["decode_cuda_graph_runner", "prefill_cuda_graph_runner"] * is_eager:
            stack.callback(setattr, runner, name, getattr(runner, name))
            setattr(runner, name, None)
        stack.enter_context(get_global_expert_distribution_recorder().disable_this_region())

    def _run(self, chunk: Chunk, batch: Any, answer: Answer) -> None:
        began, runner, way, rows = perf_counter(), self._runner, chunk.replay.way, chunk.rows
        look = ModuleLook(runner.model, self._guard, rows, rows.stop)
        look.packed |= _PACKED
        is_read = rows.start < rows.stop
        reads, seen = (
            is_read and (way in LOOKING if self._leads else way == "as loaded"),
            list[Any](),
        )
        with contextlib.ExitStack() as hooks:
            if way in LOOKING:
                hooks.enter_context(look.hooked(reads=reads, jitters=way == "jittered"))
            hooks.callback(seen.clear)  # they may be in memory that SGLang has borrowed from graphs
            keep = self._guard.after(lambda logits, *_, **__: seen.append(logits.clone()))
            for head in self._heads if self._leads and batch.return_logprob else ():
                hooks.callback(undo, table.HEAD.patch(head, keep))
            with get_forward().scoped(forward_batch=batch):
                last = runner._forward_raw(batch, None).logits_output.next_token_logits[:1]
            if last.isnan().any():  # it would pass to the slots' next user
                scrubber.zero(self._scheduler, self.room.slots[: chunk.end])
                answer.is_finite = False
            elif self._leads and is_read:
                self._read(chunk, torch.cat(seen or [last]), last, answer)
        if reads:
            answer.modules, answer.widths = look.projections(), look.widths
            for name, module in runner.model.named_modules():
                if hasattr(module, "attn_boundary"):  # it returns its output less the residual
                    answer.widths.pop(name, None)
        self._drain()
        answer.seconds = perf_counter() - began

    def _read(self, chunk: Chunk, logits: Any, last: Any, answer: Answer) -> None:
        """`last` is what the model itself made of the last row of `logits`."""
        assert self._subject
        first = chunk.start + chunk.rows.start
        served = torch.tensor(self._subject.tokens[first + 1 : chunk.end + 1]).to(logits.device)
        if logits.isnan().any():
            answer.is_finite = False
        elif len(logits) != len(served) or not torch.equal(logits[-1:].to(last.dtype), last):
            answer.refusal = OTHER_LOGITS
        else:
            scores = logits.log_softmax(-1, dtype=torch.float32).gather(1, served[:, None])[:, 0]
            sample = recordings.projections(recordings.columns(logits))
            answer.readings = Readings(first, sample, scores.cpu().numpy())


def _add_shares(answer: Answer, others: list[dict[str, Any]]) -> None:
    """SGLang leaves the sum over ranks to a later module. The other ranks' share becomes a second
    output, since the checker compares both a module's first output and the sum of all."""
    for name, own in answer.modules.items() if others else ():
        shares = [each[name] for each in others if name in each]
        if own.shape[1] == 1 and [each.shape for each in shares] == [own.shape] * len(others):
            answer.modules[name] = np.concatenate([own, np.sum(shares, axis=0)], axis=1)
