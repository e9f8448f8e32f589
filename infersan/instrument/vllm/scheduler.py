"""Hooks on the scheduler: what it sends to the workers, and what comes back."""

import threading
import weakref
from typing import Any

from infersan.catalog import RULES
from infersan.events import Admission, RequestId, Schedule, Tables
from infersan.instrument.hooks import Guard, original
from infersan.instrument.vllm import compat, layout, relay
from infersan.instrument.vllm.levers import SchedulerLevers
from infersan.instrument.vllm.pool import PoolWatch
from infersan.instrument.vllm.queues import SchedulerQueues
from infersan.instrument.vllm.requests import arrival_of
from infersan.invariants.facts import Sampled
from infersan.monitor.process import Monitor
from infersan.monitor.replica import Replica
from infersan.monitor.watchdog import Watchdog

_ATTRIBUTE = "_infersan"


def attach(monitor: Monitor, scheduler: Any) -> None:
    monitor.open("engine core")
    setattr(scheduler, _ATTRIBUTE, SchedulerWatch(monitor, scheduler))


def confirm(monitor: Monitor, core: Any) -> None:
    """An engine may be given a scheduler that is no subclass of the one we hook."""
    if not hasattr(core.scheduler, _ATTRIBUTE):
        monitor.open("engine core")
        monitor.not_covered(RULES, f"no hook attached to {type(core.scheduler).__name__}")


def weights_changed(core: Any) -> None:
    if watch := getattr(core.scheduler, _ATTRIBUTE, None):
        watch.replica.ledger.weights_epoch += 1


class SchedulerWatch:
    def __init__(self, monitor: Monitor, scheduler: Any) -> None:
        config = scheduler.vllm_config
        self._scheduler = weakref.proxy(scheduler)
        self._levers = SchedulerLevers(self._scheduler)
        self._queues = SchedulerQueues(self._scheduler)
        self._guard = Guard(monitor, "the scheduler hook", RULES)
        relayed = relay.reaches_scheduler(config)
        if not relayed:
            reason = "this executor has no way back: workers' findings are not contained"
            monitor.not_covered(["step.inputs"], reason)
        self.replica = Replica(
            monitor,
            config.parallel_config.data_parallel_index,
            layout.read(scheduler, monitor),
            self._levers,
            relayed=relayed,
            without=_rules_that_do_not_hold(config, monitor),
        )
        pool = scheduler.kv_cache_manager.block_pool
        self._pool = PoolWatch(pool, scheduler.connector, self._guard)
        self._watchdog = Watchdog(monitor, self.replica, self._queues)
        self._hook(scheduler, monitor)
        settings = monitor.settings
        monitor.log.info(
            "infersan: %s mode, checking %s; trace in %s",
            settings.mode.value,
            ", ".join(self.replica.rules.names),
            settings.directory / monitor.run,
        )

    def _hook(self, scheduler: Any, monitor: Monitor) -> None:
        schedule, update, shutdown = (
            original(scheduler, name) for name in ("schedule", "update_from_output", "shutdown")
        )
        guard, levers = self._guard, self._levers

        # These two run on every step, so they spare themselves the call through `guard`.
        def on_schedule(*args: Any, **kwargs: Any) -> Any:
            step = schedule(*args, **kwargs)
            if guard.on:
                try:
                    self._scheduled(step)
                except Exception as error:
                    self._give_up(error)
            return step

        def on_update(scheduler_output: Any, model_runner_output: Any, *a: Any, **k: Any) -> Any:
            sampled = None
            if guard.on:
                try:
                    sampled = self._sampled(scheduler_output, model_runner_output)
                except Exception as error:
                    self._give_up(error)
            outputs = update(scheduler_output, model_runner_output, *a, **k)
            try:
                if sampled is not None and guard.on:
                    self._delivered(sampled, outputs)
                if levers.unannounced:  # even when switched off, or these clients would hang
                    levers.announce(outputs)
            except Exception as error:
                self._give_up(error)
            return outputs

        def on_shutdown(*args: Any, **kwargs: Any) -> Any:
            self._watchdog.stop()
            monitor.flush()  # a child process ends without running exit handlers
            return shutdown(*args, **kwargs)

        scheduler.schedule = on_schedule
        scheduler.update_from_output = on_update
        scheduler.shutdown = on_shutdown

    def _give_up(self, error: Exception) -> None:
        self._watchdog.stop()
        self._guard.trip(error)

    def _scheduled(self, step: Any) -> None:
        queues, pool = self._queues, self._pool
        queues.thread, queues.tokens = threading.get_ident(), step.total_num_scheduled_tokens
        running, starts, appended, resumed = compat.split_resumed(step.scheduled_cached_reqs)
        admissions = []
        if resumed or step.scheduled_new_reqs:
            new = [(r.req_id, r.num_computed_tokens, r.block_ids) for r in step.scheduled_new_reqs]
            admissions = [self._admission(*row) for row in (*resumed, *new)]
            # Requests were admitted in the order of this dict, and may hit each other's blocks.
            order = {request: i for i, request in enumerate(step.num_scheduled_tokens)}
            admissions.sort(key=lambda admission: order[admission.request])
        copies = None
        if step.kv_cache_block_copies:
            copies = {c.dst_block_id: c.src_block_id for c in step.kv_cache_block_copies}
        if step.new_block_ids_to_zero and self._scheduler.connector is None:
            # To the books, zeroing a block is handing it out. A connector's loads exempt some.
            pool.open_journal().granted += step.new_block_ids_to_zero
        journal, pool.journal = pool.journal, None
        step.infersan = self.replica.dispatch(
            Schedule(
                running,
                starts,
                appended,
                admissions,
                step.num_scheduled_tokens,
                step.scheduled_spec_decode_tokens,
                step.finished_req_ids,
                step.preempted_req_ids or (),
                copies,
                journal,
            )
        )

    def _admission(self, request_id: RequestId, start: int, tables: Tables) -> Admission:
        request = self._scheduler.requests[request_id]
        arrival = arrival_of(request)
        return Admission(request_id, arrival.origin, arrival.tokens(request), start, tables)

    def _sampled(self, step: Any, output: Any) -> Sampled:
        tokens = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        riders = output.num_nans_in_logits
        return self.replica.sampled(step.infersan, tokens, riders and riders.get(relay.KEY))

    def _delivered(self, sampled: Sampled, outputs: dict[int, Any]) -> None:
        tokens, altered = sampled.tokens, []
        for batch in outputs.values():
            for output in batch.outputs:
                if (sent := output.new_token_ids) != tokens.get(output.request_id) and sent:
                    altered.append((output.request_id, sent))
        self.replica.delivered(sampled, altered)
        if self.replica.response.escaping:
            leaving = [output for batch in outputs.values() for output in batch.outputs]
            self.replica.response.count_escapes(
                {output.request_id: len(output.new_token_ids) for output in leaving},
                [output.request_id for output in leaving if output.finished],
            )


def _rules_that_do_not_hold(config: Any, monitor: Monitor) -> list[str]:
    if not getattr(config.model_config, "is_diffusion", False):
        return []
    rules = [rule for rule in RULES if rule != "step.progress"]
    monitor.not_covered(rules, "a diffusion model does not generate left to right")
    return rules
