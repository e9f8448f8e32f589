"""Tells the record of a scheduler's collectives which step and phase each belongs to."""

import sys
import threading
from typing import TYPE_CHECKING, Any

from infersan.catalog import COLLECTIVE_RULES
from infersan.events.collectives import ON_HOST
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import messages, options, table
from infersan.instrument.torch import patch_distributed, runs
from infersan.patches import Call, around

if TYPE_CHECKING:
    from infersan.instrument.sglang.distributed.agreement import Agreement

_CALLS, _STALL = ["collective.sequence", "collective.stall"], ["collective.stall"]
_AGREEMENT = ["collective.agreement"]

_watch: "ParallelWatch | None" = None


def install(recorder: Recorder) -> None:
    """The record begins with SGLang's first group, so that it is there when graphs are captured."""
    guard = Guard(recorder, "the hook on SGLang's groups", COLLECTIVE_RULES)

    def follow(coordinator: Any) -> None:
        global _watch
        import torch.distributed as dist

        if _watch is None and dist.get_world_size() > 1 and not _is_elastic():
            runs.join(recorder, dist.get_world_size())
            _watch = ParallelWatch(recorder, guard, coordinator.device)
        if _watch:
            _watch.follow(coordinator)

    def on_group(call: Call, coordinator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(coordinator, *args, **kwargs)
        guard(follow, coordinator)
        if _watch and not guard.on:
            _watch.retire()
        return result

    patch_distributed("init_process_group", runs.offer(recorder))
    table.NEW_GROUP.on_import(recorder, around(on_group))


def attach(recorder: Recorder, scheduler: Any, rank: WorkerLink) -> "ParallelWatch | None":
    if _is_elastic():
        recorder.not_covered(COLLECTIVE_RULES, "groups whose members change while they serve")
    if _watch:
        _watch.serve(scheduler, rank)
    return _watch


class ParallelWatch:
    """The phase is `setup`, in which no wait is a stall, until the scheduler is built and while
    it handles a control request. Between steps there is none."""

    def __init__(self, recorder: Recorder, guard: Guard, device: Any) -> None:
        from infersan.instrument.torch.loop import LoopGroups

        self._recorder, self._guard = recorder, guard
        self._layout = layout = _context().get_parallel()
        self._leads = not (layout.pp_rank or layout.attn_cp_rank or layout.attn_tp_rank)
        recorder.open("engine core" if self._leads else "worker")
        self._groups = LoopGroups(recorder, layout.tp_size)
        # A saved graph would write to this process's addresses in another.
        is_saved = options.read("exec.graph.cuda_graph_persistence")
        self._groups.follow_device(device, in_graphs=not is_saved)
        self._forward_stream: int | None = None  # if the loop itself runs on another
        self._watch = watch = self._groups.watch
        self._context = watch.context
        self._agreement: Agreement | None = None
        self._compares = Guard(recorder, "the comparison of collectives' results", _AGREEMENT)
        watch.busy = False
        self._excuse("starting")

    def follow(self, coordinator: Any) -> None:
        from infersan.instrument.sglang.distributed import communicators

        if coordinator.world_size < 2:
            return
        groups, name = self._groups, self._name(coordinator)
        groups.name(coordinator.device_group, name)
        groups.name(coordinator.cpu_group, name + ON_HOST)
        if coordinator.unique_name != "world:0":
            groups.reserve(coordinator.device_group)
        communicators.attach(groups, coordinator)
        if coordinator.unique_name == "tp:0" and coordinator.device.type == "cpu":
            communicators.attach_shared_memory(groups, coordinator)
        if name.startswith("tp:") and not self._agreement and runs.share(self._recorder):
            self._compares(self._compare, coordinator)

    def retire(self) -> None:
        """A rank that follows only some of its groups would look guilty in the others."""
        self._watch.journal.beat("retired")

    def serve(self, scheduler: Any, rank: WorkerLink) -> None:
        layout = self._layout
        self._watch.serve(layout.dp_rank or 0, rank.source, leads_replica=self._leads)
        self._note_unseen(layout)
        if self._groups.marks and options.read("schedule.launches_before_result"):
            self._forward_stream = scheduler.forward_stream.cuda_stream
        table.LOOP.patch(
            scheduler,
            run_event_loop=around(self._on_loop),
            _process_input_request=around(self._on_input),
            on_idle=around(self._on_idle),
        )
        self._excuse("")

    def begin(self, step: int, tokens: int, phase: str) -> None:
        self._watch.busy = True
        self._context.set(step, tokens, 0, phase)
        if self._agreement:
            self._compares(self._agreement.begin, step, phase != "dummy")

    def end(self) -> None:
        if self._agreement and sys.exc_info()[0] is None:  # a step that failed waits for nobody
            self._compares(self._agreement.end)
        if self._groups.marks:
            self._groups.marks.end(self._context.step, self._forward_stream)
        self._watch.busy = False
        self._context.set(self._context.step, 0, 0, "")

    def _name(self, coordinator: Any) -> str:
        """The rules hold a group that is named `tp:` to one batch, and one count of steps."""
        kind, _, number = coordinator.unique_name.partition(":")
        if self._layout.attn_dp_size > 1 and kind in ("tp", "attention_tp"):
            return f"tp across replicas:{number}" if kind == "tp" else f"tp:attention:{number}"
        return str(coordinator.unique_name)

    def _compare(self, coordinator: Any) -> None:
        from infersan.instrument.sglang.distributed.agreement import Agreement

        if _AGREEMENT[0] in options.review(self._recorder):
            return
        hidden_too = self._layout.attn_cp_size == 1
        self._agreement = Agreement(self._groups, coordinator, hidden_too=hidden_too)

    def _excuse(self, reason: str) -> None:
        self._watch.excuse = reason
        self._context.set(self._context.step, 0, 0, "setup" if reason else "")

    def _on_loop(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """SGLang swallows a scheduler's exception and has every process killed, so the last look
        cannot wait for the exit."""
        self._watch.thread = threading.get_ident()
        try:
            return call(*args, **kwargs)
        except Exception:
            self._guard(self._watch.stop, "exited")
            raise
        finally:
            self._guard(self._watch.stop, "stopping")

    def _on_input(self, call: Call, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A weight update or a profile's dump takes each rank its own time."""
        if messages.kind(request).is_work:
            return call(request, *args, **kwargs)
        self._excuse(f"handling {type(request).__name__}")
        try:
            return call(request, *args, **kwargs)
        finally:
            self._excuse("")

    def _on_idle(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._context.step:  # or a hang hours later would name the last step's requests
            self._context.set(0, 0, 0, self._context.phase)
        return call(*args, **kwargs)

    def _note_unseen(self, layout: Any) -> None:
        from sglang.srt.environ import envs

        note, settings = self._recorder.not_covered, _context().get_exec()
        on_cpu = _context().get_device().device == "cpu"
        note(_CALLS, "collectives of SGLang's other threads, such as HiCache's prefetch")
        if not on_cpu:
            note(_CALLS, "kernels that communicate by themselves, such as FlashInfer's fused norm")
        if (backend := settings.moe.moe_a2a_backend) != "none":
            note([*_CALLS, "stage.sizes"], f"the all-to-all kernels of {backend}")
        if envs.SGLANG_OPT_SCHEDULER_SHM_SYNC.get():
            note(_STALL, "waits between steps, under SGLANG_OPT_SCHEDULER_SHM_SYNC")
        hides = envs.SGLANG_ENABLE_CUDA_GRAPH_DEDUP.get()
        if hides or settings.graph.cuda_graph_persistence == "load":
            note(_CALLS, "collectives in graphs that are deduplicated, or loaded from an archive")
            self._watch.may_miss_calls = lambda: True
        elif on_cpu and settings.graph.enable_torch_compile:
            note(_CALLS, "gloo's collectives in compiled code")
            self._watch.may_miss_calls = lambda: True
        if self._recorder.settings.deep:
            note(_AGREEMENT, "steps that replay a graph or run compiled code")
            if layout.pp_size > 1 or layout.attn_dp_size > 1:
                note(_AGREEMENT, "groups other than the tensor-parallel one of a replica")


def _context() -> Any:
    return sys.modules["sglang.srt.runtime_context"]


def _is_elastic() -> bool:
    return bool(_context().get_exec().moe.elastic_ep_backend)
