"""Corrections for known defects of engines, each applied only where a probe shows its defect.

A fix is a module with `FIX = Fix(...)`, `present() -> bool` and `hooks() -> list[Hook]`.
The probe judges by what it sees happen, with the hooks or without, and raises if it cannot tell.
A fix may have `why_absent() -> str`, for a defect that rests on a setting.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib import resources

from infersan import errors
from infersan.catalog import FIXES, Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Patches
from infersan.patches import when_imported
from infersan.records import DEFERRED, FixState

# A forked child inherits this along with the patches that it describes.
_states: dict[str, FixState] = {}
ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "torch": "a plain torch program"}
_V1_RUNNER = "vllm.v1.worker.gpu_model_runner"


def install(
    names: Sequence[str], on_state: Callable[[FixState], None], engine: str = "vllm"
) -> None:
    """Applies the named fixes, and tells `on_state` what became of each.

    `on_state` hears of a fix once more when its deferred probe has run, and if an error later
    switches it off. Where all fixes are named, as by `auto`, it hears nothing of those for other
    engines.
    """
    picked = not FIXES.keys() <= set(names)
    for name in names:
        if fix := FIXES[name].within(engine):
            if name in _states:
                on_state(_states[name])
            else:
                _schedule(fix, on_state)
        elif picked:
            theirs = " and ".join(v for k, v in ENGINES.items() if FIXES[name].within(k))
            on_state(FixState(name, False, f"it is for {theirs}, and this is {ENGINES[engine]}"))


def present(fix: Fix) -> bool:
    """Runs the probe now, whatever that imports."""
    if fix.after_import and not any(map(_exists, fix.after_import)):
        if fix.after_import == (_V1_RUNNER,):  # its defects went with it
            return False
        raise ModuleNotFoundError(f"this release has no {fix.after_import[-1]}")
    return bool(importlib.import_module(fix.module).present())


def _exists(module: str) -> bool:
    """`find_spec` would import the packages above the module."""
    package, _, path = module.partition(".")
    return resources.files(package).joinpath(path.replace(".", "/") + ".py").is_file()


def _schedule(fix: Fix, on_state: Callable[[FixState], None]) -> None:
    def settle(state: FixState) -> None:
        _states[fix.name] = state
        on_state(state)

    def on_import(_module: object) -> None:
        import torch

        if awaited:
            awaited.clear()  # the probe may import another of them
            with torch.device("cpu"):  # vLLM imports a model with the GPU as the default device
                settle(_install(fix, on_state))

    if not (awaited := list(filter(_exists, fix.after_import))):
        settle(_install(fix, on_state))
        return
    if sys.modules.keys().isdisjoint(awaited):
        settle(FixState(fix.name, False, f"{DEFERRED} {' or '.join(awaited)}"))
    for module in awaited.copy():
        when_imported(on_import, module)


@interventions.uncounted()
def _install(fix: Fix, on_state: Callable[[FixState], None]) -> FixState:
    name = fix.name
    _states.pop(name, None)  # it may have been deferred

    def switched_off(error: Exception) -> None:
        was_applied = name in _states
        _states[name] = FixState(name, False, f"switched off by {errors.describe(error)}")
        if was_applied:
            on_state(_states[name])

    try:
        if not present(fix):
            why = getattr(sys.modules.get(fix.module), "why_absent", str)()
            return FixState(name, False, why or "the defect is absent from this engine")
    except Exception as error:
        return FixState(name, False, f"could not probe for the defect: {errors.describe(error)}")

    patches = Patches(switched_off)
    try:
        for hook in sys.modules[fix.module].hooks():
            patches.add(hook)
        if not present(fix) and name not in _states:
            return FixState(name, True, f"the defect was present. Cost: {fix.cost}")
        problem = _states[name].reason if name in _states else "the probe still shows it"
    except Exception as error:
        problem = errors.describe(error)
    patches.undo()
    return FixState(name, False, f"the defect is present and the fix did not work: {problem}")
