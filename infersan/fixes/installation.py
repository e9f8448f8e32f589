"""Corrections for known defects of engines, each applied only where a probe shows its defect.

A fix is a module, named in `catalog.FIXES`, with `present() -> bool` and `hooks() -> list[Hook]`.
The probe judges by what it sees happen, with the hooks or without, and raises if it cannot tell.
A fix may have `why_absent() -> str`, for a defect that rests on a setting.
"""

import importlib
from collections.abc import Callable, Sequence

from infersan import errors
from infersan.catalog import FIXES, FixEntry
from infersan.fixes.patching import Patches
from infersan.records import FixState

# A forked child inherits this along with the patches that it describes.
_states: dict[str, FixState] = {}
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "torch": "a plain torch program"}


def install(
    names: Sequence[str], on_state: Callable[[FixState], None], engine: str = "vllm"
) -> None:
    """Applies the named fixes, and tells `on_state` what became of each.

    `on_state` hears of a fix once more if an error later switches it off. Where all fixes are
    named, as by `auto`, it hears nothing of those for other engines.
    """
    picked = not FIXES.keys() <= set(names)
    for name in names:
        if name not in FIXES:
            on_state(FixState(name, False, f"no such fix; there are {', '.join(FIXES)}"))
        elif entry := FIXES[name].within(engine):
            if name not in _states:
                _states[name] = _install(name, entry, on_state)
            on_state(_states[name])
        elif picked:
            theirs = " and ".join(v for k, v in _ENGINES.items() if FIXES[name].within(k))
            on_state(FixState(name, False, f"it is for {theirs}, and this is {_ENGINES[engine]}"))


def _install(name: str, entry: FixEntry, on_state: Callable[[FixState], None]) -> FixState:
    def switched_off(error: Exception) -> None:
        was_applied = name in _states
        _states[name] = FixState(name, False, f"switched off by {errors.describe(error)}")
        if was_applied:
            on_state(_states[name])

    try:
        fix = importlib.import_module(entry.module)
        if not fix.present():
            why = fix.why_absent() if hasattr(fix, "why_absent") else ""
            return FixState(name, False, why or "the defect is absent from this engine")
    except Exception as error:
        return FixState(name, False, f"could not probe for the defect: {errors.describe(error)}")

    patches = Patches(switched_off)
    try:
        for hook in fix.hooks():
            patches.add(hook)
        if not fix.present() and name not in _states:
            return FixState(name, True, f"the defect was present. Cost: {entry.cost}")
        problem = _states[name].reason if name in _states else "the probe still shows it"
    except Exception as error:
        problem = errors.describe(error)
    patches.undo()
    return FixState(name, False, f"the defect is present and the fix did not work: {problem}")
