"""Starts each turn of a streaming session from exactly the tokens that the session keeps.

A session keeps all of an answer but its last token. That token, and the drafts and steps in flight
after it, can live on in three places. Each has its own probe, and is mended only if that shows it.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK, STOP

FIX = Fix(
    name="session-turns",
    defect="A streaming session's hashes, counts or recurrent state keep a token that it dropped",
    cost="On a recurrent model, a turn after one that ran ahead or had drafts is computed again "
    "from the last cached state",
    cures=(
        ("kv.identity", "a hit on the blocks of streaming input"),
        ("state.continuity", "a state that streaming input has gone past"),
    ),
)
_STOPPED, _CONTINUED = "_handle_stopped_request", "_update_request_as_session"
_RAN_AHEAD = "_infersan_state_ran_ahead"


def present() -> bool:
    return bool(_needed())


def hooks() -> list[Hook]:
    return _needed()


def _needed() -> list[Hook]:
    needed = [Hook(Scheduler, _CONTINUED, before=_drop_hashes)] if _keeps_hash() else []
    if _keeps_step_in_flight() or _keeps_drafts():
        needed.append(Hook(Scheduler, _STOPPED, before=_roll_back))
        needed.append(Hook(Scheduler, "_preempt_request", after=_drop_output_in_flight))
    if _keeps_state():
        needed.append(Hook(Scheduler, _STOPPED, before=_note_state))
        needed.append(Hook(Scheduler, _CONTINUED, after=_recompute))
    return needed


def _second_turn(scheduler: Any, steps: int) -> tuple[Any, bool, list[int]]:
    """The first answer is a stop token, which ends a block. `steps` were in flight by then.
    Returns the session, whether a step ran past the stop, and what the client got from those."""
    session = probing.add(scheduler, "session", [1] * (BLOCK - 1), answer=8, resumable=True)
    first, *later = [scheduler.schedule() for _ in range(steps)]
    probing.complete(scheduler, first, STOP)
    probing.add(scheduler, "session", [2, 3], answer=8, resumable=True)
    late = [token for step in later for token in probing.complete(scheduler, step, 4)]
    return session, any(step.num_scheduled_tokens for step in later), late


def _keeps_hash() -> bool:
    with probing.scheduler() as scheduler:
        session = _second_turn(scheduler, steps=1)[0]
        same = probing.request("same", session.all_token_ids)
        return bool(session.block_hashes != same.block_hashes)


def _keeps_step_in_flight() -> bool:
    with probing.scheduler(runs_ahead=True) as scheduler:
        session, _, late = _second_turn(scheduler, steps=2)
        return bool(late) or STOP in session.all_token_ids


def _keeps_drafts() -> bool:
    """The stop token is the first of two accepted drafts."""
    with probing.scheduler() as scheduler:
        scheduler.num_spec_tokens = 2
        session = probing.add(scheduler, "session", [1], answer=8, resumable=True)
        probing.complete(scheduler, scheduler.schedule(), 2)
        session.spec_token_ids = [STOP, 3]
        probing.complete(scheduler, scheduler.schedule(), STOP, 3, 4)
        probing.add(scheduler, "session", [5], answer=8, resumable=True)
        return STOP in session.all_token_ids


def _keeps_state() -> bool:
    with probing.scheduler(layers=("Mamba",), runs_ahead=True) as scheduler:
        session, ran_ahead, _ = _second_turn(scheduler, steps=2)
        return ran_ahead and session.num_computed_tokens > 0


def _drop_hashes(scheduler: Any, session: Any, *_: Any, **__: Any) -> None:
    kept = session.num_computed_tokens // scheduler.hash_block_size
    if len(session.block_hashes) > kept:
        del session.block_hashes[kept:]
        interventions.count(FIX)


def _roll_back(_scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    if request.resumable:
        interventions.count(FIX, when=lambda: _is_ahead(request))
        request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
        request.spec_token_ids, request.num_output_placeholders = [], 0
        request.num_stale_output_tokens = request.num_in_flight_tokens
        request.drop_stale_output = True


def _is_ahead(request: Any) -> bool:
    is_past_end = request.num_computed_tokens >= request.num_tokens
    return bool(is_past_end or request.spec_token_ids or request.num_in_flight_tokens)


def _drop_output_in_flight(
    _result: None, _scheduler: Any, request: Any, *_: Any, **__: Any
) -> None:
    # A turn that ended while preempted would keep only its computed tokens, which are none.
    if request.resumable:
        interventions.count(
            FIX, when=lambda: request.num_in_flight_tokens and not request.drop_stale_output
        )
        request.drop_stale_output = True


def _note_state(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    # With drafts, the state is in the slot of the last one accepted, which a new turn forgets.
    if request.resumable and scheduler.has_mamba_layers:
        setattr(
            request, _RAN_AHEAD, bool(request.num_in_flight_tokens or scheduler.num_spec_tokens)
        )


def _recompute(_result: Any, scheduler: Any, session: Any, *_: Any, **__: Any) -> None:
    """A recurrent state cannot be rewound. Workers take each turn as a new request anyway."""
    if getattr(session, _RAN_AHEAD, False) and session.num_computed_tokens:
        setattr(session, _RAN_AHEAD, False)
        scheduler._free_request_blocks(session)
        scheduler.encoder_cache_manager.free(session)
        scheduler.reset_preempted_req_ids.add(session.request_id)
        session.num_computed_tokens = 0
        interventions.count(FIX)
