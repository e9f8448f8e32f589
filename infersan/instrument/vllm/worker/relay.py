"""The way back: each rank's report reaches the scheduler with that step's output.

`ModelRunnerOutput` has slots and no spare field, so a report rides in its per-request NaN
counts, under a key that is no request id. The scheduler looks up only request ids there.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from infersan.events.reports import RankReport
from infersan.patches import Call

KEY = ("infersan",)
_STEP_CALLS = ("execute_model", "sample_tokens")
_SLOT = "ec_output_aggregator"


def reaches_scheduler(config: Any) -> bool:
    """Whether the executor of this `VllmConfig` hears from every rank that one scheduler has."""
    parallel = config.parallel_config
    if parallel.world_size == 1:
        return True
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    executor = Executor.get_class(config)
    if hasattr(executor, "_execute_dag"):  # see `ray_graph`
        return True
    return issubclass(executor, MultiprocExecutor) and _takes_aggregator(executor.collective_rpc)


def attach(output: Any, reports: Callable[[Any], list[RankReport]]) -> Any:
    """A step's output, or the promise of one, with the reports that are made of it once ready."""
    if hasattr(output, "get_output"):
        return _then(output, attach, reports)
    # This can run outside any guard. The scheduler's hook reports a release that lacks the field.
    if (ready := reports(output)) and hasattr(output, "num_nans_in_logits"):
        output = copy.copy(output)  # an empty output is one shared constant
        output.num_nans_in_logits = {**(output.num_nans_in_logits or {}), KEY: ready}
    return output


def reports_on(output: Any) -> list[RankReport]:
    return [*(getattr(output, "num_nans_in_logits", None) or {}).get(KEY, ())]


def blank_output(output: Any, waits: bool) -> Any:
    """An empty output. With `waits` it is ready no sooner than the real one, as the device is."""
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    if waits and hasattr(output, "get_output"):
        return _then(output, lambda _, empty: empty, EMPTY_MODEL_RUNNER_OUTPUT)
    return EMPTY_MODEL_RUNNER_OUTPUT


def _then(promise: Any, change: Callable[[Any, Any], Any], argument: object) -> Any:
    """A continuation on one step's output, for which a recorded `Patch` would cost too much."""
    resolve = promise.get_output

    def get_output() -> Any:
        # This hook and the promise hold each other, and the promise holds the device's memory.
        vars(promise).pop("get_output", None)
        return change(resolve(), argument)

    promise.get_output = get_output
    return promise


def ask_every_rank(call: Call) -> Call:
    """Only one rank answers a step, unless the executor is given an aggregator."""

    def on_rpc(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] in _STEP_CALLS and _takes_aggregator(type(executor).collective_rpc):
            kwargs[_SLOT] = Aggregator(kwargs.get(_SLOT))
        return call(executor, *args, **kwargs)

    return on_rpc


@functools.cache
def _takes_aggregator(collective_rpc: Any) -> bool:
    return _SLOT in inspect.signature(collective_rpc).parameters


class Aggregator:
    """Goes last, around the engine's own aggregator in that place if it has one."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        result = outputs[output_rank]
        if self._inner:
            result = self._inner.aggregate(outputs, output_rank=output_rank)
        reports = [report for output in outputs for report in reports_on(output)]
        return attach(result, lambda _: reports) if reports and result is not None else result
