"""One engine run of `scripts/gpu`: python -m lab.gpu.cases CASE RESULT_FILE."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.plugins import load_general_plugins

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import models
from lab.engines import driver, hosts
from lab.gpu import (
    audits,
    content,
    device,
    fixes,
    graphs,
    probe,
    races,
    ranks,
    transfers,
    values,
    verifying,
    weights,
)
from lab.gpu.catalog import ON_CPU
from lab.scenarios import defects, gated_layers, memory, recurrent_state, stores
from lab.scenarios.defects import Outcome, prompt
from lab.scenarios.recurrent_state import DRAFTS, guessable

GRAPHS: dict[str, Any] = {
    "enforce_eager": False,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    # Triton's kernels need nothing that a bare wheel lacks.
    "attention_backend": "TRITON_ATTN",
    "additional_config": {"gdn_prefill_backend": "triton"},
    # Engines share the card, so none may size its cache by what is free.
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 1 << 28,
}
OPTIONS = {} if ON_CPU else GRAPHS
SPECULATION = {
    "speculative_config": driver.ngram(DRAFTS) | ({} if ON_CPU else {"method": "ngram_gpu"})
}
# What healthy traffic must have done for its silence to count, and vLLM's counter for each.
EXERCISED = {
    "preemptions": "vllm:num_preemptions",
    "cached tokens": "vllm:prefix_cache_hits",
    "drafts": "vllm:spec_decode_num_draft_tokens",
    "accepted drafts": "vllm:spec_decode_num_accepted_tokens",
}


def defect(scenario: Callable[..., Outcome], **options: Any) -> dict[str, Any]:
    outcome = scenario(**OPTIONS, **options)
    return {"tokens": {"victim": outcome.tokens}, "oracle": {"victim": outcome.oracle}}


def check(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    seen = run()
    return {"tokens": {}, "passed": bool(seen["passed"]), "seen": seen}


def healthy(kind: str, blocks: int, **options: Any) -> dict[str, Any]:
    """Chunked prompts with a shared opening, whose answers outgrow the pool."""
    crowded = {
        "max_model_len": 256,
        "max_num_batched_tokens": 96,
        "num_gpu_blocks_override": blocks,
    }
    llm = driver.start(
        models.tiny(kind), disable_log_stats=False, **OPTIONS, **SPECULATION, **crowded, **options
    )
    jobs = []
    for n in range(6):
        job = guessable(f"request-{n}", n, 14 + 3 * n, 72, wait=2)
        # Every other job is free to say anything, which makes a wrong state easier to see.
        params = job.params if n % 2 else {}
        jobs.append(replace(job, prompt=prompt(99, 100) + list(job.prompt), params=params))
    results = driver.run(llm, jobs)
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return {
        "tokens": {name: result.tokens for name, result in results.items()},
        "exercised": {what: counters[counter] for what, counter in EXERCISED.items()},
    }


def healthy_gdn() -> dict[str, Any]:
    from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM

    # vLLM insists on experts, which the tiny model lacks, and GDN's prefill refuses float32.
    with mock.patch.object(Qwen3NextForCausalLM, "set_moe_parameters", lambda _: None):
        return healthy("gdn", 21, dtype="float32" if ON_CPU else "bfloat16")


SCENARIOS: dict[str, Callable[[], dict[str, Any]]] = {
    "padded-prompt": partial(defect, recurrent_state.padded_prompt, **SPECULATION),
    "fresh-row": partial(defect, gated_layers.fresh_row, kind="linear"),
    "healthy-hybrid": partial(healthy, "hybrid", 22),
    "healthy-gdn": healthy_gdn,
    "healthy-llama": partial(healthy, "llama", 12),
    "healthy-compiled": partial(graphs.compiled, OPTIONS),
    "healthy-invariant": partial(graphs.compiled, OPTIONS, "VLLM_BATCH_INVARIANT"),
    "healthy-breakable": partial(graphs.compiled, OPTIONS, "VLLM_USE_BREAKABLE_CUDAGRAPH"),
    "fresh-row-in-decode-graph": partial(graphs.fresh_row_in_decode_graph, OPTIONS),
    "priority-preemption": partial(defect, defects.priority_preemption),
    "lost-cache": partial(memory.lost_cache, False, enable_sleep_mode=True, **OPTIONS),
    "damaged-weight": partial(weights.damaged, OPTIONS),
    "weight-sums": partial(check, weights.sums),
    "frozen-branch": partial(graphs.frozen_branch, OPTIONS),
    "moved-weight": partial(graphs.moved_weight, OPTIONS),
    "prefill-in-decode-graph": partial(graphs.prefill_in_decode_graph, OPTIONS),
    "collectives-in-a-graph": partial(check, graphs.collectives_in_a_graph),
    **{name: partial(case, OPTIONS) for name, (case, _) in device.CASES.items()},
    **{
        name: partial(check, fixes.CHECKS[title])
        for name, title in {
            "fix-probes": "probes leave CUDA alone",
            "fix-sparse-indices": "sparse indices in a graph",
            "drafter-graphs": "stock drafter has piecewise graphs",
            "fix-drafter-graphs": "fixed drafter has no graphs",
        }.items()
    },
    **{name: partial(values.struck, fault, OPTIONS) for name, fault in values.FAULTS.items()},
    "outside-the-grammar": partial(values.ungrammatical, OPTIONS),
    "random-sampling": partial(values.random_sampling, OPTIONS, drafts=False),
    "random-drafts": partial(values.random_sampling, OPTIONS, drafts=True),
    **{name: partial(case, **OPTIONS) for name, case in content.CASES.items()},
    **{name: partial(case, OPTIONS) for name, case in audits.CASES.items()},
    **ranks.CASES,
    "healthy-nixl": transfers.nixl_pair,
    "verify-8b": verifying.eight_billion,
    "probe-soak": partial(check, partial(probe.soak, OPTIONS)),
    "damaged-load": partial(stores.handed_over, **OPTIONS),
    "swapped-layers": partial(stores.swapped_layers, **OPTIONS),
    "healthy-offloading": partial(stores.offloaded, "OffloadingConnector", **OPTIONS),
    "healthy-simple-offloading": partial(stores.offloaded, "SimpleCPUOffloadConnector", **OPTIONS),
    "layer-race": partial(races.indexed, OPTIONS, 1024),
    "layer-race-doubled": partial(races.indexed, OPTIONS, 2048),
    "layer-race-compiled": partial(races.indexed, OPTIONS, 2048, compiled=True),
    "layer-late-wait": partial(races.late_wait, OPTIONS),
    "layer-full-graph": partial(races.full_graph, OPTIONS),
}


def main(case: str, result_file: str) -> None:
    before = torch.cuda.is_initialized()
    load_general_plugins()
    cuda = {"on import": before, "after plugins": torch.cuda.is_initialized()}
    with hosts.like_a_pod():  # so its reference need not wait for other engines'
        result = SCENARIOS[case]()
    runs = Path(os.environ["INFERSAN_DIR"])
    report = summarize(read(runs)) if runs.exists() else None
    Path(result_file).write_text(json.dumps({**result, "cuda": cuda, "report": report}))


if __name__ == "__main__":
    main(*sys.argv[1:])
