"""Per-row state that stays behind, or moves twice, when rows or slots change places."""

from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import adapters, patch
from lab.scenarios import adapter_traffic
from lab.scenarios.defects import prompt
from lab.scenarios.recurrent_state import expected
from lab.scorecard.case import Case, Seen, judged, struck

V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
_BATCH = "vllm.v1.worker.gpu_input_batch:InputBatch"
_PICKY = {"allowed_token_ids": [5, 6]}


def vacated_mask(defective: bool) -> Seen:
    @patch(f"{_BATCH}.add_request")
    def _(add: Any, batch: Any, args: Any, kwargs: Any) -> Any:
        row, masks = add(*args, **kwargs), batch.allowed_token_ids_mask_cpu_tensor
        if not args[0].sampling_params.allowed_token_ids and masks is not None and masks[row].any():
            struck()
        return row

    jobs = [
        Job("short", prompt(1, 10), 2 if defective else 8),  # "picky" moves into its row
        Job("picky", prompt(2, 10), 8, params=_PICKY),
        Job("victim", prompt(3, 10), 12, wait=5),
    ]
    return _play("llama", jobs)


def swapped_mask(defective: bool) -> Seen:
    """Recurrent layers want decodes first, so "picky" changes places with a longer prefill."""

    @patch(f"{_BATCH}.swap_states")
    def _(swap: Any, batch: Any, args: Any, kwargs: Any) -> None:
        masks, rows = batch.allowed_token_ids_mask_cpu_tensor, [*args]
        before = masks[rows]
        swap(*args, **kwargs)
        if not masks[rows[::-1]].equal(before):
            struck()

    jobs = [Job("victim", prompt(3, 60), 6), Job("picky", prompt(2, 10), 8, params=_PICKY)]
    return _play("mamba2", jobs if defective else jobs[::-1], long_prefill_token_threshold=32)


def rotated_slots(defective: bool) -> Seen:
    if defective:
        adapters.stale_routing()
    return judged(adapter_traffic.rotated_slots(struck))


def _play(kind: str, jobs: list[Job], **options: Any) -> Seen:
    model = models.tiny(kind)
    right = [expected(model, job) for job in jobs]
    results = driver.run(driver.start(model, **options), jobs)
    return judged(zip(results.values(), right, strict=True))


CASES = [
    Case(
        52, "vllm-0.30", "Unmodified V1 runner; a request takes a vacated row", vacated_mask, env=V1
    ),
    Case(
        52,
        "vllm-0.30",
        "Unmodified V1 runner; two rows are swapped",
        swapped_mask,
        env=V1,
        note="Each recomputation is a prefill and swaps the rows again, so a request fails.",
    ),
    Case(54, "vllm-0.35", "The routing's memo ignores the slots' layout", rotated_slots),
]
