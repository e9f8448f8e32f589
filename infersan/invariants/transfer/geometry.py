from infersan.events import Finding
from infersan.invariants.rule import Runbook, quoted, span
from infersan.invariants.shadow.transit import Advertised, Fact, Landed, Misplaced, Paired
from infersan.invariants.transfer.rule import TransferRule

_COMPARED = {"entries": "KV entries", "states": "recurrent states", "order": "block layout"}


class TransferGeometry(TransferRule):
    """Block sizes and parallel layouts may differ: connectors convert between those."""

    name = "transfer.geometry"
    holds_when = "Both ends of a transfer agree on bytes, dtype, layout and token range"
    order = 110
    runbook = Runbook(
        means="The two ends disagree on the type, size or layout of the cache, or on which "
        "tokens move. If their settings differ, every request between this pair is wrong.",
        now="Stop routing between the two servers. `INFERSAN=contain` computes such requests "
        "locally, at the cost of a prefill each.",
        cause="Expected and actual name the property. Compare the servers' vLLM releases, "
        "`--dtype`, `--kv-cache-dtype` and attention backends; a rollout may be half done. "
        "Blocks or layers that are read from the wrong ones point at the connector, or at "
        "a proxy that edits `remote_block_ids`.",
        fix="Give both servers the same settings. Block sizes and parallel sizes may differ.",
    )

    def on_advertised(self, fact: Advertised) -> list[Finding]:
        transit, offered = fact.transit, fact.manifest.tokens
        self.count(1)
        # A state cannot be cut back to fewer tokens, as attention's blocks can.
        if transit.end == offered or (transit.end < offered and not fact.recurrent):
            return []
        wanted = span("position", transit.start, transit.end)
        what = f"{wanted}, of which the producer computed {offered} tokens"
        return self._loads(fact, what, f"KV of {transit.end} tokens", f"of {offered}")

    def on_paired(self, fact: Paired) -> list[Finding]:
        for field, noun in _COMPARED.items():
            ours, theirs = getattr(fact.ours, field), getattr(fact.theirs, field)
            if ours and theirs and ours != theirs:
                return self._loads(fact, f"a cache with other {noun}", ours, theirs[:80])
        return []

    def on_landed(self, fact: Landed) -> list[Finding]:
        wire = fact.completion.wire
        if wire is None or not (wire.swapped or wire.crossed) or fact.completion.failed:
            return []
        if wire.swapped:
            layer, other = min(wire.swapped.items())
            expected = f'"{layer}" from the same layer of the producer'
            what = f"{quoted(wire.swapped)} out of other layers"
            return self._loads(fact, what, expected, f'from its "{other}"')
        block, due, real = wire.crossed[0]
        return self._loads(
            fact,
            f"{len({its[0] for its in wire.crossed})} of its blocks out of the wrong ones",
            f"block {block} from the producer's block {due}, which holds the same positions",
            f"from its block {real}" if real != due else "from other positions of that block",
        )

    def on_misplaced(self, fact: Misplaced) -> list[Finding]:
        block, then, now = fact.moved[0]
        return self._loads(
            fact,
            f"{len(fact.moved)} of its blocks for other positions than it reads them at",
            f"block {block} at position {then}, for which it was loaded",
            f"at position {now} of the request's table",
        )

    def _loads(self, fact: Fact, what: str, expected: str, actual: str) -> list[Finding]:
        message = f'request "{fact.transit.name}" loads {what}'
        details = [f"the producer is {fact.transit.peer}"] if fact.transit.peer else []
        return self.broken(fact, message, expected=expected, actual=actual, details=details)
