"""Hooks on the scheduler: what it sends to the workers, and what comes back."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES, TRANSFER_RULES
from infersan.checker.monitor import Monitor
from infersan.checker.replica import Replica
from infersan.checker.watchdog import Watchdog
from infersan.events import Admission, BatchUpdate, PoolJournal, RequestId, Schedule, Tables
from infersan.instrument.hooks import Guard, original
from infersan.instrument.vllm import compat, duties, options
from infersan.instrument.vllm.distributed.parallel import is_parallel
from infersan.instrument.vllm.scheduler import layout
from infersan.instrument.vllm.scheduler.client_inputs import ClientInputs
from infersan.instrument.vllm.scheduler.containment import SchedulerActions
from infersan.instrument.vllm.scheduler.failures import Failures
from infersan.instrument.vllm.scheduler.pool import PoolWatch
from infersan.instrument.vllm.scheduler.queues import SchedulerQueues
from infersan.instrument.vllm.scheduler.requests import arrival_of
from infersan.instrument.vllm.transfer import scheduler_side
from infersan.instrument.vllm.worker import relay

_ATTRIBUTE = "_infersan"


def attach(monitor: Monitor, scheduler: Any) -> None:
    monitor.open("engine core")
    setattr(scheduler, _ATTRIBUTE, SchedulerWatch(monitor, scheduler))


def confirm(monitor: Monitor, core: Any) -> None:
    """An engine may be given a scheduler that is no subclass of the one we hook."""
    if watch := getattr(core.scheduler, _ATTRIBUTE, None):
        workers = getattr(core.model_executor, "workers", None) or ()
        watch.queues.workers = [worker.proc.pid for worker in workers if hasattr(worker, "proc")]
        if not hasattr(core, "input_queue"):  # it runs in its user's process
            watch.follow_caller(core.scheduler)
    else:
        monitor.open("engine core")
        monitor.missed(RULES, f"no hook attached to {type(core.scheduler).__name__}")


def weights_changed(core: Any) -> None:
    if watch := getattr(core.scheduler, _ATTRIBUTE, None):
        watch.replica.ledger.weights_epoch = watch.replica.ledger.step + 1


def workers_called(core: Any) -> None:
    """The engine's user runs something on the workers, which may do anything."""
    if watch := getattr(getattr(core, "scheduler", None), _ATTRIBUTE, None):  # none at start-up
        watch.replica.touched = "memory"


class SchedulerWatch:
    def __init__(self, monitor: Monitor, scheduler: Any) -> None:
        # Before anything is attached: half of the hooks would fill books that nobody empties.
        for name in ("schedule", "update_from_output", "shutdown"):
            original(scheduler, name)  # raises if there is none
        config = scheduler.vllm_config
        self._scheduler = weakref.proxy(scheduler)
        scrub_guard = Guard(monitor, "the zeroing of blocks", ["device.finite"])
        self._failures = Failures(scheduler)
        self._actions = SchedulerActions(self._scheduler, self._failures, scrub_guard)
        self.queues = SchedulerQueues(self._scheduler)
        self._guard = Guard(monitor, "the scheduler hook", RULES)
        relayed = relay.reaches_scheduler(config)
        if not relayed:
            reason = "this executor has no way back: workers' findings are not contained"
            monitor.not_covered(["step.inputs"], reason)
        if not relayed and scheduler.connector is not None:
            reason = "this executor has no way back: what each rank's connector did is not known"
            monitor.not_covered(TRANSFER_RULES, reason)
        self.replica = Replica(
            monitor,
            config.parallel_config.data_parallel_index,
            layout.read(scheduler, monitor),
            self._actions,
            relayed=relayed,
            without=_rules_that_do_not_hold(config, monitor),
            workers=config.parallel_config.world_size if relayed else 1,
        )
        self._pool = PoolWatch(scheduler.kv_cache_manager, self._guard)
        self._watchdog = Watchdog(monitor, self.replica, self.queues)
        self._guard.on_trip = self._watchdog.stop  # books that stand still look like a stall
        self._hook(scheduler, monitor)
        self._follows_caller = False
        # A reset usually follows an update, which must then be dated before what is cached next.
        self._suspect_weights(scheduler, "reset_prefix_cache", lambda: True)
        ClientInputs(monitor, scheduler, self._actions, self.replica.response)
        if scheduler.connector is not None:
            scheduler_side.attach(monitor, scheduler, self.replica, self._pool, self._guard)
        ledger = self.replica.ledger
        monitor.requests_in_flight = lambda: [
            sequence.name for step in ledger.in_flight.copy() for sequence in step.rows.sequences
        ]
        duties.of_scheduler(monitor, scheduler, self.replica)

    def _hook(self, scheduler: Any, monitor: Monitor) -> None:
        cls, alive = type(scheduler), weakref.ref(scheduler)
        shutdown = original(scheduler, "shutdown")
        guard, failures, replica, pool = self._guard, self._failures, self.replica, self._pool
        # Its own, so that a token is withheld even if the checks have since been switched off.
        telling = Guard(monitor, "the withholding of outputs", RULES)
        response, resumes = replica.response, compat.resumes_among_running()
        has_states = any(group.kind == "recurrent" for group in replica.ledger.layout.groups)

        # These two run on every step, so they do in line what `original` and `guard` do, and
        # unpack arguments only when they must: each of these costs a percent of a small step.
        def on_schedule(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs:
                step = cls.schedule(alive(), args[0])
            else:
                step = cls.schedule(alive(), *args, **kwargs)
            if guard.on:
                try:
                    cached = step.scheduled_cached_reqs
                    schedule = Schedule(
                        cached.req_ids,
                        cached.num_computed_tokens,
                        cached.new_block_ids,
                        step.num_scheduled_tokens,
                        step.scheduled_spec_decode_tokens,
                        pool.journal,
                    )
                    pool.journal = None
                    if step.new_block_ids_to_zero:
                        self._add_zeroed(step, schedule)
                    if (
                        step.scheduled_new_reqs
                        or step.finished_req_ids
                        or step.preempted_req_ids
                        or step.kv_cache_block_copies
                        or (resumes and cached.resumed_req_ids)
                        or (has_states and _checkpoints(step))
                    ):
                        self._add_reshuffle(step, schedule)
                    step.infersan = replica.dispatch(schedule)
                except Exception as error:
                    guard.trip(error)
            return step

        def on_update(scheduler_output: Any, model_runner_output: Any, *a: Any, **k: Any) -> Any:
            # Recovery from a worker's failure passes in a step that was never scheduled.
            if header := guard.on and getattr(scheduler_output, "infersan", None):
                try:
                    riders = model_runner_output.num_nans_in_logits
                    replica.sampled(
                        header,
                        model_runner_output.req_ids,
                        model_runner_output.sampled_token_ids or [],
                        riders and riders.get(relay.KEY),
                    )
                except Exception as error:
                    guard.trip(error)
            update = cls.update_from_output
            if a or k:
                outputs = update(alive(), scheduler_output, model_runner_output, *a, **k)
            else:
                outputs = update(alive(), scheduler_output, model_runner_output)
            try:
                if header and guard.on:
                    if response.escaping:
                        self._count_escapes(outputs)
                    replica.delivered(outputs.values())
            except Exception as error:
                guard.trip(error)
            if failures.untold:
                telling(failures.tell, outputs)
            return outputs

        def on_shutdown(*args: Any, **kwargs: Any) -> Any:
            self._watchdog.stop()
            guard(replica.recorder.close)
            monitor.flush()  # a child process ends without running exit handlers
            return shutdown(*args, **kwargs)

        scheduler.schedule = on_schedule
        scheduler.update_from_output = on_update
        scheduler.shutdown = on_shutdown

    def follow_caller(self, scheduler: Any) -> None:
        """A program that holds the model can write to it whenever the engine is idle."""
        if not self._follows_caller:
            self._follows_caller, its = True, self._scheduler
            self._suspect_weights(
                scheduler, "add_request", lambda: not its.has_unfinished_requests()
            )

    def _suspect_weights(self, scheduler: Any, method: str, when: Callable[[], bool]) -> None:
        if not hasattr(scheduler, method):
            return
        call, replica = original(scheduler, method), self.replica

        def hook(*args: Any, **kwargs: Any) -> Any:
            if not replica.touched and self._guard(when):
                replica.touched = "weights"
            return call(*args, **kwargs)

        setattr(scheduler, method, hook)

    def _add_zeroed(self, step: Any, schedule: Schedule) -> None:
        """To the books, zeroing a block is handing it out. A connector's loads exempt some."""
        if self._scheduler.connector is None:
            schedule.journal = schedule.journal or PoolJournal()
            schedule.journal.granted += step.new_block_ids_to_zero

    def _add_reshuffle(self, step: Any, schedule: Schedule) -> None:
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
        copies = {c.dst_block_id: c.src_block_id for c in step.kv_cache_block_copies or ()}
        schedule.batch_update = BatchUpdate(
            step.finished_req_ids, step.preempted_req_ids or (), admissions, copies
        )
        schedule.batch_update.checkpoints = _checkpoints(step) or {}

    def _admission(self, request_id: RequestId, start: int, tables: Tables) -> Admission:
        request = self._scheduler.requests[request_id]
        arrival = arrival_of(request)
        return Admission(request_id, arrival.origin, arrival.tokens(request), start, tables)

    def _count_escapes(self, outputs: dict[int, Any]) -> None:
        leaving = [output for batch in outputs.values() for output in batch.outputs]
        self.replica.response.count_escapes(
            {output.request_id: len(output.new_token_ids) for output in leaving},
            [output.request_id for output in leaving if output.finished],
        )


def _checkpoints(step: Any) -> Any:
    return getattr(step, "mamba_prefill_checkpoints", None)  # 0.36


def _rules_that_do_not_hold(config: Any, monitor: Monitor) -> list[str]:
    unused = [] if config.kv_transfer_config else TRANSFER_RULES
    unused = unused + ([] if is_parallel(config) else COLLECTIVE_RULES)
    return unused + options.review(monitor, config)
