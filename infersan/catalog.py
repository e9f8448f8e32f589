"""The rules and fixes that exist. An entry here is a rule's or a fix's one registration."""

import ast
import re
from collections.abc import Iterator
from importlib import resources
from itertools import groupby
from typing import Any, NamedTuple


class RuleEntry(NamedTuple):
    module: str
    holds_when: str


RULES = {
    "kv.written": RuleEntry(
        "infersan.invariants.kv.written",
        "Every position a step reads was written for that request's own tokens",
    ),
    "kv.identity": RuleEntry(
        "infersan.invariants.kv.identity",
        "A cache hit was produced from the same tokens, embeddings, media, salt and weights",
    ),
    "kv.ownership": RuleEntry(
        "infersan.invariants.kv.ownership",
        "No block is writable by two requests, or free while in use",
    ),
    "step.inputs": RuleEntry(
        "infersan.invariants.step.inputs",
        "The worker's rows, lengths, block tables and sampling state match the schedule",
    ),
    "step.progress": RuleEntry(
        "infersan.invariants.step.progress",
        "Queued work gets scheduled, and dispatched steps and started transfers end",
    ),
    "state.continuity": RuleEntry(
        "infersan.invariants.state.continuity",
        "A recurrent row starts from zero or its own state, and keeps only committed tokens",
    ),
    "spec.rollback": RuleEntry(
        "infersan.invariants.spec.rollback",
        "After verification, counts and caches reflect accepted tokens only",
    ),
    "transfer.order": RuleEntry(
        "infersan.invariants.transfer.order",
        "No buffer is read before its transfer completed, on every rank",
    ),
    "transfer.lease": RuleEntry(
        "infersan.invariants.transfer.lease",
        "No block is reused while a transfer touches it",
    ),
    "transfer.outcome": RuleEntry(
        "infersan.invariants.transfer.outcome",
        "Only tokens whose every buffer arrived are credited",
    ),
    "transfer.geometry": RuleEntry(
        "infersan.invariants.transfer.geometry",
        "Both ends of a transfer agree on bytes, dtype, layout and token range",
    ),
    "transfer.identity": RuleEntry(
        "infersan.invariants.transfer.identity",
        "What arrived was computed for this request's tokens, model, adapter and salt",
    ),
    "transfer.content": RuleEntry(
        "infersan.invariants.transfer.content",
        "What arrived equals what was sent (NIXL on CUDA, or under INFERSAN_DEEP)",
    ),
    "stage.sizes": RuleEntry(
        "infersan.invariants.stage.sizes",
        "For each stage and peer, rows sent = rows declared = rows the receiver slices",
    ),
    "collective.sequence": RuleEntry(
        "infersan.invariants.collective.sequence",
        "All ranks of a group issue the same operations, sizes and dtypes in the same order",
    ),
    "collective.stall": RuleEntry(
        "infersan.invariants.collective.stall",
        "No rank waits in a collective beyond the limit",
    ),
    "collective.agreement": RuleEntry(
        "infersan.invariants.collective.agreement",
        "After an all-reduce or all-gather, every rank holds the same (under INFERSAN_DEEP)",
    ),
    "graph.batch": RuleEntry(
        "infersan.invariants.graph.batch",
        "A replayed graph was captured for this class of batch, with its buffers refreshed",
    ),
    "graph.addresses": RuleEntry(
        "infersan.invariants.graph.addresses",
        "Tensors that a graph captured have not moved or been freed",
    ),
    "graph.shadow": RuleEntry(
        "infersan.invariants.graph.shadow",
        "A graph replay agrees with a run without the graph (under INFERSAN_DEEP)",
    ),
    "graph.invariance": RuleEntry(
        "infersan.invariants.graph.invariance",
        "Under batch invariance, neighbours do not choose a request's numeric path",
    ),
    "device.slots": RuleEntry(
        "infersan.invariants.device.slots",
        "Real tokens write their owner's slots, padding writes nowhere, and lengths are in range",
    ),
    "device.finite": RuleEntry(
        "infersan.invariants.device.finite",
        "Real rows of the logits hold no NaN or +inf",
    ),
    "device.indices": RuleEntry(
        "infersan.invariants.device.indices",
        "Each sparse top-k index is -1 or within its token's causal range",
    ),
    "weights.restored": RuleEntry(
        "infersan.invariants.weights.restored",
        "What a sleep discarded is written again before a step uses it",
    ),
}
COLLECTIVE_RULES = [name for name in RULES if name.startswith(("collective.", "stage."))]
TRANSFER_RULES = [name for name in RULES if name.startswith("transfer.")]
DEVICE_RULES = [name for name in RULES if name.startswith("device.")]

# What `paths/` counts, and so what `--require` can name.
PATHS = (
    *("eager", "compiled", "piecewise", "breakable", "full"),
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
