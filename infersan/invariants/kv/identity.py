from collections.abc import Callable, Iterator
from itertools import permutations

from infersan.events import Finding
from infersan.invariants.rule import Rule, Runbook, blocks, span
from infersan.invariants.shadow.facts import AdapterHit, Hit, Stretch, UpdatedHit
from infersan.invariants.shadow.sequence import Sequence

# What differs between a reader and the writer of a stretch, and the symptom, if any.
Difference = tuple[str, str]
_SALT_OR_ADAPTER = "a salt that names an adapter"


class KvIdentity(Rule):
    """Compares the reader with each writer, input by input, without the engine's hashes.

    Tokens, embeddings and media are compared over the whole prefix. Adapter
    weights wait for the step's output, because the worker may load them during the step.
    """

    name = "kv.identity"
    holds_when = (
        "A cache hit was produced from the same tokens, embeddings, media, salt and weights"
    )
    order = 20
    runbook = Runbook(
        means="A cache hit was computed from other tokens, embeddings, media, salt or weights. "
        "The answer may be wrong. With another salt it is right, but tenants share a cache "
        "that should be separate.",
        now="Unless it was contained, run `infersan control mode contain`. One `hazard` after a "
        "weight update says that vLLM kept the old weights' cache: reset the prefix cache if "
        "you did not mean it to.",
        cause="The violation names the input that differs. For an adapter, look for a reload "
        "under the same name.",
    )

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._epoch_reported = 0

    def on_hit(self, hit: Hit) -> list[Finding]:
        self.count(any(_sources(hit)))
        finding = self._judge(hit, _inputs_differ) or self._older_weights(hit)
        return [finding] if finding else []

    def on_adapter_hit(self, fact: AdapterHit) -> list[Finding]:
        finding = self._judge(fact.hit, _adapters_differ)
        return [finding] if finding else []

    def on_updated_hit(self, fact: UpdatedHit) -> list[Finding]:
        finding = self._older_weights(fact.hit)
        return [finding] if finding else []

    def _judge(
        self, hit: Hit, compare: Callable[[Hit, Stretch, Sequence], Difference | None]
    ) -> Finding | None:
        foreign = [
            (stretch, writer, difference)
            for stretch, writer in _sources(hit)
            if (difference := compare(hit, stretch, writer))
        ]
        if not foreign:
            return None
        stretch, writer, (what, symptom) = foreign[0]
        positions = span("position", stretch.start, stretch.end)
        return Finding(
            self.name,
            [hit.reader.request],
            f'request "{hit.reader.name}" reuses {positions}, computed with {what}',
            expected="cached KV computed from this request's own inputs",
            actual=f'KV of "{writer.name}", computed with {what}',
            details=[
                f'"{writer.name}" wrote {blocks(stretch.blocks)} from step {writer.admitted} on'
            ],
            symptom=symptom,
            evict=[block for stretch, _, _ in foreign for block in stretch.blocks],
            remedy="recompute-uncached",  # the hashes that collided would collide again
            exposed=[writer.name for _, writer, _ in foreign if writer.name != hit.reader.name],
        )

    def _older_weights(self, hit: Hit) -> Finding | None:
        """Engines keep the cache over a weight update on purpose, so say so once an update."""
        epoch = hit.weights_epoch
        if epoch == self._epoch_reported:
            return None
        for stretch, writer in _sources(hit):
            if writer.admitted < epoch:
                self._epoch_reported = epoch
                positions = span("position", stretch.start, stretch.end)
                return Finding(
                    self.name,
                    [hit.reader.request],
                    f'request "{hit.reader.name}" reuses {positions} from before a weight update',
                    expected="KV computed with the current model weights",
                    actual=f'KV of "{writer.name}", admitted at step {writer.admitted}',
                    details=["reset the prefix cache after an update, unless this is intended"],
                    severity="hazard",
                )
        return None


def _sources(hit: Hit) -> Iterator[tuple[Stretch, Sequence]]:
    """The stretches whose writer is known. What was never written is `kv.written`'s."""
    for stretch in hit.stretches:
        writer = stretch.writer
        if writer is not None and stretch.content == "own" and not writer.unknown:
            yield stretch, writer


def _inputs_differ(hit: Hit, stretch: Stretch, writer: Sequence) -> Difference | None:
    ours, theirs = hit.reader.origin, writer.origin
    if ours.salt != theirs.salt:
        confused = any(
            a.adapter and a.adapter.name == b.salt for a, b in permutations((ours, theirs))
        )
        return "another cache salt", _SALT_OR_ADAPTER if confused else ""
    if (ours.adapter is None) != (theirs.adapter is None):
        confused = any(a.adapter and a.adapter.name in (a.salt or "") for a in (ours, theirs))
        return (
            "an adapter" if theirs.adapter else "no adapter"
        ), _SALT_OR_ADAPTER if confused else ""
    end = min(stretch.end, stretch.written)
    if end <= stretch.start or hit.reader.agrees_with(writer, end):
        return None
    if ours.mixes_embeddings or theirs.mixes_embeddings:
        return "other tokens or embeddings", "a prompt that mixes tokens and embeddings"
    symptom = "a hit on the blocks of streaming input" if theirs.continues else ""
    return "other tokens, embeddings or media", symptom


def _adapters_differ(hit: Hit, stretch: Stretch, writer: Sequence) -> Difference | None:
    ours, theirs = hit.reader.origin.adapter, writer.origin.adapter
    if ours is None or theirs is None:
        return None
    same_name = ours.name == theirs.name
    if hit.reader.adapter_digest is None or writer.adapter_digest is None:
        return None if same_name else ("another adapter", "")
    if hit.reader.adapter_digest == writer.adapter_digest:
        return None
    if same_name:
        return f'other weights under the adapter name "{ours.name}"', "a reloaded adapter"
    return "another adapter", ""
