"""Tells the record of a worker's collectives which step, phase and stage each belongs to."""

import sys
import threading
import weakref
from typing import Any

from infersan.events.collectives import Declared, Fingerprint
from infersan.events.process import WorkersEnding
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import runs
from infersan.instrument.vllm import compat, duties, options, table
from infersan.patches import Call, around

_watch: "weakref.ref[ParallelWatch] | None" = None


def is_parallel(config: Any) -> bool:
    parallel = config.parallel_config
    return bool(parallel.world_size * parallel.data_parallel_size > 1)


def join_run(recorder: Recorder, config: Any) -> None:
    """A worker that was started apart takes the run of its replica's first rank, which is on the
    scheduler's host."""
    runs.join(recorder, config.parallel_config.world_size)


def on_group(call: Call, coordinator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a group that is made after the worker."""
    result = call(coordinator, *args, **kwargs)
    if watch := _watch and _watch():
        watch.guard(watch.follow, coordinator)
    return result


def on_stage(call: Call) -> Call:
    """Micro-batches run on threads of their own, one at a time. This is called at each switch."""

    def on_switch(micro_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if watch := _watch and _watch():
            watch.guard(watch.switch, micro_batch.id)
        return call(micro_batch, *args, **kwargs)

    return on_switch


def look_at_dead_workers(recorder: Recorder) -> None:
    lock = threading.Lock()  # a second caller must not end the process under the first

    def look(executor: Any, *_: Any, **__: Any) -> None:
        if sys.is_finalizing() or not lock.acquire(timeout=5):
            return
        try:
            pids = [worker.proc.pid for worker in getattr(executor, "workers", None) or ()]
            is_asked = getattr(executor, "shutting_down", False)
            if pids and not is_asked and is_parallel(executor.vllm_config):
                engine = executor.parallel_config.data_parallel_index
                recorder.sync(WorkersEnding(pids, engine, recorder.requests_in_flight()))
        finally:
            lock.release()

    def before_notice(core: Any) -> None:
        """The front end kills a core that says it is dead, which would pass for an orderly stop."""
        look(getattr(core, "model_executor", None))

    guard = Guard(recorder, "the look at dead workers", table.EXECUTOR_END.rules)
    table.EXECUTOR_END.on_import(recorder, guard.before(look))
    table.CORE_END.on_import(recorder, guard.before(before_notice))


def attach(
    recorder: Recorder, worker: Any, rank: WorkerLink, guard: Guard
) -> "ParallelWatch | None":
    import torch.distributed as dist

    off = options.review(recorder, worker.vllm_config)
    if "collective.sequence" not in off and dist.is_initialized() and dist.get_world_size() > 1:
        return ParallelWatch(recorder, worker, rank, guard, off)
    return None


class ParallelWatch:
    def __init__(
        self, recorder: Recorder, worker: Any, rank: WorkerLink, guard: Guard, off: list[str]
    ) -> None:
        global _watch
        from vllm.distributed import parallel_state

        from infersan.instrument.torch.groups import Groups
        from infersan.instrument.vllm.distributed.agreement import Agreement

        self.guard = guard
        self._rank = rank
        self._runner = weakref.proxy(worker.model_runner)
        self._groups = Groups(recorder, compares_results=False)
        self._groups.follow_device(worker.device)
        self._watch = watch = self._groups.watch
        self._context = watch.context
        self._thread = watch.thread
        self._drafter_followed = False
        self._declared_in = 0
        if worker.vllm_config.parallel_config.tensor_parallel_size > 1:
            duties.of_collectives(recorder, self._groups.world, rank)
        self._step = 0, 0, ""
        self._agreement = Agreement(recorder, self._runner)
        self._compares = "collective.agreement" not in off
        writer = recorder.open("worker")
        self._counts, self._two_stage = writer.counts, writer.counter("paths/two-stage")
        self._sized = writer.counter("checks/stage.sizes")
        self._split_in = 0
        self.end()
        engine = worker.vllm_config.parallel_config.data_parallel_index
        watch.serve(engine, rank.source, leads_replica=worker.rank == 0)
        for reference in list(parallel_state._groups.values()):
            if (coordinator := reference()) and hasattr(coordinator, "device_group"):
                self.follow(coordinator)
        _watch = weakref.ref(self)
        table.WORKER_END.patch(worker, guard.before(lambda *_, **__: watch.stop("stopping")))

    def follow(self, coordinator: Any) -> None:
        from infersan.instrument.vllm.distributed import communicators

        communicators.attach(self._groups, coordinator, self._on_declared)

    def begin(self, number: int, step: Any) -> None:
        """The step's number is part of what ranks compare, so it is set whatever else fails."""
        tokens, phase = self.guard(self._describe, number, step) or (0, "mixed")
        self._step = number, tokens, phase
        self.resume()

    def _describe(self, number: int, step: Any) -> tuple[int, str]:
        counts, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        tokens = step.total_num_scheduled_tokens
        if not self._drafter_followed:
            self._drafter_followed = True
            table.DRAFTER.patch(compat.drafter_of(self._runner), around(self._on_propose))
        if self._compares:
            self._agreement.begin(number, tokens)
        if tokens == len(counts) + sum(map(len, drafts.values())):
            return tokens, "verify" if drafts else "decode"
        return tokens, "mixed" if drafts or 1 in counts.values() else "prefill"

    def begin_dummy(self) -> None:
        self._watch.busy = True
        self._context.set(0, 0, 0, "dummy")

    def resume(self) -> None:
        """A step is two calls: one runs the model, and one samples."""
        step, tokens, phase = self._step
        self._watch.thread = self._thread = threading.get_ident()
        self._watch.busy = True
        self._context.set(step, tokens, 0, phase)

    def end(self) -> None:
        if self._groups.marks and self._context.phase not in ("", "setup"):
            self._groups.marks.end(self._context.step)
        self._watch.thread, self._watch.busy = self._thread, False
        self._context.set(self._context.step, 0, 0, "setup")

    def fingerprints(self) -> list[Fingerprint]:
        return self._agreement.end()

    def switch(self, stage: int) -> None:
        context = self._context
        self._watch.thread = threading.get_ident()
        context.set(context.step, context.tokens, stage, context.phase)
        if stage and self._rank.kind == "live" and self._split_in != context.step:
            self._split_in = context.step
            self._counts[self._two_stage] += 1

    def _on_declared(self, what: str, rows: int, declared: int) -> None:
        context = self._context
        self._counts[self._sized] += context.phase != "setup"
        if rows != declared and context.phase != "setup" and self._declared_in != context.step + 1:
            self._declared_in = context.step + 1
            fact = Declared(what, context.stage, rows, declared)
            self._watch.declared(fact, self._groups.world)

    def _on_propose(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        context, phase = self._context, self._context.phase
        context.set(context.step, context.tokens, 0, "setup" if phase == "setup" else "draft")
        try:
            return call(*args, **kwargs)
        finally:
            context.set(context.step, context.tokens, 0, phase)
