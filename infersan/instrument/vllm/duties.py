"""Which rules will make checks on this server, and by when each must have made one."""

import weakref
from typing import Any

from infersan.catalog import DEVICE_RULES
from infersan.instrument.collectives.world import World
from infersan.instrument.links import SchedulerLink, WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.options import applicable
from infersan.trace.duties import DECODED, WORKED

_KV = ["kv.written", "kv.identity", "kv.ownership"]
_OF_SCHEDULER = [
    *_KV,
    "step.progress",
    "state.continuity",
    "spec.rollback",
    "weights.content",
    "model.replay",
    "model.reference",
]
_GRAPHS = ["graph.batch", "graph.addresses"]
_ROWS = ["step.inputs", *DEVICE_RULES, "sampler.choice"]


def of_scheduler(recorder: Recorder, scheduler: Any, link: SchedulerLink, queues: Any) -> None:
    """Also writes the start-up line."""
    config, kinds = scheduler.vllm_config, {group.kind for group in link.layout.groups}
    idle = [] if kinds - {"unknown"} else _KV
    if "recurrent" not in kinds:
        idle = [*idle, "state.continuity"]
    rules = [r for r in applicable(recorder, config) if r in link.rules and r not in idle]
    recorder.greet(rules)
    recorder.expect(rules)
    lag = _lag(config)
    recorder.expect({"spec.rollback"} & {*rules}, "paths/speculation", lag)
    if link.identity.relayed:
        recorder.expect({"weights.content"} & {*rules}, "steps", lag)
    # Only the workers know of a pipeline stage that answers too early to be judged.
    if link.identity.relayed and config.parallel_config.pipeline_parallel_size == 1:
        recorder.expect({"state.continuity"} & {*rules}, "steps", lag)

    engine = weakref.proxy(scheduler)

    def is_bypassed() -> bool | None:
        steps = getattr(engine, "current_step", 0)  # which goes up before the hook sees the step
        return False if queues.dispatched else (steps > 1 or None)

    recorder.witness(rules, "steps ran without reaching the scheduler's hook", is_bypassed)


def of_worker(recorder: Recorder, worker: Any) -> list[str]:
    """Returns the rules that rest on the hooks of the model runner."""
    config, parallel = worker.vllm_config, worker.vllm_config.parallel_config
    rules, lag = applicable(recorder, config), _lag(config)
    recorder.expect(rule for rule in rules if rule not in _OF_SCHEDULER)
    recorder.expect({"step.inputs"} & {*rules}, WORKED, 2)
    recorder.expect({"device.slots", "device.inputs"} & {*rules}, WORKED, lag)
    if worker.rank == parallel.world_size - parallel.tensor_parallel_size:  # it has the logits
        recorder.expect({"device.finite", "sampler.choice"} & {*rules}, DECODED, lag)
    recorder.expect({"graph.batch"} & {*rules}, "paths/full", 2)
    return [rule for rule in rules if rule in (*_ROWS, *_GRAPHS)]


def of_collectives(recorder: Recorder, world: World, rank: WorkerLink) -> None:
    """For a tensor-parallel rank, whose every step makes a call."""
    before = world.written

    def is_bypassed() -> bool | None:
        return world.written == before if rank.worked > 1 else None

    reason = "steps ran without reaching the hooks on collectives"
    recorder.witness(["collective.sequence", "collective.stall"], reason, is_bypassed)


def _lag(config: Any) -> int:
    """When so many steps have begun, the first has been answered, and the next has seen that."""
    stages = config.parallel_config.pipeline_parallel_size
    return int(max(stages + 1, getattr(config, "max_concurrent_batches", None) or 0)) + 2
