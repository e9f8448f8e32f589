"""Whether the model is alive. A dead one agrees with itself, so it passes every comparison."""

from dataclasses import replace
from typing import NamedTuple

from infersan.probe import symptoms
from infersan.probe.client import TIMED_OUT
from infersan.probe.model import IMPOSSIBLE, Answer, Case, Token
from infersan.probe.server import Server
from infersan.probe.traffic import salt

# The first four end alike, so a model that sees only its last token scores them alike. The others
# do not, because a healthy model with random, tied weights repeats its prompt's last token.
_PROMPTS = (
    "Rain fell on the",
    "2 is the",
    "# sort the",
    "Who wrote the",
    "5, 6, 7,",
    "def f(",
    "Il y a",
)
_ALIKE = 4
# A reasoning model opens all its answers with the same few words.
_LENGTHS = 4, 48
_ROUNDING = 1e-4  # nats


class Vitals(NamedTuple):
    dead: str | None = None  # why
    doubt: str | None = None


async def examine(server: Server) -> Vitals:
    scored = replace(server, can=replace(server.can, logprobs=True, chat_logprobs=True))
    trial = await scored.ask(Case("vitals", _PROMPTS[0]), _LENGTHS[0], salt())
    if symptoms.blames_nan(trial):
        return Vitals(nan_in(trial))
    plain = replace(server, can=replace(server.can, logprobs=False, chat_logprobs=False))
    found = await _examine(plain if trial.error else scored)
    if symptoms.blames_float(trial):
        unsent = f"the server cannot send its logprobs ({trial.error})"
        if found.dead:
            return Vitals(f"its logits are NaN or infinite: {unsent}, and {found.dead}")
        return Vitals(doubt=f"{unsent}, since one is NaN or infinite")
    if found.dead and symptoms.is_fault(trial):
        logprobs = f"a request for logprobs fails ({trial.error}), as it does if the logits are NaN"
        return Vitals(f"{found.dead}, and {logprobs}")
    return found


def nan_in(failure: Answer) -> str:
    return f"its logits are NaN, by the server's own account ({failure.error}: {failure.detail})"


async def _examine(server: Server) -> Vitals:
    for length in _LENGTHS:
        answers = []
        for prompt in _PROMPTS:
            answers.append(await server.ask(Case("vitals", prompt), length, salt()))
            if answers[-1].error == TIMED_OUT:
                break
        given = [answer for answer in answers if not answer.error]
        if len(given) < _ALIKE:
            return Vitals(doubt="the requests that show whether the model is alive failed")
        alike = [answer for answer in answers[:_ALIKE] if not answer.error]
        if why := _cause(given, alike, length):
            return Vitals(why)
        if len({_said(answer) for answer in given}) > 1 or all(map(_has_rivals, given)):
            return Vitals()
    same = f"{len(given)} unrelated prompts got the same answer"
    # Hidden reasoning leaves answers empty, and a classifier's chats may all get one label.
    if server.can.completions and _said(given[0]):
        return Vitals(f"its output does not depend on its input: {same}")
    return Vitals(doubt=f"{same}, and there are no logprobs to show that the model is alive")


def _cause(answers: list[Answer], alike: list[Answer], length: int) -> str | None:
    count = f"{len(answers)} unrelated prompts"
    if all(any(token.logprob <= IMPOSSIBLE for token in answer.tokens) for answer in answers):
        return f"its logits are NaN or infinite: {count} all got tokens with no finite logprob"
    if all(symptoms.flat(answer.tokens) for answer in answers):
        return f"its logprobs are uniform: after {count}, no token is likelier than another"
    if len({_said(answer) for answer in answers}) == 1 and _repeats(_said(answers[0]), length):
        return f"its output does not depend on its input: {count} all got one token, repeated"
    scores = (zip(alike[0].tokens, other.tokens, strict=False) for other in alike[1:])
    is_scored = len(alike) > 2 and all(map(_has_rivals, alike))
    if is_scored and all(_is_same(a, b) for pairs in scores for a, b in pairs):
        return (
            f"its output does not depend on its input: {len(alike)} prompts that share only their "
            "last word got the same tokens and logprobs"
        )
    return None


def _said(answer: Answer) -> tuple[object, ...]:
    """By its tokens where possible: a special one, as token 0 often is, has no text."""
    return tuple(answer.ids or [token.key for token in answer.tokens] or answer.text)


def _repeats(said: tuple[object, ...], length: int) -> bool:
    """Also for a text, in which one token may be several characters."""
    return bool(said) and said == said[: len(said) // length] * length


def _has_rivals(answer: Answer) -> bool:
    """A server that reports logprobs after greedy sampling gives 0 for every token, and no more."""
    return any(sum(v > IMPOSSIBLE for v in token.top.values()) > 1 for token in answer.tokens)


def _is_same(a: Token, b: Token) -> bool:
    values = zip(sorted(a.top.values()), sorted(b.top.values()), strict=False)
    return a.key == b.key and all(abs(x - y) <= _ROUNDING for x, y in values)
