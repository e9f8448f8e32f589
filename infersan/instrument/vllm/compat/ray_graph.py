"""The older of vLLM's two Ray executors (through 0.32), which steps through a compiled graph.

Its actors call the model runner and not the worker, and only a pipeline's last stage answers.
"""

import copy
import sys
from typing import Any

from infersan.events.reports import RankReport
from infersan.instrument.vllm import table
from infersan.instrument.vllm.worker import relay
from infersan.patches import Call, Wrapper, around

_EXECUTOR = table.RAY_EXECUTOR.owner.partition(":")[0]


def is_used(config: Any) -> bool:
    if not config.parallel_config.use_ray:
        return False
    from vllm.v1.executor.abstract import Executor

    return any(base.__module__ == _EXECUTOR for base in Executor.get_class(config).__mro__)


def wrap_in_actor(wrapper: Wrapper) -> None:
    """Hooks the making of the worker once more, if this process is such an actor.

    Ray subclasses its wrapper with copies of all methods, made before any plugin could load here.
    """
    base = getattr(sys.modules.get("vllm.v1.executor.ray_utils"), "RayWorkerWrapper", None)
    for actor in base.__subclasses__() if base else ():
        if table.NEW_WORKER.methods in vars(actor):
            table.NEW_WORKER.patch(actor, wrapper)


def ask_every_actor(executor: Any, *_: Any, **__: Any) -> None:
    """The executor reads more than one actor's output only for a KV connector's aggregator."""
    if not isinstance(executor.kv_output_aggregator, _Aggregator):
        executor.kv_output_aggregator = _Aggregator(executor.kv_output_aggregator)
        executor.has_connector = True


class _Aggregator(relay.Aggregator):
    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        output = super().aggregate(outputs, output_rank)
        # Arrays arrive as views of Ray's channel, which blocks for as long as one is held.
        reports = copy.deepcopy(relay.reports_on(output))
        return relay.attach(output, lambda _: reports)


class Stage:
    """Has the two methods by which a worker is stepped, and routes the runner's through them."""

    def __init__(self, runner: Any) -> None:
        from vllm.distributed import get_pp_group
        from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

        self._is_last, self._blank = get_pp_group().is_last_rank, EMPTY_MODEL_RUNNER_OUTPUT
        self._for_next_stage: Any = None
        self._earlier: list[RankReport] = []
        execute, sample = around(self._on_execute), around(self._on_sample)
        table.RUNNER_STEPS.patch(runner, execute_model=execute, sample_tokens=sample)

    def execute_model(self, step: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
        output = call(step, *args, **kwargs)
        if self._is_last:
            return output
        self._for_next_stage = output
        return self._blank

    def sample_tokens(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    def _on_execute(self, call: Call, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        step = scheduler_output
        if getattr(step, "infersan", None) is None:
            return call(step, *args, **kwargs)
        self._earlier = getattr(step, "infersan_reports", [])
        output = self._with_earlier(self.execute_model(step, call, *args, **kwargs))
        if self._is_last:
            return output
        # The step itself goes on to the next stage, beside the hidden states.
        step.infersan_reports = relay.reports_on(output)
        output, self._for_next_stage = self._for_next_stage, None
        return output

    def _on_sample(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        return self._with_earlier(self.sample_tokens(call, *args, **kwargs))

    def _with_earlier(self, output: Any) -> Any:
        if output is None or not self._earlier:
            return output
        earlier, self._earlier = self._earlier, []
        ready = output.get_output() if hasattr(output, "get_output") else output
        return relay.attach(ready, lambda _: [*earlier, *relay.reports_on(ready)])
