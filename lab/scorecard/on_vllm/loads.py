"""What the unmodified scheduler makes of loads that are rejected, or that have to wait."""

import time
from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.faults.scheduler import SCHEDULER
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.scenarios.stores import job, stocked
from lab.scorecard.case import Case, Seen, judged, struck

_STALL_SECONDS = 2
_WATCHED = {"INFERSAN_STALL_SECONDS": str(_STALL_SECONDS)}


def _unless_hung(llm: Any, jobs: list[Job], right: list[list[int]]) -> Seen:
    try:
        results = driver.run(llm, jobs, max_steps=200)
    except driver.StepLimitReached:
        engine, deadline = llm.llm_engine, time.monotonic() + 3 * _STALL_SECONDS
        ended = []
        while engine.has_unfinished_requests() and time.monotonic() < deadline:
            ended += [output.outputs[0].finish_reason for output in engine.step()]
            time.sleep(0.001)
        return Seen(hung=engine.has_unfinished_requests(), failed="error" in ended)
    return judged(zip(results.values(), right, strict=True))


def _rejected_load(defective: bool, **options: Any) -> Seen:
    text = prompt(1, 100)
    right = oracle.greedy(models.tiny("llama"), text, 8)

    @patch(f"{SCHEDULER}._handle_invalid_blocks")
    def _(handle: Any, _: Any, args: Any, kwargs: Any) -> Any:
        struck()
        return handle(*args, **kwargs)

    victim = job("victim", text, sync=True, **{"lose": 1} if defective else {})
    return _unless_hung(stocked([text], **options), [victim], [right])


def device_not_rewound(defective: bool) -> Seen:
    return _rejected_load(defective, async_scheduling=False)


def placeholders_kept(defective: bool) -> Seen:
    return _rejected_load(defective, async_scheduling=True)


def load_behind_the_head(defective: bool) -> Seen:
    """A lookup is undecided while a later request's load takes the blocks that it will need."""
    head, loaded = prompt(1, 200), prompt(2, 200)
    right = [oracle.greedy(models.tiny("llama"), text, 8) for text in (head, loaded)]
    llm = stocked([loaded], num_gpu_blocks_override=12, max_model_len=256)
    jobs = [job("head", head, undecided=int(defective)), job("loaded", loaded)]
    struck()
    return _unless_hung(llm, jobs, right)


def no_room_for_drafts(defective: bool) -> Seen:
    """Two loads fill the pool exactly, and each then needs a block more for its drafts."""
    model, texts = models.tiny("llama"), [prompt(1, 128), prompt(2, 128)]
    right = [oracle.greedy(model, text, 8) for text in texts]
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    pool = {"num_gpu_blocks_override": 9 if defective else 11, "max_model_len": 192}
    llm = stocked(texts, speculative_config=drafts, **pool)
    jobs = [job(f"loaded-{i}", text, do_remote_prefill=True) for i, text in enumerate(texts)]
    struck()
    return _unless_hung(llm, jobs, right)


_REPORTED = "A stalled queue is reported, and not contained. vLLM 0.31 serves these requests."
CASES = [
    Case(
        38,
        "vllm-0.35",
        "Unmodified; the lab's connector rejects a synchronous load",
        device_not_rewound,
    ),
    Case(38, "vllm-0.35", "The same, under async scheduling", placeholders_kept, env=_WATCHED),
    Case(
        49,
        "vllm-0.30",
        "Unmodified; the lab's connector loads behind an undecided lookup",
        load_behind_the_head,
        env=_WATCHED,
        note=_REPORTED,
    ),
    Case(
        49,
        "vllm-0.30",
        "Unmodified; its loads leave no block for drafts",
        no_room_for_drafts,
        env={**_WATCHED, "VLLM_USE_V2_MODEL_RUNNER": "0"},
        note=_REPORTED,
    ),
]
