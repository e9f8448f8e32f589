from infersan.events import Finding
from infersan.events.device import NonFinite
from infersan.invariants.device.findings import if_news
from infersan.invariants.rule import Rule, Runbook, quoted

_NOT_FINITE = "not finite", "no NaN or +inf", "NaN or +inf"
_FLAT = "all equal", "logits that prefer some tokens", "one value for every token"


class DeviceFinite(Rule):
    """Masked tokens are -inf on purpose. A request whose client sent embeddings that are not
    finite is exempt."""

    name = "device.finite"
    holds_when = "Real rows of the logits hold no NaN or +inf, and are not all equal"
    order = 230
    sees_effects = True
    zeroes_blocks = True  # a kernel that masks by multiplying passes a NaN on
    runbook = Runbook(
        means="A request's logits held NaN or +inf, so its tokens are garbage. A NaN in the "
        "cache can pass to the block's next user. Logits that are all equal mean a dead model, "
        "as after a flipped bit in a weight.",
        now="Unless it was contained, run `infersan control mode contain`. No other mode zeroes "
        "the blocks. If NaN keeps coming, restart with `INFERSAN=contain`.",
        cause="If the same request fails after two recomputations, suspect its input, its "
        "adapter, or an overflow in float16 or a quantized type. If unrelated requests are "
        "hit on one rank, check that GPU.",
        fix="For an overflow in float16, try `--dtype bfloat16`.",
    )

    def on_logits(self, seen: NonFinite) -> list[Finding]:
        excused = set(seen.look.excused)
        rows = [row for i in seen.rows if (row := seen.look.rows[i]).request not in excused]
        if not rows or (excused and not seen.by_row):
            return []
        flaw, expected, actual = _FLAT if seen.is_flat else _NOT_FINITE
        finding = Finding(
            self.name,
            [row.request for row in rows],
            f"the logits of request {quoted(row.name for row in rows)} are {flaw}",
            expected=expected,
            actual=f"{actual} for {len(rows)} of the step's {len(seen.look.rows)} requests",
        )
        return if_news(finding, seen.look)
