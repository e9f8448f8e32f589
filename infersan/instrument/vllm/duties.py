"""Which rules will make checks on this server, and by when each must have made one."""

import os
import weakref
from typing import Any

from infersan.catalog import COLLECTIVE_RULES, RULES, TRANSFER_RULES
from infersan.monitor.process import Monitor
from infersan.monitor.replica import Replica
from infersan.monitor.world import World
from infersan.trace.duties import DECODED, WORKED

_KV = ["kv.written", "kv.identity", "kv.ownership"]
_OF_SCHEDULER = [*_KV, "step.progress", "state.continuity", "spec.rollback"]
_GRAPHS = ["graph.batch", "graph.addresses"]
_DEEP = ["transfer.content", "collective.agreement", "graph.shadow"]
_ROWS = ["step.inputs", "device.slots", "device.finite", "device.indices"]


def applicable(monitor: Monitor, config: Any) -> list[str]:
    """The rules for which this `VllmConfig` makes work."""
    model, parallel = config.model_config, config.parallel_config
    if getattr(model, "is_diffusion", False):
        return ["step.progress"]
    spreads_experts = parallel.data_parallel_size > 1 and getattr(model, "is_moe", False)
    is_invariant = os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0")
    needs = [
        (["kv.identity"], config.cache_config.enable_prefix_caching),
        (["spec.rollback"], config.speculative_config),
        (TRANSFER_RULES, config.kv_transfer_config),
        (COLLECTIVE_RULES, parallel.world_size * parallel.data_parallel_size > 1),
        (["stage.sizes"], spreads_experts or getattr(parallel, "use_ubatching", False)),
        (["collective.agreement"], parallel.tensor_parallel_size > 1),
        ([*_GRAPHS, "graph.shadow"], _has_graphs(config)),
        (["graph.invariance"], is_invariant),
        (_DEEP, monitor.settings.deep),
        (_ROWS, parallel.prefill_context_parallel_size == 1 and not only_encodes(config)),
        (["device.finite"], model.runner_type == "generate"),
        (["device.indices"], getattr(model.hf_text_config, "index_topk", None)),
        (["weights.restored"], model.enable_sleep_mode),
    ]
    idle = {rule for rules, is_met in needs if not is_met for rule in rules}
    return [rule for rule in RULES if rule not in idle and rule not in monitor.settings.skip]


def only_encodes(config: Any) -> bool:
    """Such a server's steps end before the runner builds a batch."""
    transfer = config.ec_transfer_config
    return bool(
        getattr(config, "is_mm_encoder_only", False) or (transfer and not transfer.is_ec_consumer)
    )


def of_scheduler(monitor: Monitor, scheduler: Any, replica: Replica) -> None:
    """Also writes the start-up line."""
    config, kinds = scheduler.vllm_config, {group.kind for group in replica.ledger.layout.groups}
    idle = [] if kinds - {"unknown"} else _KV
    if "recurrent" not in kinds:
        idle = [*idle, "state.continuity"]
    rules = [r for r in applicable(monitor, config) if r in replica.rules.names and r not in idle]
    monitor.greet(rules)
    monitor.expect(rules)
    lag = _lag(config)
    monitor.expect({"spec.rollback"} & {*rules}, "paths/speculation", lag)
    # Only the workers know of a pipeline stage that answers too early to be judged.
    if replica.identity.relayed and config.parallel_config.pipeline_parallel_size == 1:
        monitor.expect({"state.continuity"} & {*rules}, "steps", lag)

    engine, ledger = weakref.proxy(scheduler), weakref.proxy(replica.ledger)

    def is_bypassed() -> bool | None:
        steps = getattr(engine, "current_step", 0)  # which goes up before the hook sees the step
        return False if ledger.step else (steps > 1 or None)

    monitor.duties.witness(rules, "steps ran without reaching the scheduler's hook", is_bypassed)


def of_worker(monitor: Monitor, worker: Any) -> list[str]:
    """Returns the rules that rest on the hooks of the model runner."""
    config, parallel = worker.vllm_config, worker.vllm_config.parallel_config
    rules, lag = applicable(monitor, config), _lag(config)
    monitor.expect(rule for rule in rules if rule not in _OF_SCHEDULER)
    monitor.expect({"step.inputs"} & {*rules}, WORKED, 2)
    monitor.expect({"device.slots"} & {*rules}, WORKED, lag)
    if worker.rank == parallel.world_size - parallel.tensor_parallel_size:  # it has the logits
        monitor.expect({"device.finite"} & {*rules}, DECODED, lag)
    monitor.expect({"graph.batch"} & {*rules}, "paths/full", 2)
    return [rule for rule in rules if rule in (*_ROWS, *_GRAPHS)]


def of_collectives(monitor: Monitor, world: World) -> None:
    """For a tensor-parallel rank, whose every step makes a call."""
    writer = monitor.open("worker")
    worked, before = writer.counter(WORKED), world.work

    def is_bypassed() -> bool | None:
        return world.work == before if writer.counts[worked] > 1 else None

    reason = "steps ran without reaching the hooks on collectives"
    monitor.duties.witness(["collective.sequence", "collective.stall"], reason, is_bypassed)


def _lag(config: Any) -> int:
    """When so many steps have begun, the first has been answered, and the next has seen that."""
    return int(config.parallel_config.pipeline_parallel_size) + 3


def _has_graphs(config: Any) -> bool:
    mode = config.compilation_config.cudagraph_mode
    is_on = mode is not None and mode.name != "NONE" and not config.model_config.enforce_eager
    return is_on and config.device_config.device_type == "cuda"
