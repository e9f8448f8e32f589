"""The cases of `scripts/gpu` for `device.inputs` and `sampler.choice`."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm import LLM
from vllm.sampling_params import RequestOutputKind

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import values
from lab.gpu.catalog import ON_CPU, PROGRESS, seconds_left
from lab.gpu.device import ANSWER, CROWD
from lab.models import oracle
from lab.scenarios import sampling

# As good as greedy, but by the path of a random sample.
TOP_ONE = {"temperature": 0.7, "top_k": 1}
_UNSTREAMED = {"detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
_SPECULATION = {"speculative_config": driver.ngram(3) | ({} if ON_CPU else {"method": "ngram_gpu"})}


def struck(fault: Callable[[], None], options: dict[str, Any]) -> dict[str, Any]:
    model = models.tiny("llama")
    right = oracle.greedy(model, CROWD[1].prompt, ANSWER)
    llm = driver.start(model, **options)
    fault()
    results = driver.run(llm, [replace(job, params=TOP_ONE) for job in CROWD])
    assert faults.fired[fault.__name__]
    return {"tokens": {"victim": results["victim"].tokens}, "oracle": {"victim": right}}


def outside_the_grammar(options: dict[str, Any]) -> driver.Result:
    """Its prompt suggests drafts that the grammar allows, and what follows them has no mask."""
    llm = _with_grammars(models.tiny("llama"), options | _SPECULATION | {"async_scheduling": True})
    text = [*models.prompt(3, 20), *map(ord, "abaabb")]
    job = Job("victim", text, 24, params=sampling.grammar("[ab]{40}"))
    return driver.run(llm, [job])["victim"]


def ungrammatical(options: dict[str, Any]) -> dict[str, Any]:
    values.lost_drafts()
    tokens = outside_the_grammar(options).tokens
    allowed = [token for token in tokens if token in map(ord, "ab")]
    return {"tokens": {"victim": tokens}, "oracle": {"victim": allowed}}


def random_sampling(options: dict[str, Any], *, drafts: bool) -> dict[str, Any]:
    """A model with a real vocabulary, in bfloat16. Without drafts, its KV is FP8."""
    rows, tokens, wanted = (4, 4, 10) if ON_CPU else (256, 400, 275_000)
    options = options | {"dtype": "bfloat16", "max_num_seqs": rows, "num_gpu_blocks_override": 4096}
    options |= {"max_num_batched_tokens": 2048} | (_SPECULATION if drafts else {})
    if not (ON_CPU or drafts):
        options["kv_cache_dtype"] = "fp8"
    llm = _with_grammars(_wide(300 if ON_CPU else 151_936), options)
    is_on, began = os.environ["INFERSAN"] != "0", time.monotonic()
    seen = {"last seed": int.from_bytes(os.urandom(3)), "sampled": 0, "judged": 0, "seconds": 0}

    def serve(tokens: int, edits: float, *more: Job, grammars: bool = False) -> None:
        seen["last seed"] += 1
        jobs = sampling.jobs(seen["last seed"], rows - len(more), tokens, 256, edits, drafts=drafts)
        changed = _UNSTREAMED if grammars else _UNSTREAMED | {"structured_outputs": None}
        jobs = [replace(job, params={**job.params, **changed}) for job in (*jobs, *more)]
        seen["sampled"] += sum(len(each.tokens) for each in driver.run(llm, jobs).values())
        if is_on:
            report = summarize(read(Path(os.environ["INFERSAN_DIR"])))
            seen["judged"] = report["checks"].get("sampler.choice", 0)
        seen["seconds"] = round(time.monotonic() - began)
        print(PROGRESS, seen, flush=True)

    while is_on and seen["judged"] < wanted and seconds_left() > 20:
        serve(tokens, 0.08)  # so few requests change their logits that none waits for a turn
    passed = not is_on or seen["judged"] > 0.9 * seen["sampled"]
    # Then so many do that they take turns. Stock vLLM serves only these. Grammars come last,
    # so that a backend that does not work on this machine costs none of the count.
    biased = Job("biased", models.prompt(1, 9), tokens // 4, params={"logit_bias": {97: 9, 98: 8}})
    serve(max(2, tokens // 4), 0.5, *[biased] * (not drafts), grammars=is_on)
    return {"tokens": {}, "passed": passed, "seen": seen}


def _wide(vocabulary: int) -> str:
    config = transformers.AutoConfig.from_pretrained(models.tiny("llama"), vocab_size=vocabulary)
    folder = tempfile.mkdtemp()
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.lm_head.weight.data *= 3  # so that a few tokens stand out, as in a trained model
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(models.tiny("llama")).save_pretrained(folder)
    return folder


def _with_grammars(model: str, options: dict[str, Any]) -> LLM:
    """Otherwise a grammar compiles on a thread, while empty steps use up the driver's limit."""
    llm = driver.start(model, **options, **sampling.ENGINE)
    manager = llm.llm_engine.engine_core.engine_core.structured_output_manager
    manager._use_async_grammar_compilation = False
    return llm


FAULTS = {
    "gathered-table": values.gathered_table,
    "foreign-input-token": values.foreign_input_token,
    "foreign-sample": values.foreign_sample,
    "zero-noise": values.zero_noise,
}
