"""Decides whether a scheduler is audited, and sets that up."""

from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.replay.orders import RULES
from infersan.instrument.sglang.replay import description

_WHERE = "the replay of requests"


def unchecked(recorder: Recorder, scheduler: Any, place: Any) -> list[str]:
    """The rules of audits that do not run here. Those that were wanted are reported."""
    settings = recorder.settings
    idle = RULES[1:] if settings.reference == "off" else []
    wanted = [rule for rule in RULES if settings.audit and rule not in (*idle, *settings.skip)]
    reason: str | None = "audits are switched off"
    if RULES[0] in wanted:
        reason = Guard(recorder, _WHERE, RULES)(description.obstacle, scheduler, place)
    if reason:
        recorder.not_covered(wanted, reason)
    return idle if reason == "" else RULES


def attach(recorder: Recorder, scheduler: Any, place: Any, watch: Any) -> None:
    def hook() -> None:
        from infersan.instrument.sglang.replay import turns  # it imports SGLang's own classes

        turns.attach(recorder, scheduler, place, watch, guard)

    guard = Guard(recorder, _WHERE, RULES)
    if RULES[0] in watch.link.rules:
        guard(hook)
