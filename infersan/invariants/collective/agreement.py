import numpy as np

from infersan.events import Finding
from infersan.events.collectives import Fingerprint, Fingerprints
from infersan.invariants.rule import Rule, Runbook, ranks


class CollectiveAgreement(Rule):
    """Within rounding: some all-reduce kernels add in another order on each rank."""

    name = "collective.agreement"
    holds_when = (
        "After an all-reduce or all-gather, every rank holds the same (under INFERSAN_DEEP)"
    )
    order = 170
    runbook = Runbook(
        means="Ranks hold different results after an all-reduce or all-gather, so the step's "
        "tokens are suspect. Only the share of steps that `INFERSAN_DEEP` gives is "
        "checked, so others may be wrong too.",
        now="Take the server out of service, even if this step was contained.",
        cause="The violation names the rank. Try `--disable-custom-all-reduce`, and run "
        "`infersan doctor` for the links between GPUs. If it follows one GPU, suspect the "
        "hardware.",
    )

    def on_fingerprints(self, event: Fingerprints) -> list[Finding]:
        by_key: dict[str, dict[int, Fingerprint]] = {}
        for rank, fingerprints in event.ranks.items():
            for fingerprint in fingerprints:
                by_key.setdefault(fingerprint.key, {})[rank] = fingerprint
        for shared in by_key.values():
            self.count(len(shared) > 1)
            if finding := self._compare(shared, event.requests):
                return [finding]  # all that follows the first is its effect
        return []

    def _compare(self, shared: dict[int, Fingerprint], requests: list[str]) -> Finding | None:
        camps: list[list[int]] = []
        for rank, fingerprint in shared.items():
            alike = (
                c for c in camps if _distance(shared[c[0]], fingerprint) <= fingerprint.tolerance
            )
            if camp := next(alike, None):
                camp.append(rank)
            else:
                camps.append([rank])
        if len(camps) == 1:
            return None
        camps.sort(key=len, reverse=True)
        one, other = shared[camps[0][0]], shared[camps[1][0]]
        kept = [rank for rank, fingerprint in shared.items() if fingerprint.unchanged]
        has_majority = len(camps[0]) > len(camps[1])
        culprits = kept or [rank for camp in camps[has_majority:] for rank in camp]
        return Finding(
            self.name,
            requests,
            f"{ranks(kept)} kept its own partial sum as {one.what}"
            if kept
            else f"{ranks(culprits)} differ{'s' * (len(culprits) == 1)} in {one.what}",
            expected=f"the same on every rank, to within {one.tolerance:.1e} of a row's norm",
            actual=f"they are {_distance(one, other):.1e} apart",
            ranks=sorted(culprits),
            identifier="" if requests else f"agreement-{one.key}",
        )


def _distance(one: Fingerprint, other: Fingerprint) -> float:
    a, b = one.result, other.result
    if a.shape != b.shape:
        return 0.0  # that is `collective.sequence`'s
    finite = np.isfinite(a).all(1), np.isfinite(b).all(1)
    if (finite[0] != finite[1]).any():
        return float("inf")
    a, b = a[finite[0]], b[finite[0]]
    scale = np.maximum(np.maximum(a[:, 0], b[:, 0]), np.finfo(np.float32).tiny)
    return float((np.abs(a - b).max(1, initial=0) / scale).max(initial=0))
