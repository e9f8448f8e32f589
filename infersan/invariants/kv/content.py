from infersan.events import Finding
from infersan.events.content import Flaw, Mismatch
from infersan.invariants.rule import Rule, Runbook, blocks, quoted

_FILLED = "the keys and values of its own tokens, in every layer"
_WORDING: dict[Flaw, tuple[str, str, str]] = {
    "changed": ("changed after being written", "the same checksums as when it filled", "others"),
    "restored": (
        "came back from an offload with other bytes",
        "the same checksums as when it was saved",
        "others",
    ),
    "unchanged": ("never got written", _FILLED, "the bytes that other tokens left there"),
    "blank": ("never got written", _FILLED, "only zeros or the warm-up's bytes"),
}


class KvContent(Rule):
    """The workers count the checks. The ledger has already excused the blocks that may rightly
    have been written with the bytes that they held."""

    name = "kv.content"
    holds_when = "A block was really written, and its bytes have not changed since"
    order = 35
    sees_effects = True
    runbook = Runbook(
        means="A cache block does not hold what was computed for it: it was never written, or "
        "something has changed it. Requests that read it got wrong answers, perhaps from "
        "another customer's data. The finding may be late, so see how many tokens escaped.",
        now="Unless it was contained, run `infersan control mode contain`. Only a restart empties "
        "the offloaded blocks. Treat the named requests' answers as wrong.",
        cause="The violation names the layers and the rank. Blocks that are never written point "
        "at the attention backend or a plugin. If blocks change, one layer on one rank points at "
        "that GPU's memory; all layers, at a kernel or a connector that writes the wrong block.",
        fix="For a plugin that rewrites cached blocks on purpose, set `INFERSAN_SKIP=kv.content`.",
    )

    def on_mismatch(self, seen: Mismatch) -> list[Finding]:
        what, expected, actual = _WORDING[seen.flaw]
        names = quoted(reader.name for reader in seen.readers)
        whose = f", read by request {names}," if names else " in the prefix cache"
        layers = quoted(layer for its in seen.layers.values() for layer in its)
        finding = Finding(
            self.name,
            [reader.request for reader in seen.readers],
            f"{blocks(seen.layers)}{whose} {what}",
            expected=expected,
            actual=f"{actual} in {layers}",
            ranks=seen.ranks,
            step=seen.step,
            starts={reader.request: min(reader.starts.values()) for reader in seen.readers},
        )
        return [finding]
