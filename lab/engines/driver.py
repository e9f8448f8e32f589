"""Steps a real engine by hand, so that arrivals and aborts fall on chosen steps."""

import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from vllm import LLM, RequestOutput, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry

DEFAULTS: Mapping[str, Any] = {
    "enforce_eager": True,
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "enable_prefix_caching": True,
    "num_gpu_blocks_override": 256,
    "use_tqdm_on_load": False,
}


@dataclass(frozen=True)
class Job:
    name: str
    prompt: Sequence[int] | Mapping[str, Any]  # token ids, or a vLLM prompt dict
    tokens: int
    wait: int = 0  # steps between the previous job's arrival and this one's
    priority: int = 0
    abort_after: int | None = None  # steps between its arrival and its abort
    params: Mapping[str, Any] = field(default_factory=dict)  # more SamplingParams fields
    lora: LoRARequest | None = None


@dataclass(frozen=True)
class Result:
    tokens: list[int]
    finish_reason: str
    text: str
    cached_tokens: int


class StepLimitReached(RuntimeError):
    """Jobs were still unfinished after `max_steps`."""


def start(model: str, **llm_kwargs: Any) -> LLM:
    """Starts an engine whose core runs in this process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # vLLM inspects a new architecture in a fresh interpreter, to keep CUDA out of this one.
    with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        return LLM(model, **{**DEFAULTS, **llm_kwargs})


def ngram(k: int) -> dict[str, Any]:
    """The `speculative_config` that drafts `k` tokens by prompt lookup; see `Runner.has_ngram`."""
    return {
        "method": "ngram",
        "num_speculative_tokens": k,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    }


def run(llm: LLM, jobs: Iterable[Job], max_steps: int = 2000) -> dict[str, Result]:
    """Submits the jobs in order and steps until each has finished, failed or been aborted."""
    engine, waiting = llm.llm_engine, deque(jobs)
    names = [job.name for job in waiting]
    if len(set(names)) < len(names):
        raise ValueError(f"jobs need different names: {names}")
    outputs: dict[str, RequestOutput] = {}
    results: dict[str, Result] = {}
    aborts: dict[str, int] = {}
    last_arrival = 0
    for step in range(max_steps + 1):
        while waiting and step >= last_arrival + waiting[0].wait:
            job, last_arrival = waiting.popleft(), step
            _submit(engine, job)
            if job.abort_after is not None:
                aborts[job.name] = step + job.abort_after
        for name, due in aborts.items():
            if step == due and name not in results:
                engine.abort_request([name])
                results[name] = _result(outputs.get(name), "abort")
        if len(results) == len(names):
            return {name: results[name] for name in names}
        if step < max_steps and engine.has_unfinished_requests():
            for output in engine.step():
                outputs[output.request_id] = output
                if output.finished and output.request_id in names:
                    results[output.request_id] = _result(output, output.outputs[0].finish_reason)
    unfinished = [name for name in names if name not in results]
    raise StepLimitReached(f"{unfinished} unfinished after {max_steps} steps")


def _submit(engine: Any, job: Job) -> None:
    params = {"temperature": 0, "ignore_eos": True, "max_tokens": job.tokens, **job.params}
    prompt = job.prompt if isinstance(job.prompt, Mapping) else {"prompt_token_ids": [*job.prompt]}
    engine.add_request(
        job.name,
        dict(prompt),
        SamplingParams(**params),
        lora_request=job.lora,
        priority=job.priority,
    )


def _result(output: RequestOutput | None, finish_reason: str) -> Result:
    if output is None:
        return Result([], finish_reason, "", 0)
    first = output.outputs[0]
    return Result(list(first.token_ids), finish_reason, first.text, output.num_cached_tokens or 0)
