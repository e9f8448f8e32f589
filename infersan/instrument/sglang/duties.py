"""Which rules will make checks on this server, and by when each must have made one."""

import weakref
from typing import Any

from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang.values.coverage import TEXT, has_text_hook
from infersan.trace.duties import DECODED, WORKED

_UNCHECKED = ["transfer.geometry", "stage.sizes"]


def declare(recorder: Recorder, scheduler: Any, place: Any, watch: Any) -> None:
    """The first rank also writes the start-up line. `watch` is its `SchedulerWatch`."""
    idle = _idle(recorder, scheduler, has_loads=watch.link.layout.has_loads)
    rules = [rule for rule in watch.link.rules if rule not in idle]
    if watch.leads:
        has_text = has_text_hook(scheduler) and TEXT not in recorder.settings.skip
        recorder.greet(rules + [TEXT] * has_text)
    recorder.expect(rules)
    lag = 2 * place.pp_size + 3  # the checker gets a step only with its result
    recorder.expect({"kv.written", "device.slots"} & {*rules}, WORKED, lag)
    if watch.leads:  # whose checker compares the sums of all ranks
        recorder.expect({"weights.content"} & {*rules}, WORKED, lag)
    if place.pp_rank == place.pp_size - 1:
        recorder.expect(
            {"device.finite", "device.inputs", "sampler.choice"} & {*rules}, DECODED, lag
        )

    engine, hooks = weakref.proxy(scheduler), weakref.proxy(watch)
    before = scheduler.forward_ct

    def is_bypassed() -> bool | None:
        steps = engine.forward_ct - before
        return False if hooks.is_reached else (steps > 1 or None)

    recorder.witness(rules, "steps ran without reaching the scheduler's hook", is_bypassed)


def _idle(recorder: Recorder, scheduler: Any, *, has_loads: bool) -> set[str]:
    needs = [
        (_UNCHECKED, False),
        (["transfer.order"], has_loads or scheduler.disaggregation_mode.name != "NULL"),
        (["transfer.identity", "transfer.content"], scheduler.disaggregation_mode.name == "DECODE"),
        (["kv.identity"], not getattr(scheduler.tree_cache, "disable", False)),
        (["collective.agreement"], recorder.settings.deep),
        (["device.finite", "sampler.choice"], scheduler.is_generation),
    ]
    return {rule for rules, is_met in needs if not is_met for rule in rules}
