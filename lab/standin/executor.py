"""The one replaced part: an executor that hands each step to a stand-in model."""

from typing import Any, Protocol

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from lab.standin import config
from lab.standin.setup import Setup

_HAS_ROW_INDEX = "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__  # gone in 0.35


class Model(Protocol):
    def run(self, step: SchedulerOutput) -> list[list[int]]:
        """The tokens sampled for each request, in the order of `step.num_scheduled_tokens`."""

    def propose(self, request: str) -> list[int]:
        """Drafts for a request of the last step. Asked only without async scheduling."""


class _Done:
    """A finished future. The real one's locks would be a tenth of a small step's time."""

    __slots__ = ("value",)

    def __init__(self, value: ModelRunnerOutput | None) -> None:
        self.value = value

    def result(self) -> ModelRunnerOutput | None:
        return self.value


class StandInExecutor(Executor):
    def __init__(self, vllm_config: VllmConfig, setup: Setup, model: Model) -> None:
        self._setup, self._model = setup, model
        super().__init__(vllm_config)

    def _init_executor(self) -> None:
        layers = config.layers(self._setup)
        self._answers = {
            "get_kv_cache_spec": layers,
            "get_kv_cache_layer_configs": layers,
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "determine_available_memory": 1 << 40,
            "get_supported_tasks": ("generate",),
        }

    def collective_rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Other calls are commands, such as to warm up, with nothing here to act on."""
        if method not in self._answers:
            return []
        return [self._answers[method]] * self._setup.pipeline_depth

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        planned = [group.layer_names for group in kv_cache_configs[0].kv_cache_groups]
        if planned != [[name] for name in self._answers["get_kv_cache_spec"]]:
            raise ValueError(f"vLLM regrouped {self._setup.groups} as {planned}")

    def check_health(self) -> None:
        """There is no worker that could have died."""

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> _Done:
        requests = list(scheduler_output.num_scheduled_tokens)
        sampled = self._model.run(scheduler_output)
        if _HAS_ROW_INDEX:
            rows = dict(zip(requests, range(len(requests)), strict=True))
            self._output = ModelRunnerOutput(requests, rows, sampled)
        else:
            self._output = ModelRunnerOutput(requests, sampled)
        # As with a worker, a step that ran the model is answered by `sample_tokens`.
        return _Done(None if requests else self._output)

    def sample_tokens(self, grammar_output: None, non_block: bool = False) -> Any:
        return _Done(self._output) if non_block else self._output

    def take_draft_token_ids(self) -> DraftTokenIds:
        requests = self._output.req_ids
        return DraftTokenIds(requests, [self._model.propose(request) for request in requests])
