"""Drives vLLM's `EngineCore` as its own busy loop does."""

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from vllm import SamplingParams
from vllm.plugins import load_general_plugins
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.core import EngineCore

from lab.standin import config
from lab.standin.executor import Model, StandInExecutor
from lab.standin.setup import Setup

# In 0.35 a prompt reaches the core as an array.
_ARRAY_PROMPTS = np.ndarray in get_args(EngineCoreRequest.__annotations__["prompt_token_ids"])


class Engine:
    def __init__(self, setup: Setup, model: Model) -> None:
        logging.getLogger("vllm").setLevel(logging.ERROR)  # its advice is about CPU workers
        load_general_plugins()  # a server loads them before it builds its configuration
        executor = functools.partial(StandInExecutor, setup=setup, model=model)
        self.core = EngineCore(config.vllm_config(setup), executor, True)
        self._arrivals = itertools.count(1)

    def request(
        self,
        request_id: str,
        prompt: Sequence[int],
        max_tokens: int,
        *,
        client_id: str | None = None,
        priority: int = 0,
        salt: str | None = None,
        resumable: bool = False,
        **sampling: Any,
    ) -> EngineCoreRequest:
        """The front end's share of an admission, apart so that it can be left out of timings."""
        return EngineCoreRequest(
            request_id=request_id,
            external_req_id=client_id or request_id,
            prompt_token_ids=np.array(prompt, np.int32) if _ARRAY_PROMPTS else list(prompt),
            sampling_params=SamplingParams(temperature=0, max_tokens=max_tokens, **sampling),
            arrival_time=float(next(self._arrivals)),  # breaks ties, so it must be repeatable
            priority=priority,
            cache_salt=salt,
            resumable=resumable,
            mm_features=None,
            pooling_params=None,
            lora_request=None,
            data_parallel_rank=None,
        )

    def add(self, request: EngineCoreRequest) -> None:
        self.core.add_request(*self.core.preprocess_add_request(request))

    @property
    def busy(self) -> bool:
        return self.core.scheduler.has_requests() or bool(self.core.batch_queue)

    def step(self) -> list[EngineCoreOutput]:
        outputs, executed = self.core.step_fn()
        self.core.post_step(executed)
        return outputs[0].outputs if outputs else []
