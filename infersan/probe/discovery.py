"""Finds a server's model, abilities and context by trying them."""

import asyncio
import json
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from infersan.errors import UsageError
from infersan.probe import symptoms, vitals, workloads
from infersan.probe.client import NO_CONNECTION, TIMED_OUT, Client
from infersan.probe.model import Abilities, Answer, Case, Options
from infersan.probe.server import Server

_TEXT = Case("discovery", "Count to ten: one, two, three,")
_CHAT = Case("discovery", [{"role": "user", "content": "Count to ten."}])
_LENGTH = 3
_SHORTEST = 24  # tokens of prompt


class Unusable(Exception):
    """The server is there, but gives no answer to judge."""


class Dead(Unusable):
    """Its model has failed in a way that leaves no doubt."""


async def discover(client: Client) -> tuple[Server, int | None]:
    """The server, and its context length if it states one."""
    model, cards = await listed(client, "--model")
    server = Server(client, model, Abilities(completions=True))
    text, chat = await ask(server, _TEXT), await ask(server, _CHAT)
    if text.error and chat.error:
        worst = chat if text.status in (404, 405) else text
        problem = f"{client.target.address.api} completes neither a text nor a chat: {why(worst)}"
        raise (UsageError if 300 <= worst.status < 500 else Unusable)(problem)
    server = replace(server, can=Abilities(completions=not text.error, chat=not chat.error))

    async def learn(name: str, case: Case, shown: Callable[[Answer], object] = bool) -> None:
        nonlocal server
        hopeful = replace(server, can=replace(server.can, **{name: True}))
        answer = await ask(hopeful, case)
        if not answer.error and shown(answer):
            server = hopeful

    await learn("ignore_eos", _TEXT)
    await learn("repetition_penalty", _TEXT)
    await learn("streaming", _TEXT, lambda answer: answer.times)
    await learn("stream_usage", _TEXT, lambda answer: answer.prompt_length)
    if server.can.completions:
        await learn("logprobs", _TEXT, lambda answer: answer.tokens)
    if server.can.chat:
        await learn("chat_logprobs", _CHAT, lambda answer: answer.tokens)
        await learn("tools", replace(_CHAT, tools=workloads.TOOLS, streamed=False))
    await learn("token_ids", _TEXT, lambda answer: answer.ids and answer.prompt_ids)
    # Most servers accept any field that they do not know. One that knows it refuses a list.
    if (await ask(server, _TEXT, cache_salt=[{}])).status in (400, 422):
        await learn("cache_salt", _TEXT)
    if server.can.logprobs:
        echo = await ask(server, replace(_TEXT, streamed=False), echo=True)
        if not echo.error and len(echo.tokens) > _LENGTH + 1:
            server = replace(server, can=replace(server.can, prompt_logprobs=True))
    return server, context_of(cards.get(model, {}))


async def room(server: Server, context: int | None, options: Options) -> int:
    """How many characters the longest prompt may have. The server must accept that many."""
    tokens = options.prompt_tokens
    if context:
        tokens = min(tokens, context - options.max_tokens - 8)
    rng = random.Random(options.seed)
    sample = Case("discovery", workloads.filler(rng, min(300, max(tokens, 1))), streamed=False)
    counted = (await ask(server, sample)).prompt_length
    width = len(sample.prompt) / counted if counted else 4.0  # characters a token
    while tokens >= _SHORTEST:
        longest = Case("discovery", workloads.filler(rng, int(tokens * width)))
        # Where no context is stated, only a refusal shows it, and the answer must fit too.
        answer = await ask(server, longest, _LENGTH if context else options.max_tokens + 1)
        if not answer.error:
            return int(0.9 * len(longest.prompt))
        tokens = tokens * 3 // 4
        if tokens < _SHORTEST and answer.status not in (400, 413, 422):
            raise Unusable(f"even a short prompt failed: {why(answer)}")
    raise UsageError(
        f"the context of {server.client.target.address.api} has no room for a prompt and "
        f"{options.max_tokens} tokens of answer; lower --max-tokens"
    )


async def ask(server: Server, case: Case, length: int = _LENGTH, **more: Any) -> Answer:
    """A busy or absent server must not be taken for one that lacks an ability."""
    for pause in (0.2, 1, 0):
        answer = await server.ask(case, length, "infersan-probe", **more)
        _check_access(server.client, answer)
        # A prompt's first token has no logprob, which a healthy server may keep as NaN.
        if symptoms.blames_nan(answer) and not more.get("echo"):
            raise Dead(vitals.nan_in(answer))
        if answer.error == TIMED_OUT:
            break
        if answer.error != NO_CONNECTION and answer.status not in (429, 502, 503, 504):
            return answer
        await asyncio.sleep(pause)
    raise Unusable(f"a single small request failed: {why(answer)}")


async def listed(client: Client, flag: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """The model to ask, and the card of each that is served. `flag` is the one that names it."""
    api, wanted = client.target.address.api, client.target.model
    body = await client.get(f"{api}/models")
    if isinstance(body, Answer):
        if body.error in (NO_CONNECTION, TIMED_OUT) or 300 <= body.status < 400:
            raise UsageError(f"cannot reach {api}: {body.detail}")
        _check_access(client, body)
        cards, reason = {}, why(body)
    else:
        cards, reason = _cards(body), "no model in its reply"
    if not (cards or wanted):
        raise UsageError(f"{api}/models lists no model ({reason}); check the URL, or give {flag}")
    if wanted and cards and wanted not in cards:
        served = client.shown(", ".join(cards))
        raise UsageError(f"{api} does not serve {wanted!r}; it serves {served}")
    return wanted or next(iter(cards)), cards


def context_of(card: dict[str, Any]) -> int | None:
    stated = (card.get(key) for key in ("max_model_len", "context_length", "context_window"))
    return next((size for size in stated if isinstance(size, int) and size > 0), None)


def _cards(body: bytes) -> dict[str, dict[str, Any]]:
    try:
        return {str(card["id"]): card for card in json.loads(body)["data"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


def _check_access(client: Client, answer: Answer) -> None:
    if answer.status in (401, 403):
        problem = "refused the API key" if client.target.key else "wants an API key"
        raise UsageError(
            f"{client.target.address.api} {problem} (HTTP {answer.status}); set OPENAI_API_KEY or "
            "give --api-key-env, or --second-api-key-env for the probe's second server"
        )


def why(answer: Answer) -> str:
    return f"{answer.error}: {answer.detail}" if answer.detail else str(answer.error)
