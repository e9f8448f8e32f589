"""What garbage looks like. A healthy small model shows the signs in text too, so none is proof."""

import re
import zlib

from infersan.probe.model import IMPOSSIBLE, Answer, Token

_MARKUP = re.compile(
    r"</?(tool_call|function_calls?|invoke|arg_key)\b|<function=|\[TOOL_CALLS\]"
    r"|<[|\uff5c](python_tag|tool|channel|DSML|im_start)"
)
_LOOP = re.compile(r"(.{1,12}?)\1{7,}", re.DOTALL)
_LOOKED_AT = 4000  # characters
_NAN = re.compile(r"\bnans?\b", re.I)
_NUMBERS = re.compile(r"float|logit|prob|json", re.I)
_TIED = 4  # half precision often ties two tokens, and now and then three


def markup(text: str) -> bool:
    return bool(_MARKUP.search(text))


def degenerate(text: str, alone: str) -> bool:
    """Whether half of `text` is a short loop or undecodable, while `alone` is nothing like that."""
    text, alone = text[:_LOOKED_AT], alone[:_LOOKED_AT]
    repetitive = len(zlib.compress(alone.encode(errors="replace"))) < len(alone) / 2
    return len(text) >= 8 and _garbage(text) >= 0.5 and not _garbage(alone) and not repetitive


def flat(tokens: list[Token]) -> bool:
    """Whether the likeliest tokens all tie, at two positions or else at the only one."""
    # Placeholders tie too, but are no probabilities: four of those are at most a quarter each.
    ties = sum(
        len(token.top) >= _TIED
        and set(token.top.values()) == {token.logprob}
        and IMPOSSIBLE < token.logprob < -1.38
        for token in tokens
    )
    return ties >= 2 or ties == len(tokens) == 1


def is_fault(answer: Answer) -> bool:
    """Whether the server took the request and then failed, as opposed to refusing it."""
    return bool(answer.error) and answer.status in (200, 500)


def blames_nan(answer: Answer, prompt: object = "") -> bool:
    """Whether a failure's message names a NaN, and cannot be quoting that from the prompt."""
    is_named = answer.error and _NAN.search(answer.detail) and _NUMBERS.search(answer.detail)
    return bool(is_named) and not _NAN.search(str(prompt))


def blames_float(answer: Answer) -> bool:
    """Older Pythons do not say which value JSON refused, and a healthy model may give -inf."""
    return answer.detail.endswith("not JSON compliant")


def _garbage(text: str) -> float:
    looped = sum(len(found[0]) for found in _LOOP.finditer(text))
    return max(looped, text.count("\ufffd")) / max(len(text), 1)
