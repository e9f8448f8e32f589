"""The rules and fixes that exist, as their own modules declare them."""

import ast
import re
from collections.abc import Iterator
from importlib import resources
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from infersan.invariants.rule import Rule

# These are discovered on first use: with INFERSAN off, no rule may be imported.
RULES: "dict[str, type[Rule]]"
UNLOADED_RULES: dict[str, str]  # by name, the reason
COLLECTIVE_RULES: list[str]
TRANSFER_RULES: list[str]
DEVICE_RULES: list[str]
_FAMILIES = {
    "COLLECTIVE_RULES": ("collective.", "stage."),
    "TRANSFER_RULES": ("transfer.",),
    "DEVICE_RULES": ("device.",),
}


def __getattr__(name: str) -> object:
    if name not in ("RULES", "UNLOADED_RULES", *_FAMILIES):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from infersan.invariants.discovery import discover

    rules, unloaded = discover()
    if name in _FAMILIES:
        return [rule for rule in rules if rule.startswith(_FAMILIES[name])]
    return rules if name == "RULES" else unloaded


STEP_PATHS = "eager", "compiled", "piecewise", "breakable", "full"
# What `paths/` counts, and so what `--require` can name.
PATHS = (
    *STEP_PATHS,
    *("drafter-eager", "drafter-graph", "encoder-eager", "encoder-graph"),
    *("two-stage", "transfer", "preemption", "speculation"),
)


class Fix(NamedTuple):
    """What a module under `fixes/` declares as `FIX = Fix(...)`, with keywords and literals only.

    The declaration is read without importing the module, which needs its engine.
    """

    name: str
    defect: str
    cost: str
    engines: tuple[str, ...] = ("vllm",)  # "torch" is a program with no engine
    cures: tuple[tuple[str, str], ...] = ()  # pairs of a rule and a symptom
    # Importing a worker's code can initialise CUDA, after which a process cannot fork. A fix for
    # such code is loaded and probed when the engine itself imports one of these modules.
    after_import: tuple[str, ...] = ()
    # Discovery fills in the rest.
    module: str = ""
    elsewhere: tuple["Fix", ...] = ()  # the same fix in engines that need other code

    def within(self, engine: str) -> "Fix | None":
        return next((fix for fix in (self, *self.elsewhere) if engine in fix.engines), None)


def _declared(folder: Any, package: str) -> Iterator[Fix]:
    for entry in folder.iterdir():
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _declared(entry, f"{package}.{entry.name}")
        # Every process reads these, so only the declaration is parsed.
        elif entry.name.endswith(".py") and (found := _FIX.search(entry.read_text("utf-8"))):
            call: Any = ast.parse(found[1], str(entry), "eval").body
            fields = {field.arg: ast.literal_eval(field.value) for field in call.keywords}
            yield Fix(**fields, module=f"{package}.{entry.name.removesuffix('.py')}")


def _fixes() -> dict[str, Fix]:
    """In the order of their names. Where engines share a name, vLLM's fix comes first."""
    found = _declared(resources.files("infersan") / "fixes", "infersan.fixes")
    ordered = sorted(found, key=lambda fix: (fix.name, "vllm" not in fix.engines))
    groups = groupby(ordered, lambda fix: fix.name)
    return {name: first._replace(elsewhere=tuple(rest)) for name, (first, *rest) in groups}


_FIX = re.compile(r"\nFIX = (Fix\((?:.*\)$|(?s:.*?)\n\)))", re.MULTILINE)
FIXES = _fixes()


def _cures() -> dict[tuple[str, str], str]:
    """By rule and symptom, what to put in INFERSAN_FIXES."""
    found: dict[tuple[str, str], list[str]] = {}
    for fix in FIXES.values():
        for symptom in fix.cures:
            found.setdefault(symptom, []).append(fix.name)
    return {symptom: ",".join(names) for symptom, names in found.items()}


CURES = _cures()
