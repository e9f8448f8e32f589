"""Reads completions and chat completions, whole or streamed, into an `Answer`."""

import json
import math
import re
from typing import Any

import msgspec

from infersan.probe.model import IMPOSSIBLE, Answer, Token


class _Scored(msgspec.Struct):
    token: str
    id: int | None = None
    logprob: float | None = None
    top_logprobs: "list[_Scored] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[_Scored] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None  # SGLang's name in a chat
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None
    error: Any = None
    object: str | None = None


class Reader:
    def __init__(self, echoed: bool) -> None:
        self.answer = Answer()
        self._echoed = echoed
        self._length: int | None = None
        self._finish: str | None = None

    def add(self, data: bytes, arrived: float | None = None) -> None:
        """Takes a whole reply, or one event of a stream. Raises ValueError."""
        answer = self.answer
        try:
            reply = msgspec.convert(json.loads(data), _Reply)
        except (msgspec.ValidationError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if reply.error or reply.object == "error":
            answer.error, answer.detail = "an error inside HTTP 200", complaint(data)
            return
        if reply.usage:
            answer.prompt_length = reply.usage.prompt_tokens
            self._length = reply.usage.completion_tokens
        for choice in (reply.choices or [])[:1]:
            said = choice.message or choice.delta or _Message(choice.text)
            text = (said.reasoning or said.reasoning_content or "") + (said.content or "")
            functions = [call.function for call in said.tool_calls or [] if call.function]
            calls = "".join(f"{each.name or ''}{each.arguments or ''}" for each in functions)
            tokens = _tokens(choice.logprobs) if choice.logprobs else []
            answer.text += text
            answer.calls += calls
            answer.tokens += tokens
            answer.ids += choice.token_ids or choice.response_token_ids or _ids(choice, tokens)
            prompt_ids = choice.prompt_token_ids or reply.prompt_token_ids
            answer.prompt_ids = answer.prompt_ids or prompt_ids or []
            self._finish = choice.finish_reason or self._finish
            if arrived is not None and (text or calls or tokens):
                answer.times.append(arrived)

    def end(self, complete: bool) -> Answer:
        """`complete` says that the transport marked the end."""
        answer = self.answer
        if self._finish in ("abort", "error") or not (self._finish or complete):
            answer.error = answer.error or "cut short"
        # A streaming parser may swallow tokens with their logprobs, which shifts all the rest.
        # Servers that give no ids often leave out only the token that ends the answer.
        allowed = (0,) if answer.ids else (0, 1)
        if not self._echoed and self._length and self._length - len(answer.tokens) not in allowed:
            answer.tokens = []
        if answer.tokens and len(answer.ids) != len(answer.tokens):
            answer.ids = []
        return answer


def complaint(body: bytes) -> str:
    """The message in an error's body."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return " ".join(body.decode(errors="replace").split())
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return str(found)


def _tokens(logprobs: _Logprobs) -> list[Token]:
    if logprobs.content:
        return [
            Token(
                each.token,
                _finite(each.logprob),
                {other.token: _finite(other.logprob) for other in each.top_logprobs or []},
            )
            for each in logprobs.content
        ]
    keys = logprobs.tokens or []
    tops = logprobs.top_logprobs or [None] * len(keys)
    return [
        Token(key, _finite(logprob), {other: _finite(v) for other, v in (top or {}).items()})
        for key, logprob, top in zip(keys, logprobs.token_logprobs or [], tops, strict=False)
    ]


def _ids(choice: _Choice, tokens: list[Token]) -> list[int]:
    """From a server that gives them only among the logprobs, as a field or in place of the text."""
    content = (choice.logprobs and choice.logprobs.content) or []
    named = (re.fullmatch(r"token_id:([0-9]{1,9})", token.key) for token in tokens)
    return [each.id for each in content if each.id is not None] or [int(m[1]) for m in named if m]


def _finite(logprob: float | None) -> float:
    return (
        max(logprob, IMPOSSIBLE) if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE
    )
