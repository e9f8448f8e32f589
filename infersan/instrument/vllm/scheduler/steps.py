"""Hooks on the scheduler: what it sends to the workers, and what comes back."""

import threading
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES, TRANSFER_RULES
from infersan.events import (
    Admission,
    BatchUpdate,
    CacheNews,
    Delivered,
    PoolJournal,
    RequestId,
    Sampling,
    Schedule,
    StepHeader,
    Tables,
    Touched,
    WeightsChanged,
)
from infersan.events.channel import CALM, HAS_FINDINGS
from infersan.events.device import Ungrammatical
from infersan.events.reports import RankReport, Sampled
from infersan.instrument.hooks import Guard
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat, duties, options, table
from infersan.instrument.vllm.distributed.parallel import is_parallel
from infersan.instrument.vllm.scheduler import layout
from infersan.instrument.vllm.scheduler.client_inputs import ClientInputs
from infersan.instrument.vllm.scheduler.containment import SchedulerActions
from infersan.instrument.vllm.scheduler.failures import Failures
from infersan.instrument.vllm.scheduler.graph_policy import GraphPolicy
from infersan.instrument.vllm.scheduler.pool import PoolWatch
from infersan.instrument.vllm.scheduler.queues import InFlight, SchedulerQueues
from infersan.instrument.vllm.scheduler.requests import Entry, arrival_of, sampling_of
from infersan.instrument.vllm.transfer import scheduler_side
from infersan.instrument.vllm.worker import relay
from infersan.instrument.watchdog import Watchdog
from infersan.patches import Call, around, unbound

_ATTRIBUTE = "_infersan"
WEIGHT_UPDATES = ("reload_weights", "update_weights", "finish_weight_update")
_DELIVERY = attrgetter("request_id", "new_token_ids", "finish_reason")
_RESUMED = attrgetter("resumed_req_ids")  # through 0.33


def attach(recorder: Recorder, scheduler: Any) -> None:
    recorder.open("engine core")
    setattr(scheduler, _ATTRIBUTE, SchedulerWatch(recorder, scheduler))
    recorder.sync()  # so that the first step finds the checker ready


def confirm(recorder: Recorder, core: Any) -> None:
    """An engine may be given a scheduler that is no subclass of the one we hook."""
    if watch := getattr(core.scheduler, _ATTRIBUTE, None):
        workers = getattr(core.model_executor, "workers", None) or ()
        watch.queues.workers = [worker.proc.pid for worker in workers if hasattr(worker, "proc")]
        if not hasattr(core, "input_queue"):  # it runs in its user's process
            watch.follow_caller(core.scheduler)
    else:
        recorder.open("engine core")
        recorder.missed(RULES, f"no hook attached to {type(core.scheduler).__name__}")


def workers_called(core: Any, method: Any, *_: Any, **__: Any) -> None:
    """The engine's user runs something on the workers, which may do anything."""
    if watch := getattr(getattr(core, "scheduler", None), _ATTRIBUTE, None):  # none at start-up
        watch.touched = "memory"
        if method in WEIGHT_UPDATES:
            watch.link.send(WeightsChanged())
            if watch.connector:
                watch.connector.offers.has_new_weights = True


class SchedulerWatch:
    def __init__(self, recorder: Recorder, scheduler: Any) -> None:
        # Before anything is attached: half of the hooks would fill a journal that nobody empties.
        table.SCHEDULER.require(scheduler)
        config = scheduler.vllm_config
        self._scheduler = weakref.proxy(scheduler)
        scrub_guard = Guard(recorder, "the zeroing of blocks", ["device.finite"])
        self._failures = Failures(scheduler)
        relayed = relay.reaches_scheduler(config)
        workers = config.parallel_config.world_size if relayed else 1
        self._graphs = GraphPolicy(recorder.settings.deep, workers)
        self._actions = SchedulerActions(self._scheduler, self._failures, scrub_guard, self._graphs)
        self.distrust = self._actions.distrust
        self._recorder, self._awaits_workers = recorder, True
        self.connector: scheduler_side.ConnectorWatch | None = None
        self.on_reports: Callable[[list[RankReport]], None] | None = None
        self.touched: Touched = ""  # the workers are told with the next step
        self.queues = SchedulerQueues(self._scheduler)
        self._guard = Guard(recorder, "the scheduler hook", RULES)
        if not relayed:
            reason = "this executor has no way back: workers' findings are not contained"
            recorder.not_covered(["step.inputs"], reason)
        if not relayed and scheduler.connector is not None:
            reason = "this executor has no way back: what each rank's connector did is not known"
            recorder.not_covered(TRANSFER_RULES, reason)
        engine, cache = config.parallel_config.data_parallel_index, layout.read(scheduler, recorder)
        without = _rules_that_do_not_hold(config, recorder)
        self.link = SchedulerLink(recorder, engine, cache, self._actions, without, relayed=relayed)
        self._has_states = any(group.kind == "recurrent" for group in cache.groups)
        self.pool = PoolWatch(scheduler.kv_cache_manager, self._guard)
        self.pool.announce().layout = cache
        self._watchdog = Watchdog(recorder, self.link, self.queues)
        self._guard.on_trip.append(self._watchdog.stop)  # steps that go unseen look like a stall
        table.SCHEDULER.patch(
            scheduler,
            schedule=self._on_schedule,
            update_from_output=self._on_update,
            shutdown=around(self._on_shutdown),
        )
        self._follows_caller = False
        self._grammars: dict[RequestId, Any] = {}  # the requests that have one
        # A reset usually follows an update, which must then be dated before what is cached next.
        table.ARRIVALS.patch(scheduler, reset_prefix_cache=self._guard.before(self._resetting))
        table.ARRIVALS.patch(scheduler, reset_prefix_cache=self._guard.after(self._was_reset))
        ClientInputs(recorder, scheduler, self._actions)
        if scheduler.connector is not None:
            parts = self.link, self.pool, self._actions.spoiled, self._guard
            self.connector = scheduler_side.attach(recorder, scheduler, *parts)
            self._watchdog.sources += [self.connector.source] if self.connector else []
        queues = self.queues
        recorder.requests_in_flight = lambda: [*queues.names(queues.in_flight.copy()).values()]
        duties.of_scheduler(recorder, scheduler, self.link, queues)

    def _on_schedule(self, call: Call) -> Call:
        """This and `_on_update` run on every step, so they do in line what a guard does, and unpack
        arguments only when they must: each of these costs a percent of a small step."""
        cls, alive = unbound(call, "schedule")
        guard, link, pool, graphs = self._guard, self.link, self.pool, self._graphs
        resumes, has_states = compat.resumes_among_running(), self._has_states
        queues, in_flight = self.queues, self.queues.in_flight
        channel, send, source = link.channel, link.channel.send, link.source

        def on_schedule(*args: Any, **kwargs: Any) -> Any:
            if link.gates:
                guard(link.pass_gate)
            if len(args) == 1 and not kwargs:
                step = cls.schedule(alive(), args[0])
            else:
                step = cls.schedule(alive(), *args, **kwargs)
            if guard.on:
                try:
                    cached, rows = step.scheduled_cached_reqs, step.num_scheduled_tokens
                    queues.dispatched = number = queues.dispatched + 1
                    header = StepHeader(link.identity, number)
                    header.mode = link.ordered
                    schedule = Schedule(
                        cached.req_ids,
                        cached.num_computed_tokens,
                        cached.new_block_ids,
                        rows,
                        step.scheduled_spec_decode_tokens,
                        pool.journal,
                        None,
                        number,
                    )
                    if pool.news or (pool.journal and pool.journal.granted):
                        header.cache = pool.take_news()
                    pool.journal = None
                    if step.new_block_ids_to_zero:
                        self._add_zeroed(step, schedule)
                    if (
                        step.scheduled_new_reqs
                        or step.finished_req_ids
                        or step.preempted_req_ids
                        or step.kv_cache_block_copies
                        or (resumes and _RESUMED(cached))
                        or (has_states and _checkpoints(step))
                    ):
                        self._add_batch_update(step, schedule, header)
                    if in_flight:
                        in_flight[-1].due = channel.written
                    in_flight.append(InFlight(number, rows))
                    queues.tokens = step.total_num_scheduled_tokens
                    if rows:
                        queues.worked = number
                    send(source, schedule)
                    link.due = channel.written
                    if self.touched:
                        header.touched, self.touched = self.touched, ""
                    if graphs.is_active:
                        graphs.mark(header)
                    step.infersan = header
                except Exception as error:
                    guard.trip(error)
            return step

        return on_schedule

    def _on_update(self, call: Call) -> Call:
        cls, alive = unbound(call, "update_from_output")
        guard, failures, link = self._guard, self._failures, self.link
        in_flight, send, source = self.queues.in_flight, link.channel.send, link.source
        # Its own, so that a token is withheld even if the checks have since been switched off.
        telling = Guard(self._recorder, "the withholding of outputs", RULES)

        def on_update(scheduler_output: Any, model_runner_output: Any, *a: Any, **k: Any) -> Any:
            own = None
            # Recovery from a worker's failure passes in a step that was never scheduled.
            if header := guard.on and getattr(scheduler_output, "infersan", None):
                try:
                    riders = model_runner_output.num_nans_in_logits
                    sampled = Sampled(
                        header.step,
                        model_runner_output.req_ids,
                        model_runner_output.sampled_token_ids or [],
                        (riders and riders.get(relay.KEY)) or None,
                    )
                    while (flight := in_flight.popleft()).number < header.step:
                        pass  # the engine discarded its output
                    if sampled.reports or self._awaits_workers:
                        self._hear(sampled.reports or [], flight)
                    if link.waits:
                        own = self._wait(sampled, flight)
                    else:
                        send(source, sampled)
                except Exception as error:
                    guard.trip(error)
            update = cls.update_from_output
            if a or k:
                outputs = update(alive(), scheduler_output, model_runner_output, *a, **k)
            else:
                outputs = update(alive(), scheduler_output, model_runner_output)
            try:
                if header and guard.on:
                    sent: list[Any] = []
                    for batch in outputs.values():
                        sent += map(_DELIVERY, batch.outputs)
                    if self._grammars:
                        self._find_rejections(header.step, sent)
                    if own is None or self._may_leave(sent, own):
                        send(source, Delivered(header.step, sent))
                    else:
                        link.gate(Delivered(header.step, sent))
            except Exception as error:
                guard.trip(error)
            if failures.untold:
                telling(failures.tell, outputs)
            return outputs

        return on_update

    def _on_shutdown(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._watchdog.stop()
        self._recorder.flush()  # a child process ends without running exit handlers
        return call(*args, **kwargs)

    def _wait(self, sampled: Sampled, flight: InFlight) -> dict[RequestId, list[int]]:
        """The checker has had a step's time to check it, and needs the output only if that is
        more than one token for each row. Returns a copy of what each client may be sent."""
        link, tokens = self.link, sampled.tokens
        own = dict(zip(sampled.requests, map(list.copy, tokens), strict=False))
        for request in flight.orphans:
            own.pop(request, None)
        if (
            link.channel.urgency(max(flight.due or link.channel.written, link.urgent)) == CALM
            and not sampled.reports
            and all(tokens)
            and sum(map(len, tokens)) == len(flight.rows)
        ):
            link.send(sampled)
        else:
            link.gate(sampled)
        return own

    def _may_leave(self, sent: list[Any], own: dict[RequestId, list[int]]) -> bool:
        for request, tokens, _ in sent:
            if tokens and tokens != own.get(request):
                return False
        return self.link.channel.urgency(self.link.urgent) < HAS_FINDINGS

    def _hear(self, reports: list[RankReport], flight: InFlight) -> None:
        graphs, link = self._graphs, self.link
        for report in reports:
            graphs.hear(report)
            if self.connector:
                self.connector.hear(report, flight.number)
        if self.on_reports:
            self.on_reports(reports)
        if not self._awaits_workers:
            return
        # A node may lack infersan, or have it switched off.
        heard = len(graphs.heard)
        self._awaits_workers = heard < graphs.workers and not flight.rows
        if heard < graphs.workers and flight.rows:
            reason = f"the hooks of only {heard} of {graphs.workers} workers answered"
            note = self._recorder.missed if link.identity.relayed else self._recorder.not_covered
            rules = ["step.inputs", *["state.continuity"] * self._has_states]
            note(rules, reason if heard else "no worker's hooks answered")

    def follow_caller(self, scheduler: Any) -> None:
        """A program that holds the model can write to it whenever the engine is idle."""
        if not self._follows_caller:
            self._follows_caller = True
            table.ARRIVALS.patch(scheduler, add_request=self._guard.before(self._adding))

    def _adding(self, *_: Any, **__: Any) -> None:
        if not (self.touched or self._scheduler.has_unfinished_requests()):
            self.touched = "weights"

    def _resetting(self, *_: Any, **__: Any) -> None:
        self.touched = self.touched or "weights"

    @property
    def is_void(self) -> bool:
        """Whether the cache has been reset since the last step."""
        return bool(self.pool.news and self.pool.news.is_void)

    def _was_reset(self, has_worked: bool, *_: Any, **__: Any) -> None:
        if has_worked:
            self.pool.void()

    def _add_zeroed(self, step: Any, schedule: Schedule) -> None:
        """For the ledger, zeroing a block is handing it out. A connector's loads exempt some."""
        if self._scheduler.connector is None:
            schedule.journal = schedule.journal or PoolJournal()
            schedule.journal.granted += step.new_block_ids_to_zero

    def _add_batch_update(self, step: Any, schedule: Schedule, header: StepHeader) -> None:
        self.queues.thread = threading.get_ident()
        schedule.running, schedule.starts, schedule.appended, resumed = compat.split_resumed(
            step.scheduled_cached_reqs
        )
        new = [(r.req_id, r.num_computed_tokens, r.block_ids) for r in step.scheduled_new_reqs]
        admissions = [self._admission(*row) for row in (*resumed, *new)]
        if len(admissions) > 1:
            # Requests were admitted in the order of this dict, and may hit each other's blocks.
            order = {request: i for i, request in enumerate(step.num_scheduled_tokens)}
            admissions.sort(key=lambda admission: order[admission.request])
        header.names = {admission.request: admission.origin.name for admission in admissions}
        for request in step.finished_req_ids if self._grammars else ():
            self._grammars.pop(request, None)
        header.sampling = {request: self._sampling(request) for request, _, _ in new}
        for flight in self.queues.in_flight if step.finished_req_ids else ():
            flight.orphans += (*step.finished_req_ids,)
        copies = {c.dst_block_id: c.src_block_id for c in step.kv_cache_block_copies or ()}
        schedule.batch_update = BatchUpdate(
            step.finished_req_ids, step.preempted_req_ids or (), admissions, copies
        )
        schedule.batch_update.checkpoints = saved = _checkpoints(step) or {}
        header.cache = news = header.cache or CacheNews()
        news.preempted, news.copies = schedule.batch_update.preempted, copies
        news.detached = {g: [block for _, block in its.values()] for g, its in saved.items()}
        for group, block in self.pool.cached(copies):
            news.detached.setdefault(group, []).append(block)
        news.lengths = {request: self._lengths(request) for request in header.names}
        news.is_urgent |= bool(admissions)

    def _lengths(self, request_id: RequestId) -> tuple[int, int]:
        request = self._scheduler.requests[request_id]
        return request.num_tokens, request.num_prompt_tokens + request.max_tokens

    def _sampling(self, request_id: RequestId) -> Sampling | None:
        """A session brings new settings with each input."""
        request = self._scheduler.requests[request_id]
        arrival = arrival_of(request)
        sampling = sampling_of(request) if arrival.origin.continues else arrival.sampling
        # Other masks may leave nothing that the grammar allows.
        if sampling and sampling.has_grammar and not sampling.is_limited:
            self._grammars[request_id] = request
        return sampling

    def _find_rejections(self, step: int, sent: list[Any]) -> None:
        """Only its matcher's rejection ends a request in an error that comes with tokens."""
        for request, tokens, reason in sent:
            if reason and reason.name == "ERROR" and tokens and request in self._grammars:
                ended = self._grammars[request]
                if not ended.structured_output_request.grammar.is_terminated():
                    event = Ungrammatical(step, request, arrival_of(ended).origin.name, len(tokens))
                    self.link.gate(event) if self.link.waits else self.link.send(event)

    def _admission(self, request_id: RequestId, start: int, tables: Tables) -> Admission:
        request = self._scheduler.requests[request_id]
        arrival = arrival_of(request)
        loaded = request.prefill_stats.num_external_cached_tokens if request.prefill_stats else 0
        arrival.entry = Entry(self.queues.dispatched, request.num_tokens, start, loaded)
        return Admission(request_id, arrival.origin, arrival.tokens(request), start, tables)


def _checkpoints(step: Any) -> Any:
    return getattr(step, "mamba_prefill_checkpoints", None)  # 0.36


def _rules_that_do_not_hold(config: Any, recorder: Recorder) -> list[str]:
    unused = [] if config.kv_transfer_config else TRANSFER_RULES
    unused = unused + ([] if is_parallel(config) else COLLECTIVE_RULES)
    return unused + options.review(recorder, config)
