"""Keeps a live step of the V1 runner out of the decode graphs, for any fix that has a reason to.

The choice is made before data-parallel ranks agree on the lowest graph mode, so they all follow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook

RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
DECIDE = "_determine_batch_execution_and_padding"

_dummy = False
_refused = False  # by a hook further out, whose argument would pass for a dummy batch's


def is_dummy() -> bool:
    """Whether V1 is running a dummy batch, whose `is_prefilling` is left over from live rows."""
    return _dummy


def forget() -> None:
    global _dummy, _refused
    _dummy = _refused = False


def has_decode_graphs(runner: Any) -> bool:
    """On either runner."""
    return bool(runner.compilation_config.cudagraph_mode.separate_routine())


def no_decode_graph(fix: Fix, when: Callable[[Any, Any], bool]) -> Hook:
    """`when` gets the runner, and the tokens scheduled for each row."""

    def before(runner: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        global _dummy, _refused
        if _refused:
            return None
        # Only live steps leave it to the batch's shape.
        _dummy = kwargs.get("force_uniform_decode") is not None
        scheduled = args[2] if len(args) > 2 else kwargs["num_scheduled_tokens_np"]
        _refused = not _dummy and when(runner, scheduled)
        if not _refused:
            return None
        interventions.count(fix, when=partial(_would_replay, runner, scheduled))
        return {"force_uniform_decode": False}

    def after(*_: Any, **__: Any) -> None:
        global _refused
        _refused = False

    return Hook(RUNNER, DECIDE, before, after)


def _would_replay(runner: Any, scheduled: Any) -> bool:
    return has_decode_graphs(runner) and bool((scheduled == runner.uniform_decode_query_len).all())
