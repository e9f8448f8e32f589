"""Keeps draft placeholders away from a request that has no recurrent state yet.

To keep a speculative batch uniform, vLLM pads a waiting request that needs one token. With no
state to start from, the row runs as a prefill, which cannot take rejected tokens back.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing

FIX = Fix(
    name="draft-padding",
    defect="A one-token prompt is padded with draft placeholders, which stay in its recurrent "
    "state",
    cost="One comparison at each admission; a step that admits a one-token prompt pads no later "
    "row",
    cures=(
        ("state.continuity", "a new request that is run to verify drafts"),
        ("state.continuity", "drafts folded into a new request's state"),
    ),
)
_SAVED = "_infersan_sampled_tokens_per_step"


def present() -> bool:
    with probing.scheduler() as scheduler:
        scheduler.num_spec_tokens, scheduler.has_mamba_layers = 3, True
        running = probing.add(scheduler, "running", [1, 2])
        scheduler.schedule()
        running.append_output_token_ids(3)
        probing.add(scheduler, "fresh", [4])
        scheduled = scheduler.schedule().num_scheduled_tokens
        probing.require(scheduled["running"] == 1, "had no decode for a neighbour")
        return bool(scheduled["fresh"] > 1)


def hooks() -> list[Hook]:
    return [
        Hook(Scheduler, "_get_local_prefix_cache_hit", before=_suspend_padding),
        Hook(Scheduler, "_make_cached_request_data", before=_resume_padding),
    ]


def _suspend_padding(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    # Only a request of one token can need one token and have none computed.
    if request.num_tokens == 1 and scheduler.num_spec_tokens and scheduler.has_mamba_layers:
        # The decision is in the middle of `schedule`, and of its conditions only this count can be
        # changed harmlessly until admission ends. Cutting the placeholders out afterwards would
        # leave the state's block where the padded length put it.
        if not getattr(scheduler, _SAVED, 0):
            setattr(scheduler, _SAVED, scheduler.num_sampled_tokens_per_step)
        scheduler.num_sampled_tokens_per_step = 0
        interventions.count(FIX, when=lambda: _only_decodes(scheduler.running), per=request)


def _only_decodes(running: list[Any]) -> bool:
    """vLLM pads a new request only beside those."""
    return bool(running) and all(r.num_computed_tokens >= r.num_prompt_tokens for r in running)


def _resume_padding(scheduler: Any, *_: Any, **__: Any) -> None:
    if saved := getattr(scheduler, _SAVED, 0):
        scheduler.num_sampled_tokens_per_step = saved
        setattr(scheduler, _SAVED, 0)
