"""Defects of the prefix cache."""

import os
from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import named, patch
from lab.faults.scheduler import CACHE, SCHEDULER
from lab.models import adapters, oracle
from lab.scenarios import adapter_traffic, defects
from lab.scorecard.case import Case, Seen, folder, judged, struck


def priority_preemption(defective: bool) -> Seen:
    if not defective:
        os.environ["INFERSAN_FIXES"] = "preemption-cache"

    @patch(f"{SCHEDULER}._preempt_request")
    def _(preempt: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        request, cache = args[0], scheduler.kv_cache_manager
        first_unwritten = -(-request.num_computed_tokens // scheduler.block_size)
        (table,) = cache.get_blocks(request.request_id).blocks
        if any(block.block_hash for block in table[first_unwritten:]):
            struck()
        return preempt(*args, **kwargs)

    outcome = defects.priority_preemption()
    return judged([(outcome, outcome.oracle), (outcome.later, outcome.oracle)])


def salt_like_an_adapter(defective: bool) -> Seen:
    _strike_at_the_hit()
    return judged(adapter_traffic.salt_like_an_adapter("tenant" if defective else "another"))


def lora_reload(defective: bool) -> Seen:
    _strike_at_the_hit()
    outcome = defects.lora_reload(same_weights=not defective)
    return judged([(outcome, outcome.oracle)])


def embedding_mask(defective: bool) -> Seen:
    _strike_at_the_hit()
    outcome = defects.embedding_mask(same_mask=not defective)
    return judged([(outcome, outcome.oracle)])


def weight_update(defective: bool) -> Seen:
    _strike_at_the_hit()
    model, question = models.tiny("llama"), defects.prompt(0, 100)
    trained = adapters.merge(model, folder() / "trained", 1)
    right = oracle.greedy(trained, question, defects.ANSWER)
    llm = driver.start(model)
    driver.run(llm, [Job("before", question, 1)])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": trained})
    if not defective:
        llm.reset_prefix_cache()
    return judged([(driver.run(llm, [Job("victim", question, len(right))])["victim"], right)])


def _strike_at_the_hit() -> None:
    @patch(f"{CACHE}.get_computed_blocks")
    def _(lookup: Any, _: Any, args: Any, kwargs: Any) -> Any:
        found = lookup(*args, **kwargs)
        if found[1] and named([args[0].request_id]):
            struck()
        return found


CASES = [
    Case(9, "vllm-0.35", "Unmodified, with priority scheduling", priority_preemption),
    Case(10, "vllm-0.30", "Unmodified; a salt equals an adapter's name", salt_like_an_adapter),
    Case(11, "vllm-0.35", "Unmodified; an adapter is reloaded in place", lora_reload),
    Case(12, "vllm-0.35", "Unmodified; two prompts differ only in their mask", embedding_mask),
    Case(
        57,
        "vllm-0.35",
        "Unmodified; a prompt is repeated after a weight update",
        weight_update,
        stand_in="`reload_weights` from disk, for a trainer's transfer",
        note="vLLM keeps its cache over an update on purpose, so this is reported and left alone.",
    ),
]
