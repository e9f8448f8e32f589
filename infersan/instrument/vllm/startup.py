"""Says at start-up which settings undermine batch invariance."""

from typing import Any

from infersan.fixes.vllm import invariance_policy
from infersan.instrument.hooks import Guard, Wrapper
from infersan.instrument.recorder import Recorder

_WHERE = "the review of settings for batch invariance"


def on_config(monitor: Recorder) -> Wrapper:
    """Only the process that builds the configuration can tell the user's sizes from defaults."""
    guard = Guard(monitor, _WHERE, [])

    def warn(arguments: Any, config: Any, chosen: frozenset[str]) -> None:
        # Each of several API servers builds the configuration again, after their parent.
        if arguments._api_process_count > 1 and arguments._api_process_rank >= 0:
            return
        fixed = monitor.is_fixed(invariance_policy.FIX)
        for verdict in invariance_policy.review(config, chosen):
            if verdict.action != "gap":
                monitor.log.warning("infersan: batch invariance: %s", verdict.told(fixed))

    def wrapper(wrapped: Any, arguments: Any, args: Any, kwargs: Any) -> Any:
        if not guard(invariance_policy.is_on):
            return wrapped(*args, **kwargs)
        chosen = guard(invariance_policy.sizes_chosen, arguments)
        config = wrapped(*args, **kwargs)
        guard(warn, arguments, config, chosen)
        return config

    return wrapper


def on_core(monitor: Recorder) -> Wrapper:
    """Gaps go into the trace, which the front end need not keep."""
    guard = Guard(monitor, _WHERE, [])

    def record(core: Any) -> None:
        for verdict in (
            invariance_policy.review(core.vllm_config) if invariance_policy.is_on() else ()
        ):
            if verdict.action == "gap":
                monitor.not_covered(["graph.invariance"], verdict.message)

    def wrapper(wrapped: Any, core: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        guard(record, core)
        return result

    return wrapper
