"""Traffic through connectors that keep KV outside the pool. Run it through `isolated`."""

from collections.abc import Sequence
from typing import Any

from vllm import LLM, SamplingParams

from lab import models
from lab.connectors import store
from lab.engines import driver
from lab.engines.driver import Job
from lab.models import oracle
from lab.scenarios.defects import prompt


def job(name: str, tokens: Sequence[int], n: int = 8, **params: Any) -> Job:
    return Job(name, tokens, n, params={"extra_args": {"kv_transfer_params": params}})


def stocked(prompts: Sequence[Sequence[int]], **options: Any) -> LLM:
    """An engine whose store holds these prompts, and whose prefix cache does not."""
    llm = driver.start(models.tiny("llama"), **{"kv_transfer_config": store.config(), **options})
    driver.run(llm, [job(f"stock-{i}", tokens, 2) for i, tokens in enumerate(prompts)])
    forget(llm)
    return llm


def handed_over(fault: str = "damage", **options: Any) -> dict[str, Any]:
    """Two requests load what an earlier one offered. The victim's data meets the `fault`."""
    text = prompt(1, 96)
    right = oracle.greedy(models.tiny("llama"), text, 8)
    llm, tokens = stocked([prompt(2, 8)], **options), {}
    offer = {"kv_transfer_params": {"do_remote_decode": True}}
    (answer,) = llm.generate(
        {"prompt_token_ids": text}, SamplingParams(max_tokens=1, extra_args=offer), use_tqdm=False
    )
    for name in "neighbour", "victim":
        forget(llm)
        asked = job(name, text, **answer.kv_transfer_params, **{fault: name == "victim"})
        tokens[name] = driver.run(llm, [asked])[name].tokens
    return {"tokens": tokens, "oracle": dict.fromkeys(tokens, right)}


def swapped_layers(**options: Any) -> dict[str, Any]:
    """Through a connector whose every layer is checked by default on a GPU."""
    exact = store.config(connector="NixlBaseConnector")
    return handed_over("swap", kv_transfer_config=exact, **options)


def offloaded(connector: str, **options: Any) -> dict[str, Any]:
    """One of vLLM's own offloading connectors, under a pool so small that blocks come and go."""
    prompts = [prompt(9, 40) + prompt(seed, 30 + 9 * seed) for seed in range(6)]
    extra = {"cpu_bytes_to_use": 1 << 26}
    config = {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    tight = {"num_gpu_blocks_override": 12, "max_model_len": 192, "disable_log_stats": False}
    llm = driver.start(models.tiny("llama"), kv_transfer_config=config, **tight, **options)
    tokens = {}
    for turn in range(3):
        jobs = [Job(f"turn-{turn}-{i}", text, 40) for i, text in enumerate(prompts)]
        results = driver.run(
            llm, [Job(f"aborted-{turn}", prompts[3], 40, abort_after=1), *jobs], 10**5
        )
        tokens |= {one.name: results[one.name].tokens for one in jobs}
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    loaded = {"loaded tokens": counters["vllm:external_prefix_cache_hits"]}
    return {"tokens": tokens, "exercised": loaded}


def forget(llm: LLM) -> None:
    while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
        llm.llm_engine.step()
    assert llm.reset_prefix_cache()
