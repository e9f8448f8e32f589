"""Says at start-up which settings undermine batch invariance."""

from typing import Any

from infersan.fixes.vllm import invariance_policy
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.patches import Call, around


def install(recorder: Recorder) -> None:
    guard = Guard(recorder, "the review of settings for batch invariance", [])
    table.ARGUMENTS.on_import(recorder, around(_on_config, recorder, guard))
    note = guard.after(lambda _, core, *__, **___: note_gaps(recorder, core.vllm_config))
    table.CORE.on_import(recorder, __init__=note)


def _on_config(
    recorder: Recorder, guard: Guard, call: Call, arguments: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Only the process that builds the configuration can tell the user's sizes from defaults."""
    if not guard(invariance_policy.is_on):
        return call(arguments, *args, **kwargs)
    chosen = guard(invariance_policy.sizes_chosen, arguments)
    config = call(arguments, *args, **kwargs)
    guard(_warn, recorder, arguments, config, chosen)
    return config


def _warn(recorder: Recorder, arguments: Any, config: Any, chosen: frozenset[str]) -> None:
    # Each of several API servers builds the configuration again, after their parent.
    if arguments._api_process_count > 1 and arguments._api_process_rank >= 0:
        return
    fixed = recorder.is_fixed(invariance_policy.FIX)
    for verdict in invariance_policy.review(config, chosen):
        if verdict.action != "gap":
            recorder.log.warning("infersan: batch invariance: %s", verdict.told(fixed))


def note_gaps(recorder: Recorder, config: Any) -> None:
    """In the engine core, since the front end need not keep a trace."""
    for verdict in invariance_policy.review(config) if invariance_policy.is_on() else ():
        if verdict.action == "gap":
            recorder.not_covered(["graph.invariance"], verdict.message)
