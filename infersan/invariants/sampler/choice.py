from infersan.events import Finding
from infersan.events.device import Breach, Disallowed, Ungrammatical
from infersan.invariants.device.findings import MOST_DETAILS, if_news
from infersan.invariants.rule import Rule, Runbook

# What was expected, and what came. Neither may tell the token.
_WORDS: dict[Breach, tuple[str, str]] = {
    "no token": ("a token of the vocabulary", "an id outside it"),
    "masked": ("a token that no mask excludes", "a masked one"),
    "top-k": ("the likeliest token, or one within its top-k", "the one at rank {rank}"),
    "top-p": ("a token within its top-p", "the one at rank {rank}, which lies beyond"),
    "min-p": ("a token within its min-p", "the one at rank {rank}, which is too unlikely"),
    "no draft": ("the draft on which the next token was computed", "another token"),
    "min-tokens": ("no stop token before its min_tokens", "a stop token"),
    "bad word": ("none of its bad words", "the end of one"),
    "budget": ("the end of its reasoning, since its budget is spent", "more reasoning"),
    "altered": ("the token that the sampler chose", "another in the worker's output"),
}


class SamplerChoice(Rule):
    """The wrong token's own KV is sound, so nothing in the cache is tainted."""

    name = "sampler.choice"
    holds_when = "A sampled token is one that the request's logits, settings and grammar allow"
    order = 245
    sees_effects = True
    runbook = Runbook(
        means="The sampler gave a request a token that its own logits and settings rule out, or "
        "that its grammar rejects. It may be another request's token.",
        now="Run `infersan control mode contain`. If the same requests then fail, the fault is a "
        "lasting one: roll back the last change of vLLM, of its sampling kernels or of its "
        "plugins.",
        cause="Expected and actual give the setting that was broken. A token far down the ranks "
        "points at a mix-up of rows, and one just past the boundary at a kernel. If only "
        "speculating requests are hit, suspect the rejection sampler or the masks of drafts.",
    )

    def on_choice(self, seen: Disallowed) -> list[Finding]:
        rows = [(seen.look.rows[index], *breach) for index, breach in sorted(seen.rows.items())]
        (name, expected, actual), *others = (
            (row.name, _WORDS[breach][0], _WORDS[breach][1].format(rank=f"{likelier + 1:,}"))
            for row, breach, likelier in rows
        )
        finding = Finding(
            self.name,
            [row.request for row, _, _ in rows],
            f'request "{name}" got a token that its logits and settings do not allow',
            expected,
            actual,
            ['request "{}": expected {}, got {}'.format(*each) for each in others[:MOST_DETAILS]],
            taints=False,
        )
        return if_news(finding, seen.look)

    def on_rejection(self, seen: Ungrammatical) -> list[Finding]:
        finding = Finding(
            self.name,
            [seen.request],
            f'request "{seen.name}" got a token that its grammar does not allow',
            expected="tokens that the grammar accepts",
            actual=f"{seen.tokens} that it rejects",
            taints=False,
            already_sent=seen.tokens,
            remedy="fail",  # the engine has already ended the request
        )
        return [finding]
