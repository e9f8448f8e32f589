"""Hooks on SGLang's scheduler. Each rank has one, with a shadow state of its own."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, TRANSFER_RULES
from infersan.events.process import PeerSchedulers
from infersan.events.slots import Unfollowed
from infersan.instrument.hooks import Guard
from infersan.instrument.links import SchedulerLink, WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import coverage, duties, table
from infersan.instrument.sglang.distributed import parallel
from infersan.instrument.sglang.distributed.relay import Relay
from infersan.instrument.sglang.options import SLOT_RULES
from infersan.instrument.sglang.replay import attachment as audits
from infersan.instrument.sglang.scheduler.containment import SchedulerActions
from infersan.instrument.sglang.scheduler.launches import Launch, Launcher
from infersan.instrument.sglang.scheduler.queues import SchedulerQueues
from infersan.instrument.sglang.scheduler.ranks import Ranks
from infersan.instrument.sglang.scheduler.settlement import Settlement
from infersan.instrument.sglang.scheduler.slots import SlotWatch
from infersan.instrument.sglang.transfer import disaggregation, layers
from infersan.instrument.sglang.values.cache import CachePatrol
from infersan.instrument.sglang.values.coverage import unsummed
from infersan.instrument.sglang.values.device import DeviceWatch
from infersan.instrument.sglang.values.weights import WeightPatrol
from infersan.instrument.sglang.worker import states, verification
from infersan.instrument.sglang.worker.runner import RunnerWatch
from infersan.instrument.watchdog import Watchdog
from infersan.patches import Call, around

_DEVICE_RULES = ["device.slots", "device.finite"]


class SchedulerWatch:
    def __init__(self, recorder: Recorder, scheduler: Any) -> None:
        from sglang.srt.runtime_context import get_parallel

        place = get_parallel()
        engine, number = place.dp_rank or 0, place.pp_rank * place.tp_size + place.tp_rank
        self.leads = not (place.pp_rank or place.attn_tp_rank or place.attn_cp_rank)
        self._recorder = recorder
        self._guard = Guard(recorder, "the scheduler hook", [*SLOT_RULES, "step.progress"])
        self._is_speculative = not scheduler.spec_algorithm.is_none()
        recorder.open("engine core" if self.leads else "worker")
        without = coverage.unchecked(scheduler, place, recorder)
        without += audits.unchecked(recorder, scheduler, place)
        if reason := coverage.obstacle(scheduler, place):
            recorder.not_covered(SLOT_RULES, reason)
            without += SLOT_RULES

        layout = coverage.layout(scheduler, tracks_slots=not reason)
        proxy, has_loads = weakref.proxy(scheduler), layout.has_loads
        without += unsummed(scheduler, recorder, reason, has_loads=has_loads)
        ranks, meeting = None, Guard(recorder, "the meeting of ranks", ["containment"])
        if meeting(coverage.can_retract, scheduler, place):
            ranks = meeting(Ranks, scheduler.attn_tp_group)
        self.actions = SchedulerActions(
            proxy, recorder, ranks, leads=self.leads, has_loads=has_loads
        )
        self.actions.tracks_slots = not reason
        relay, mail = None, Guard(recorder, "the mail between ranks", ["containment"])
        if place.tp_size * place.pp_size > 1:
            relay = mail(Relay, recorder, PeerSchedulers(engine, number, self.leads))
        self.rank = WorkerLink(
            recorder, number, engine, [*without, *COLLECTIVE_RULES, "step.inputs"]
        )
        parts = recorder, engine, layout, self.actions, without
        self.link = SchedulerLink(*parts, relayed=True, leads=self.leads, worker=self.rank.source)
        self.rank.kind = "dummy"
        if relay:
            mail(relay.start, self.link.send)
        has_window = len(layout.groups) > 1
        slots = None if reason else SlotWatch(scheduler, self._guard, has_window=has_window)
        self._launcher = Launcher(scheduler, slots)
        self._settlement = Settlement(self.link, self.rank)
        self._queues = SchedulerQueues(proxy, self._settlement.in_flight)
        if self.leads:
            self._watchdog = Watchdog(recorder, self.link, self._queues)
            self._guard.on_trip.append(self._watchdog.stop)  # unseen steps look like a stall
        runner = scheduler.tp_worker.model_runner
        self.runner = RunnerWatch(
            recorder, runner, self.rank, Guard(recorder, "the model runner's hook", _DEVICE_RULES)
        )
        self._device = DeviceWatch(recorder, scheduler, self.runner, self.rank)
        report = relay.report if relay and mail.on and not self.leads else self.link.send
        self._weights = WeightPatrol(recorder, scheduler, self.rank, report)
        self._cache = CachePatrol(recorder, scheduler, self, self._settlement.in_flight)
        self.launched = 0  # counted outside the guards, since all ranks must number steps alike
        self._processing: Launch | None = None
        self._parallel_guard = Guard(recorder, "the hook on collectives", COLLECTIVE_RULES)
        self._parallel = self._parallel_guard(parallel.attach, recorder, scheduler, self.rank)
        self._layers = layers.attach(recorder, scheduler, self.rank)
        self._hook(scheduler)
        if "state.continuity" in self.link.rules:
            self._follow_states(scheduler)
        if coverage.follows_drafts(scheduler):
            verification.attach(scheduler, self.runner, self._guard)
        if scheduler.disaggregation_mode.name != "NULL":
            guard = Guard(recorder, "the hook on disaggregation", TRANSFER_RULES)
            guard(disaggregation.attach, recorder, scheduler, self)
        in_flight = self._settlement.in_flight
        recorder.requests_in_flight = lambda: [
            n for each in in_flight.copy() for n in each.event.requests
        ]
        self.is_reached = False
        audits.attach(recorder, scheduler, place, self)
        duties.declare(recorder, scheduler, place, self)

    def _hook(self, scheduler: Any) -> None:
        run, result = around(self._on_run), around(self._on_result)
        table.SCHEDULER.patch(scheduler, run_batch=run, process_batch_result=result)
        # Its own: a condemned request must end, whatever else has been switched off.
        self._containing = guard = Guard(self._recorder, "containment", ["containment"])
        # On the classes, whose instances have slots. A process has one of each.
        table.RECEIVER.patch(type(scheduler.request_receiver), self._on_receive)
        table.STREAMER.patch(type(scheduler.output_streamer), self._on_stream)
        scheduler.request_retirer.stream_output = scheduler.output_streamer.stream_output
        table.INPUTS.patch(  # in any mode, since an operator may give an order
            scheduler,
            _add_request_to_queue=guard.before(self._queued),
            process_input_requests=around(self._on_inputs),
        )
        recomputation = self.actions.recomputation
        table.TURNS.patch(
            scheduler,
            get_next_batch_to_run=guard.before(self.actions.clear_up),
            should_process_last_batch_early=guard.after(recomputation.must_drain, replaces=True),
        )
        rows = guard.after(recomputation.rows_in_batch, replaces=True)
        table.COMMITS.patch(type(scheduler.batch_result_processor), rows)

    def _follow_states(self, scheduler: Any) -> None:
        reason = states.hit_obstacle(scheduler, has_loads=self.link.layout.has_loads)
        self.runner.follows_states, self.runner.follows_hits = True, not reason
        gaps = ["the slots that SGLang's kernels derive from its table"]
        gaps += [f"states from the prefix cache, with {reason}"] * bool(reason)
        for gap in gaps:
            self._recorder.not_covered(["state.continuity"], gap)

    def _queued(self, req: Any, *_: Any, **__: Any) -> None:
        req._infersan_arrived = getattr(req, "_infersan_arrived", 0) or time.time_ns()
        self.actions.rehouse(req)

    def _on_run(self, call: Call, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.is_reached = True
        if batch.forward_mode.is_prebuilt():  # no model runs
            return call(batch, *args, **kwargs)
        self.launched += bool(batch.reqs)
        launch = self._guard(self._launch, batch) if batch.reqs else None
        self._begin(batch, launch)
        try:
            return call(batch, *args, **kwargs)
        finally:
            self._end(batch, launch)

    def _on_result(self, call: Call, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._expect, batch)
        if self.actions.confers and batch.reqs:
            self._confer(batch, *args, **kwargs)
        self.actions.is_committing = True
        result = call(batch, *args, **kwargs)
        self._processing = None
        self._guard(self._settlement.settle, batch.forward_iter or 0)
        self.actions.is_committing = False
        if self.actions.confers:
            self._guard(self._settlement.send_ahead)
        return result

    def _confer(self, batch: Any, result: Any) -> None:
        if self._processing:
            self._guard(self._settlement.judge, self._processing, result)
        for order in self.actions.confer():
            self._containing(self.actions.carry_out, order, (batch, result))

    def _on_inputs(self, call: Call, /, recv_reqs: Any, *args: Any, **kwargs: Any) -> Any:
        rest = self._containing(self.actions.obey, recv_reqs) if recv_reqs else None
        return call(recv_reqs if rest is None else rest, *args, **kwargs)

    def _on_receive(self, call: Call) -> Call:
        actions, link, guard = self.actions, self.link, self._containing
        telling = Guard(self._recorder, "the passing on of a new mode", ["containment"])

        def receive(receiver: Any, *args: Any, **kwargs: Any) -> Any:
            self._queues.turns += 1
            # Between steps too, so that an idle server's cache is dealt with before a new request.
            if link.gates:
                self._guard(link.pass_gate)
                telling(actions.spread, link.ordered, link.contains)
            if actions.order and not args and (carrier := guard(actions.carrier)):
                kwargs["local_reqs"] = [*(kwargs.get("local_reqs") or ()), carrier]
            received = call(receiver, *args, **kwargs)
            if received and actions.order:
                guard(actions.confirm, received)
            return received  # with the carrier, for the next pipeline stage

        return receive

    def _on_stream(self, call: Call) -> Call:
        actions = self.actions

        def stream(streamer: Any, reqs: Any, *args: Any, **kwargs: Any) -> Any:
            # SGLang has the step's tokens by now, and nothing has left yet.
            if (launch := self._processing) and reqs and reqs[0].rid in launch.event.requests:
                self._processing, actions.streaming = None, reqs
                self._guard(self._settlement.settle, launch.iteration)
                actions.streaming = ()
            if not actions.condemned:
                return call(streamer, reqs, *args, **kwargs)
            with actions.withholding(reqs) as shown:
                return call(streamer, shown, *args, **kwargs)

        return stream

    def _launch(self, batch: Any) -> Launch:
        tracked_slots = self._launcher.slots is not None
        launch = self._launcher.launch(self.launched, batch)
        if tracked_slots and self._launcher.slots is None:
            reason = f"from the first request with {self._launcher.obstacle} on"
            rules = [*SLOT_RULES, *["spec.rollback"] * self._is_speculative]
            rules += ["state.continuity"] * self.runner.follows_states
            self._recorder.not_covered(rules, reason)
            self.link.channel.declare(self.link.source, Unfollowed(rules))
            self.actions.tracks_slots = False
        self._settlement.launched(launch)
        self._queues.launched = launch.event.step
        return launch

    def _begin(self, batch: Any, launch: Launch | None) -> None:
        self.rank.kind = "live" if launch else "dummy"
        self.runner.launch, self.runner.has_run = launch, False
        self._device.begin(launch)
        self._weights.before_step(self.launched)
        self._cache.before_step(launch)
        if self._parallel:
            step, tokens = (
                self.launched * bool(batch.reqs),
                sum(launch.event.counts if launch else ()),
            )
            self._parallel_guard(self._parallel.begin, step, tokens, self._phase(batch))
        if self._layers and launch:
            self._layers.begin(batch)

    def _end(self, batch: Any, launch: Launch | None) -> None:
        if self._layers and launch:
            self._layers.end()
        if self._parallel:
            self._parallel_guard(self._parallel.end)
        self.rank.kind, self.runner.launch = "dummy", None
        if launch:
            launch.iteration = batch.forward_iter or 0
            if not self.runner.has_run:
                # A speculative worker runs the model by ways of its own.
                note = self._recorder.not_covered if self._is_speculative else self._recorder.missed
                note(_DEVICE_RULES, "a step did not reach the runner's hook")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For forward passes of our own, which every rank makes between the same two steps."""
        if self._parallel:
            self._parallel_guard(self._parallel.begin, 0, 0, "dummy")
        yield
        if self._parallel:
            self._parallel_guard(self._parallel.end)

    def _phase(self, batch: Any) -> str:
        mode = batch.forward_mode
        if not batch.reqs:
            return "dummy"
        if mode.is_decode():
            return "verify" if self._is_speculative else "decode"
        return "mixed" if mode.is_mixed() else "prefill"

    def _expect(self, batch: Any) -> None:
        for launch in self._settlement.in_flight:
            if launch.iteration == batch.forward_iter:
                launch.sent_before = [len(each.request.output_ids) for each in launch.running]
                self._processing = launch
