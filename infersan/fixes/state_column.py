"""Sends a recurrent row with no drafts to the verify kernel, if its last step accepted some.

Verification leaves the state in the slot of the last accepted token. The V1 runner tells the
kernels which that is only for rows that have drafts again; the others read the first slot.
"""

import re
from typing import Any

from infersan.fixes import excerpts, patching
from infersan.fixes.patching import Hook
from infersan.fixes.v1_dispatch import RUNNER

_ONLY_WITH_DRAFTS = r"use_spec_decode = len\(scheduler_output\.scheduled_spec_decode_tokens\) > 0"
_COUNTS_WITHHELD = r"if use_spec_decode and isinstance\(\s*builder"


def present() -> bool:
    """The decision is spread over the runner's step, which cannot run without a model."""
    text = excerpts.source(RUNNER)
    decides_so = all(re.search(line, text) for line in (_ONLY_WITH_DRAFTS, _COUNTS_WITHHELD))
    return decides_so and not patching.is_hooked(_verify_moved_states)


def hooks() -> list[Hook]:
    return [Hook(RUNNER, "_build_attention_metadata", before=_verify_moved_states)]


def _verify_moved_states(runner: Any, *_: Any, **step: Any) -> dict[str, Any] | None:
    scheduled = step.get("num_scheduled_tokens")  # a dummy batch has none
    if not scheduled or runner.speculative_config is None or not runner.model_config.is_hybrid:
        return None
    batch = runner.input_batch
    size = batch.num_reqs
    moved = batch.num_computed_tokens_cpu[:size] > batch.num_prompt_tokens[:size]
    if not runner.use_async_scheduling:  # else only the device knows what was accepted
        moved &= runner.num_accepted_tokens.np[:size] > 1
    rows = [row for row in moved.nonzero()[0] if scheduled[batch.req_ids[row]] == 1]
    if not rows:
        return None
    drafts = runner.num_decode_draft_tokens
    if not step["use_spec_decode"]:
        drafts.np.fill(-1)  # left from the last step with drafts
    # The builders take lengths from the batch, and from this only which rows to verify. GDN's
    # verifies none unless the sum is positive.
    drafts.np[rows] = 1
    return {"use_spec_decode": True}
