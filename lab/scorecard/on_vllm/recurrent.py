"""Defects of recurrent state."""

import os
from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import named, patch, recurrent
from lab.faults.scheduler import SCHEDULER
from lab.faults.source import rewrite
from lab.models import oracle
from lab.scenarios import gated_layers, recurrent_state
from lab.scenarios.defects import ANSWER, prompt
from lab.scenarios.recurrent_state import guessable
from lab.scorecard.case import Case, Seen, judged, struck

V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
_MAMBA = f"{recurrent.BUILDER}._compute_common_metadata"
_GDN = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder.build"
_SPLIT = f"{SCHEDULER}._mamba_block_aligned_split"


def fresh_row_in_mamba(defective: bool) -> Seen:
    if defective:
        recurrent.fresh_row_as_decode()
    _strike_at_a_fresh_decode(_MAMBA)
    outcome = recurrent_state.one_token_budget("mamba2")
    return judged([(outcome, outcome.oracle)])


def fresh_row_in_gdn(defective: bool) -> Seen:
    if not defective:
        os.environ["INFERSAN_FIXES"] = "fresh-request-prefill"
    _strike_at_a_fresh_decode(_GDN)
    outcome = gated_layers.fresh_row("gdn", length=2)
    return judged([(outcome, outcome.oracle)])


def padded_prompt_tail(defective: bool) -> Seen:
    """All but the victim's last token is cached, and it arrives beside a speculating decode."""
    if defective:
        rewrite(_MAMBA, ("prefill_to_decode |= padded_prompt_tail_rows", "pass"))

    @patch(_MAMBA)
    def _(compute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        built, drafts = compute(*args, **kwargs), kwargs.get("num_decode_draft_tokens_cpu")
        if drafts is not None and (drafts[built.num_decodes :] > 0).any():
            struck()
        return built

    question = prompt(0, 33)
    jobs = [guessable("neighbour", 1, 20, 12), Job("victim", question, ANSWER, wait=3)]
    return _play("hybrid", [Job("first", question, 1)], jobs, **recurrent_state.SPECULATION)


def unaligned_chunk(defective: bool) -> Seen:
    off_grid = "if start % block_size != 0"
    undone = [
        ("if end < prefill_end:", "if end < last_cache_position:"),
        (off_grid, f"{off_grid} and next_block_boundary <= last_cache_position"),
    ]
    rewrite(_SPLIT, ("if self.use_eagle_block_drop:", "if True:"), *undone if defective else ())
    return _share_a_checkpoint("hybrid", 32)


def smaller_group(defective: bool) -> Seen:
    """Two layers' hidden states need a page twice as wide, so their group's blocks are half."""
    layers = {"eagle_aux_hidden_state_layer_ids": [0, 1] if defective else [1]}
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": layers},
    }
    return _share_a_checkpoint("gdn", 64, speculative_config=extraction)


def _share_a_checkpoint(kind: str, block: int, **options: Any) -> Seen:
    """The neighbour's first chunk gets part of a block's budget. The victim resumes after it."""

    @patch(_SPLIT)
    def _(split: Any, _: Any, args: Any, kwargs: Any) -> Any:
        request, count = args[0], split(*args, **kwargs)
        start = request.num_computed_tokens
        if named([request.request_id], "neighbour") and 0 < start < block < start + count:
            struck()
        return count

    shared = prompt(0, 2 * block - 8)
    first = [Job("other", prompt(3, block // 2 - 8), 1), Job("neighbour", shared, 1)]
    victim = Job("victim", shared[:block] + prompt(1, 2), ANSWER)
    return _play(kind, first, [victim], block_size=block, max_num_batched_tokens=block, **options)


def _play(kind: str, first: list[Job], then: list[Job], **options: Any) -> Seen:
    """The victim is the last job."""
    model = models.tiny(kind)
    right = oracle.greedy(model, then[-1].prompt, then[-1].tokens)
    llm = driver.start(model, **options)
    driver.run(llm, first)
    return judged([(driver.run(llm, then)["victim"], right)])


def _strike_at_a_fresh_decode(build: str) -> None:
    @patch(build)
    def _(compute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        built = compute(*args, **kwargs)
        batch = kwargs.get("common_attn_metadata") or args[-1]
        if (batch.seq_lens[: built.num_decodes] == 1).any():
            struck()
        return built


CASES = [
    Case(
        1,
        "vllm-0.30",
        "V1 runner and Mamba2 class rows by their token count alone",
        fresh_row_in_mamba,
        env=V1,
    ),
    Case(
        2,
        "vllm-0.30",
        "Unmodified GDN; the budget leaves a new request one token",
        fresh_row_in_gdn,
    ),
    Case(
        3,
        "vllm-0.30",
        "V1 runner; a padded last prompt token is classed as a prefill",
        padded_prompt_tail,
        env=V1,
    ),
    Case(
        5,
        "vllm-0.30",
        "Chunks are aligned only below the last cacheable position",
        unaligned_chunk,
        stand_in="EAGLE's one-block back-off, without a drafter",
    ),
    Case(
        6,
        "vllm-0.30",
        "Unmodified; extracting hidden states adds a group with smaller blocks",
        smaller_group,
        env=V1,
    ),
]
