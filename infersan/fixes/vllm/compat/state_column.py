"""Sends a recurrent row with no drafts to the verify kernel, if its last step accepted some.

Verification leaves the state in the slot of the last accepted token. The V1 runner tells the
kernels which that is only for rows that have drafts again; the others read the first slot.
"""

from typing import Any
from unittest import mock

from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat import v1_step
from infersan.fixes.vllm.compat.v1_dispatch import RUNNER

FIX = Fix(
    name="state-column",
    defect="On the V1 runner, a recurrent row with no drafts forgets which drafts it last accepted",
    cost="On a hybrid under speculation, a few operations on host arrays a step; such a row takes "
    "the verify kernel",
    after_import=("vllm.v1.worker.gpu_model_runner",),
    cures=(("state.continuity", "a row that forgets its accepted drafts"),),
)


def present() -> bool:
    """Whether a row that has accepted a draft, and has none now, misses the verify kernel."""
    runner, group = v1_step.runner(), mock.MagicMock()
    builder = group.get_metadata_builder.return_value
    builder.__class__ = Mamba2AttentionMetadataBuilder
    runner.attn_groups[1] = [group]
    runner.input_batch.num_accepted_tokens_cpu[1] = 2
    runner.num_decode_draft_tokens.np.fill(-1)  # as a step of prefills leaves it
    v1_step.prepare(runner)
    told = (builder.build.call_args or group.build_metadata.call_args).kwargs
    if "num_accepted_tokens" not in told:
        return True
    return bool(told["num_accepted_tokens"][1] != 2 or told["num_decode_draft_tokens_cpu"][1] < 0)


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
    interventions.count(FIX)
    return {"use_spec_decode": True}
