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
from vllm.sampling_params import RequestOutputKind

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import values
from lab.gpu.command import ON_CPU
from lab.gpu.device import ANSWER, CROWD
from lab.models import oracle
from lab.scenarios import sampling

# As good as greedy, but by the path of a random sample.
TOP_ONE = {"temperature": 0.7, "top_k": 1}
_MOST_SECONDS = 60  # after which no further batch begins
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
    llm = driver.start(models.tiny("llama"), async_scheduling=True, **options, **_SPECULATION)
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
    vocabulary, rows, tokens, wanted = (300, 4, 4, 10) if ON_CPU else (151_936, 256, 400, 300_000)
    config = transformers.AutoConfig.from_pretrained(models.tiny("llama"), vocab_size=vocabulary)
    folder = tempfile.mkdtemp()
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.lm_head.weight.data *= 3  # so that a few tokens stand out, as in a trained model
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(models.tiny("llama")).save_pretrained(folder)
    options = options | sampling.ENGINE | {"max_num_seqs": rows, "num_gpu_blocks_override": 4096}
    options |= {"dtype": "bfloat16"} | (_SPECULATION if drafts else {})
    if not (ON_CPU or drafts):
        options["kv_cache_dtype"] = "fp8"
    llm, sampled = driver.start(folder, **options), 0
    is_on, seed = os.environ["INFERSAN"] != "0", int.from_bytes(os.urandom(3))
    deadline = time.monotonic() + _MOST_SECONDS
    while sampled < (wanted if is_on else 1) and time.monotonic() < deadline:
        seed += 1
        batch = sampling.jobs(seed, rows, tokens if is_on else 4, 256, 0.08, drafts=drafts)
        batch = [replace(job, params={**job.params, **_UNSTREAMED}) for job in batch]
        sampled += sum(len(result.tokens) for result in driver.run(llm, batch).values())
    checks = summarize(read(Path(os.environ["INFERSAN_DIR"])))["checks"] if is_on else {}
    judged = checks.get("sampler.choice", 0)
    seen = {"last seed": seed, "sampled": sampled, "judged": judged}
    return {"tokens": {}, "passed": not is_on or judged > 0.9 * sampled, "seen": seen}


FAULTS = {
    "gathered-table": values.gathered_table,
    "foreign-input-token": values.foreign_input_token,
    "foreign-sample": values.foreign_sample,
    "zero-noise": values.zero_noise,
}
