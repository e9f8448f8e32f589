from infersan import catalog
from infersan.events import Finding
from infersan.invariants.rule import Runbook
from infersan.invariants.shadow.transit import Adapted, Advertised, Described, Fact, Paired
from infersan.invariants.transfer import manifests
from infersan.invariants.transfer.rule import TransferRule


class TransferIdentity(TransferRule):
    name = "transfer.identity"
    holds_when = "What arrived was computed for this request's tokens, model, adapter and salt"
    order = 120
    runbook = Runbook(
        means="The KV that arrived was computed for another prompt, model, adapter or salt, or "
        "by a request that broke a rule on the producer. The answer may follow from "
        "another customer's prompt.",
        now="Run the decode servers with `INFERSAN=contain`, which never starts such a load. If "
        "suspect tokens were sent, treat it as a possible leak.",
        cause="The violation names the input. Other tokens point at a proxy that pairs "
        "`kv_transfer_params` with the wrong request; other weights, at a half-done "
        "rollout. If the producer broke a rule, start from its report.",
        fix="Correct the proxy, or load the same weights on both servers.",
    )

    def on_advertised(self, fact: Advertised) -> list[Finding]:
        self.count(1)
        return self._computed(fact, _difference(fact))

    def on_described(self, fact: Described) -> list[Finding]:
        self.count(1)
        return self._computed(fact, " and ".join(fact.differences))

    def on_paired(self, fact: Paired) -> list[Finding]:
        ours, theirs = fact.ours, fact.theirs
        if ours.model and theirs.model and ours.model != theirs.model:
            return self._computed(fact, "by another model")
        differ = any(theirs.weights.get(way, own) != own for way, own in ours.weights.items())
        return self._computed(fact, "with other weights" if differ else "")

    def on_adapted(self, fact: Adapted) -> list[Finding]:
        differ = fact.ours and fact.theirs and fact.ours != fact.theirs
        return self._computed(fact, "with other adapter weights" if differ else "")

    def _computed(self, fact: Fact, how: str) -> list[Finding]:
        if not how:
            return []
        transit, expected = fact.transit, "KV computed from this request's own inputs"
        message = f'request "{transit.name}" loads KV{transit.source} that was computed {how}'
        return self.broken(fact, message, expected=expected, actual=f"KV computed {how}")


def _difference(fact: Advertised) -> str:
    manifest, inputs = fact.manifest, fact.inputs
    # The first mark is at the end of the producer's prompt. A second covers what it generated.
    for index, (length, tokens, media) in enumerate(manifest.marks):
        if index and fact.transit.end < length:
            break
        _, our_tokens, our_media = manifests.mark(manifest.nonce, inputs, length)
        if tokens != our_tokens:
            return "for other tokens"
        if media and our_media and manifest.media == inputs.media and media != our_media:
            return "for other embeddings or media"
    if manifest.salt != manifests.salt(manifest.nonce, inputs.origin):
        return "under another cache salt"
    if manifest.adapter != manifests.adapter(manifest.nonce, inputs.origin):
        return "with another adapter"
    is_rule = manifest.suspect in catalog.RULES
    return f"after the producer broke {manifest.suspect}" if is_rule else ""
