"""Races between the compute stream and the copies of vLLM's own offloading connector."""

from typing import Any

from lab import models
from lab.engines import driver, streams
from lab.engines.driver import Job
from lab.faults import patch
from lab.faults.scheduler import SCHEDULER
from lab.faults.source import rewrite
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.scenarios.stores import forget
from lab.scorecard.case import Case, Seen, judged, struck

_STREAMS = "CUDA streams"
_PROMPT = prompt(1, 200)


def _stocked(model: str, **options: Any) -> Any:
    """An engine whose host memory holds the prompt, and whose pool holds other data."""
    small = {"num_gpu_blocks_override": 12, "max_model_len": 320, **options}
    llm = driver.start(model, kv_transfer_config=streams.config(), **small)
    driver.run(llm, [Job("stock", _PROMPT, 2)])
    driver.run(llm, [Job(f"filler-{seed}", prompt(seed, 300), 2) for seed in (2, 3)])
    forget(llm)
    return llm


def undeferred_free(defective: bool) -> Seen:
    """The victim's load waits for the blocks of a request that stops with a step scheduled."""
    model, hog = models.tiny("llama"), prompt(4, 300)
    right, answer = oracle.greedy(model, _PROMPT, 8), oracle.greedy(model, hog, 8)
    streams.install()

    @patch(f"{SCHEDULER}._request_blocks_can_be_freed")
    def _(can_be_freed: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if "hog" in args[0].request_id:
            struck()
        return can_be_freed(*args, **kwargs)

    llm = _stocked(model)
    llm.llm_engine.engine_core.engine_core.scheduler.defer_block_free = not defective
    stops = Job("hog", hog, 16, params={"stop_token_ids": [max(answer, key=answer.index)]})
    results = driver.run(llm, [stops, Job("victim", _PROMPT, 8, wait=1)])
    return judged([(results["victim"], right)])


def zeroed_load(defective: bool) -> Seen:
    model = models.tiny("hybrid")
    right = oracle.greedy(model, _PROMPT, 8)
    streams.install()
    if defective:

        @patch("vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots")
        def _(allocate: Any, _: Any, args: Any, kwargs: Any) -> Any:
            if kwargs.pop("skip_zeroing_group_ids", ()):
                struck()
            return allocate(*args, **kwargs)

    llm = _stocked(model, num_gpu_blocks_override=24, max_num_batched_tokens=96)
    return judged([(driver.run(llm, [Job("victim", _PROMPT, 8)])["victim"], right)])


def unordered_store(defective: bool) -> Seen:
    """Each chunk of the prompt is offloaded with the next step, while its own is in flight."""
    model = models.tiny("llama")
    right = oracle.greedy(model, _PROMPT, 8)
    streams.install(on_race=struck)
    if defective:
        unordered = "wait_event=self._store_compute_done", "wait_event=None"
        rewrite(f"{streams.OFFLOAD}.worker:SimpleCPUOffloadWorker.wait_for_save", unordered)
    llm = _stocked(model, max_num_batched_tokens=96)
    return judged([(driver.run(llm, [Job("victim", _PROMPT, 8)])["victim"], right)])


CASES = [
    Case(35, "vllm-0.35", "Blocks are freed at once", undeferred_free, _STREAMS),
    Case(36, "vllm-0.35", "A load's blocks are listed for zeroing", zeroed_load, _STREAMS),
    Case(
        37,
        "vllm-0.35",
        "An offload waits for no event; `INFERSAN_DEEP=1`",
        unordered_store,
        _STREAMS,
        env={"INFERSAN_DEEP": "1"},
    ),
]
