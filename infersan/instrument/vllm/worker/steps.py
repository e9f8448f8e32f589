"""Hooks on a worker: the schedule that it gets, why it runs the model, and its answer."""

import contextlib
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, DEVICE_RULES, TRANSFER_RULES
from infersan.events import (
    MemoryChange,
    NewRequest,
    Prepared,
    StateCalls,
    StepHeader,
    WorkerSchedule,
)
from infersan.events.content import Mismatch
from infersan.events.device import Sighting
from infersan.events.reports import RankReport
from infersan.instrument.hooks import Guard
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat, options, table
from infersan.instrument.vllm.compat import drafter, ray_graph
from infersan.instrument.vllm.compat.seeds import Seeds
from infersan.instrument.vllm.distributed import parallel
from infersan.instrument.vllm.transfer.worker_side import WorkerConnector
from infersan.instrument.vllm.worker import adapters, memory, recurrent, relay, sampling, sleep
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.instrument.vllm.worker.runner_v2 import V2Reader
from infersan.instrument.vllm.worker.state_copies import CopyReader
from infersan.patches import Call, around, unbound
from infersan.records import RunKind
from infersan.settings import Mode

RULES = ["step.inputs"]
_DEVICE_RULES = [*DEVICE_RULES, "sampler.choice"]
_AUDIT_RULES = ["model.replay", "model.reference"]
_GRAPH_RULES = ["graph.batch", "graph.addresses", "graph.shadow"]


def _follow_graphs(recorder: Recorder, worker: Any, reader: RunnerReader, rank: WorkerLink) -> Any:
    config = worker.vllm_config
    if config.model_config.enforce_eager or config.device_config.device_type == "cpu":
        return None
    if config.device_config.device_type != "cuda":
        recorder.not_covered(_GRAPH_RULES, "graphs of devices other than CUDA's")
        return None
    from infersan.instrument.vllm.worker.graphs import GraphWatch  # it needs torch

    return GraphWatch(recorder, worker, reader, rank)


def _follow_device(recorder: Recorder, worker: Any, reader: RunnerReader) -> Any:
    from infersan.instrument.vllm.worker.device.launches import DeviceWatch  # it needs torch

    return DeviceWatch(recorder, worker, reader)


def _follow_content(recorder: Recorder, worker: Any, reader: RunnerReader, rank: WorkerLink) -> Any:
    from infersan.instrument.vllm.worker.content.patrol import CachePatrol  # it needs torch

    is_on = "kv.content" in rank.rules
    return CachePatrol(recorder, worker, reader.runner, rank) if is_on else None


def _follow_audits(recorder: Recorder, worker: Any, watch: "WorkerWatch") -> Any:
    from infersan.instrument.vllm.replay.replayer import Replayer  # it needs torch

    is_on = _AUDIT_RULES[0] in watch.reader.rank.rules and isinstance(watch.reader, V2Reader)
    return Replayer(recorder, worker, watch) if is_on else None


class WorkerWatch:
    """Live steps are those that carry a scheduler's header: warm-up sends invented ones."""

    def __init__(self, recorder: Recorder, worker: Any, reader: type[RunnerReader]) -> None:
        config, runner = worker.vllm_config, worker.model_runner
        self._recorder = recorder
        self._vocabulary = config.model_config.get_vocab_size()
        self._guard = Guard(
            recorder,
            "the worker hook",
            [*RULES, *_GRAPH_RULES, *_DEVICE_RULES, *sleep.RULES, "kv.content"],
        )
        self._obeying_guard = Guard(recorder, "the scheduler's orders to a worker", _GRAPH_RULES)
        self.adapter_guard = Guard(recorder, "the hook on adapter loads", ["kv.identity"])
        self.transfer_guard = Guard(recorder, "the hook on the worker's connector", TRANSFER_RULES)
        # Its own: the scheduler relies on reports of transfers, whatever else is switched off.
        self._relay_guard = Guard(recorder, "the way back to the scheduler", RULES + TRANSFER_RULES)
        self._connector: WorkerConnector | None = None
        engine = config.parallel_config.data_parallel_index
        without = COLLECTIVE_RULES + ([] if config.kv_transfer_config else TRANSFER_RULES)
        off = options.review(recorder, config)
        self._rank = WorkerLink(recorder, worker.rank, engine, without + off)
        # The first is sent even if empty: it tells the scheduler that we are here.
        self._report: RankReport | None = RankReport(worker.rank)
        self._is_apart = False  # from the scheduler's process, and with a way back to it
        self.reader = reader(runner, self._rank, self._guard)
        self._state_guard = Guard(recorder, "the hook on recurrent layers", recurrent.RULES)
        self._states: recurrent.StateReader | None = None
        self._copies: CopyReader | None = None
        self._captured: Callable[[], StateCalls | None] | None = None
        # Without infersan nobody would ask this rank for its output, so it need not make one.
        self._unheard = not (
            worker.is_driver_worker or config.kv_transfer_config or config.ec_transfer_config
        )
        self._checks = "step.inputs" not in off and not options.only_encodes(config)

        self._parallel: parallel.ParallelWatch | None = None
        self._parallel_guard = Guard(recorder, "the hook on collectives", COLLECTIVE_RULES)
        if parallel.is_parallel(config):
            parts = recorder, worker, self._rank, self._parallel_guard
            self._parallel = self._parallel_guard(parallel.attach, *parts)

        self._graphs = Guard(recorder, "the hook on CUDA graphs", _GRAPH_RULES)(
            _follow_graphs, recorder, worker, self.reader, self._rank
        )
        self.device = Guard(recorder, "the device's checks", _DEVICE_RULES)(
            _follow_device, recorder, worker, self.reader
        )
        self._sleep = sleep.SleepWatch(recorder, worker, self.reader, self._rank)
        self.memory = memory.MemoryWatch(recorder, worker, self.reader.runner)
        from infersan.instrument.vllm.worker.weight_patrol import WeightPatrol  # it needs torch

        is_on = "weights.content" in self._rank.rules
        self._weights = WeightPatrol(recorder, worker, self.reader.runner, is_on=is_on)
        worker._infersan = self
        self.content = Guard(recorder, "the hook on the cache's content", ["kv.content"])(
            _follow_content, recorder, worker, self.reader, self._rank
        )
        self._guard.on_trip += [self.content.forget] if self.content else []
        self._replayer = Guard(recorder, "the replay of requests", _AUDIT_RULES)(
            _follow_audits, recorder, worker, self
        )
        self._header: StepHeader | None = None
        if sampling.scales_drafts(config):
            recorder.not_covered(RULES, "the scaled temperature at which drafts are sampled")
        self._mode, self._keeps_seeds, self._runner = "", False, weakref.ref(runner)
        self._follow(recorder.settings.mode)

        stepped: Any = ray_graph.Stage(runner) if ray_graph.is_used(config) else worker
        table.STEPS.patch(stepped, execute_model=self._on_execute, sample_tokens=self._on_sample)
        table.IDLE_STEP.patch(worker, around(self._labelled, "dummy"))
        for row in table.CAPTURE, table.TRIAL_CAPTURE:
            row.patch(runner, around(self._labelled, "capture"))

    def _follow(self, mode: Mode) -> None:
        recorder = self._recorder
        if mode is not recorder.settings.mode:
            recorder.switch(mode)
        if mode is Mode.CONTAIN and not self._keeps_seeds:
            self._keeps_seeds, seeds = True, Guard(recorder, "the hook on seeded generators", [])
            seeds(Seeds, self._runner(), seeds)

    def _on_execute(self, call: Call) -> Call:
        rank, guard, (cls, alive) = self._rank, self._guard, unbound(call, "execute_model")

        def on_execute(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            header = getattr(scheduler_output, "infersan", None)
            if header is None:
                if self.content:  # the step may write any block
                    self.content.forget()
                return call(scheduler_output, *args, **kwargs)
            self.reader.is_ordered_eager = header.eager  # all ranks must, whatever is switched off
            guard(self._scheduled, scheduler_output, header)
            if self._graphs or header.scrub:
                self._obeying_guard(self._obey, header)
            rank.kind = "live"
            if self._parallel:
                self._parallel.begin(header.step, scheduler_output)
            if self._connector:
                self._connector.before_step(scheduler_output, header.sender.relayed)
            try:
                output = cls.execute_model(alive(), scheduler_output, *args, **kwargs)
            finally:
                rank.kind = "dummy"
                if self._parallel:
                    self._parallel.end()
            return self._answer(output)

        return on_execute

    def _on_sample(self, call: Call) -> Call:
        cls, alive = unbound(call, "sample_tokens")

        def on_sample(*args: Any, **kwargs: Any) -> Any:
            if self._rank.kind == "warmup":
                return call(*args, **kwargs)
            if self._parallel:
                self._parallel.resume()
            try:
                return self._answer(cls.sample_tokens(alive(), *args, **kwargs))
            finally:
                if self._parallel:
                    self._parallel.end()

        return on_sample

    def _labelled(self, kind: RunKind, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self.labelled(kind):
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def labelled(self, kind: RunKind) -> Iterator[None]:
        rank, watch = self._rank, self._parallel if kind != "capture" else None
        before, rank.kind = rank.kind, kind
        if watch:
            watch.begin_dummy()
        try:
            yield
        finally:
            rank.kind = before
            if watch:
                watch.end()

    def _scheduled(self, step: Any, header: StepHeader) -> None:
        reader = self.reader
        if reader.checking:
            self._recorder.missed(RULES, "a step ran without reaching the runner's hook")
        reader.before_step()
        if header.mode != self._mode:
            self._mode = header.mode
            # Beside its scheduler, the process may already be further than this step.
            is_beside = header.sender.replica in self._recorder.schedulers
            self._follow(self._recorder.settings.mode if is_beside else Mode(header.mode))
        self._unheard &= header.sender.relayed
        if self._header is None:
            sender = header.sender
            self._recorder.run = sender.run
            self._is_apart = sender.relayed and sender.replica not in self._recorder.schedulers
            transfer = reader.runner.vllm_config.kv_transfer_config
            if transfer and transfer.is_kv_transfer_instance and self._connector is None:
                self._recorder.missed(TRANSFER_RULES, "no hook attached to the worker's connector")
            if reader.runner.lora_config:
                guard = Guard(self._recorder, "the hook on adapter slots", RULES)
                guard(adapters.follow, reader, guard)
            guard = Guard(self._recorder, "the hook on the drafter's tables", RULES)
            guard(drafter.follow, reader, guard)
        if self._states is None and self._state_guard.on:
            self._state_guard(self._follow_states, header)
        if self._copies:
            self._copies.before_step(bool(step.scheduled_spec_decode_tokens))
        reader.checking = self._checks and step.total_num_scheduled_tokens > 0
        running, starts, appended, resumed = compat.split_resumed(step.scheduled_cached_reqs)
        new_requests = [NewRequest(*row, None) for row in resumed] if resumed else []
        admitted = {}
        for new in step.scheduled_new_reqs:
            tokens = None if (prompt := reader.prompt_of(new)) is None else array("i", prompt)
            state = sampling.wanted(new, tokens, self._vocabulary)
            # Taken off, since the checker has no use for it.
            asked = header.sampling.pop(new.req_id, None) if header.sampling else None
            admitted[new.req_id] = sampling.Admitted(new, tokens, asked)
            new_requests.append(
                NewRequest(new.req_id, new.num_computed_tokens, new.block_ids, state)
            )
        schedule = WorkerSchedule(
            header,
            running,
            starts,
            appended,
            new_requests,
            step.num_scheduled_tokens,
            step.scheduled_spec_decode_tokens,
            step.finished_req_ids,
        )
        self._rank.send(schedule)
        self._rank.worked += bool(schedule.counts)
        for new_request in new_requests:
            reader.readmitted(new_request.request)
        self._header = header
        if self._sleep.awaited:
            self._sleep.guard(self._sleep.before_step, schedule)
        if self.memory.is_due or header.touched:
            self.memory.guard(self.memory.before_step, schedule)
        if monotonic() >= self._weights.due or header.touched:
            self._weights.guard(self._weights.before_step, schedule)
        if self.device:
            self.device.begin(step, schedule, admitted)
        if self.content:
            self.content.begin(schedule)
        if self._replayer and (header.watch or schedule.finished):
            self._replayer.follow(schedule)

    def _obey(self, header: StepHeader) -> None:
        """What all ranks must do alike, even one whose checks are switched off."""
        if self._graphs:
            self._graphs.begin(header)
            if self._graphs.offers_shadows and not (self._guard.on and self._graphs.guard.on):
                self._graphs.offers_shadows = False
                self.reader.shadows = 0
        if self.device and header.scrub:
            self.device.zero(header.scrub)

    def _answer(self, output: Any) -> Any:
        """A step that samples answers None first; its report waits for the real output."""
        if output is None:
            return output
        try:
            captured, self._captured = self._captured, None
            if self._graphs:
                self._graphs.end()
            checked = self.device.end() if self.device else None
            self.reader.live = self.reader.metadata = None
            transfers = self._connector.after_step() if self._connector else None
            fingerprints = self._parallel.fingerprints() if self._parallel else ()
            looked = self.memory.after_step() if self.memory.is_reporting else None
            summed = self.content.end() if self.content else None
            weighed = bool(self._weights.unread)
            if fingerprints or captured is not None or weighed:
                self._reporting().sketches = fingerprints
            if self.reader.shadows is not None:
                self._reporting().shadows, self.reader.shadows = self.reader.shadows, None
            report, self._report = self._report, None
            due = self._rank.channel.written if self._is_apart else 0
            if self._unheard:
                waits = captured is not None or checked is not None or looked is not None
                output = self._guard(relay.blank_output, output, waits or weighed) or output
        except Exception as error:
            self._relay_guard.trip(error)
            return output
        if not (report or transfers or checked or looked or summed or due):
            return output
        complete = partial(
            self._complete, report, transfers, checked, captured, looked, summed, due
        )
        return self._relay_guard(relay.attach, output, complete) or output

    def _reporting(self) -> RankReport:
        self._report = self._report or RankReport(self._rank.number)
        return self._report

    def _complete(
        self,
        report: RankReport | None,
        transfers: Callable[[], Any] | None,
        checked: Callable[[Any], Sequence[Sighting]] | None,
        captured: Callable[[], StateCalls | None] | None,
        looked: Callable[[], list[MemoryChange]] | None,
        summed: Callable[[], list[Mismatch]] | None,
        due: int,
        output: Any,
    ) -> list[RankReport]:
        """This may run later, on another thread, and so outside any guard."""
        try:
            moved = transfers() if transfers else []
            seen = checked(output) if checked else ()
            changes = looked() if looked else []
            mismatches = summed() if summed else []
            loads = self.content.changed_loads() if summed and self.content else ()
            found = self._rank.findings(due) if due else []
            if seen and self._header and not self._header.sender.relayed:
                for sighting in seen:
                    self._rank.send(sighting)
                seen = ()
            if not (report or moved or seen or found or changes or mismatches or loads):
                return []
            whole = report or RankReport(self._rank.number)
            whole.findings, whole.seen, whole.memory = found, seen, changes
            whole.states, whole.transfers = captured and self._state_guard(captured), moved
            whole.weights = self._weights.read() if self._weights.unread else ()
            whole.mismatches, whole.changed_loads = mismatches, loads
            return [whole]
        except Exception as error:
            self._relay_guard.trip(error)
            return []

    def visit(
        self, step: int, was_touched: bool, has_served: bool, completes: bool, is_void: bool
    ) -> RankReport:
        """The engine core calls between two steps; see `patrols`."""
        report, weights = RankReport(self._rank.number), self._weights
        try:
            weights.guard(weights.between_steps, step, was_touched, has_served)
            if completes:
                weights.complete()
                if self.content:
                    if is_void:  # which the next step would have told
                        self.content.forget()
                    report.mismatches = self.content.complete()
                self._recorder.sync()
                report.findings = self._rank.findings(self._rank.channel.written)
            report.weights = weights.read()
        except Exception as error:  # the engine core would take it for a worker that has died
            weights.guard.trip(error)
        return report

    def _follow_states(self, header: StepHeader) -> None:
        reader = self.reader
        self._states = states = recurrent.StateReader(
            self._recorder, reader.runner, self._state_guard
        )
        if not states.layers or recurrent.RULES[0] not in self._rank.rules:
            return
        if not header.sender.relayed:
            self._recorder.not_covered(recurrent.RULES, "this executor has no way back")
            return

        def capture(metadata: Any, batch: Prepared) -> None:
            self._captured = self._state_guard(
                states.capture, metadata, batch, reader.path == "full"
            )

        self._copies = states.copies
        reader.on_metadata(capture)

    def connected(self, connector: Any) -> None:
        runner = self.reader.itself()
        if runner and connector.role.name == "WORKER" and self._connector is None:
            parts = self._recorder, self._rank, self.transfer_guard
            self._connector = WorkerConnector(*parts, self.reader.runner, connector)

    def loaded(self, manager: Any, adapter: Any) -> None:
        if getattr(self.reader.runner, "lora_manager", None) is manager:
            self._reporting().adapters[adapter.id] = adapters.digest_of(adapter)
            if self._replayer:
                step = self._header.step if self._header else 0
                self._replayer.adapter_loads[adapter.id] = step + (self._rank.kind != "live")
