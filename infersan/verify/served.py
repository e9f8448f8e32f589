"""What a server has loaded, and how to ask it for logprobs that the reference can check."""

import contextlib
import json
import secrets
from dataclasses import dataclass, replace
from typing import Any

from infersan.errors import UsageError
from infersan.probe import discovery
from infersan.probe.client import Client
from infersan.probe.model import Abilities, Answer, Case
from infersan.probe.server import Server
from infersan.verify.model import NoVerdict

_TEXT = Case("discovery", "Count to ten: one, two, three,")
_CHAT = Case("discovery", [{"role": "user", "content": "Count to ten."}])
# Some servers give logprobs after sampling's filters, whose defaults come from the checkpoint.
# With these, that changes nothing. There is no seed, which would move vLLM to another sampler.
_NEUTRAL = {"temperature": 1, "top_p": 1}
_EXTENSIONS = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}


@dataclass(frozen=True)
class Listing:
    name: str
    path: str  # of the base model, as the server was given it
    adapter: str
    context: int | None


@dataclass(frozen=True)
class Dialect:
    server: Server
    fields: dict[str, Any]
    chat_problem: str | None

    async def ask(self, case: Case, length: int) -> Answer:
        return await self.server.ask(case, length, **self.fields)


async def listing(client: Client) -> Listing:
    name, cards = await discovery.listed(client, "--served-model-name")
    card, adapter = cards.get(name, {}), ""
    if (parent := _text(card, "parent")) and parent != name:
        adapter, card = _text(card, "root") or name, cards.get(parent, {"id": parent})
    path = _text(card, "root") or _text(card, "id") or name
    if card.get("owned_by") == "sglang":  # whose `root` only repeats the served name
        body = await client.get(f"{client.target.address.api.removesuffix('/v1')}/model_info")
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            path = (isinstance(body, bytes) and _text(json.loads(body), "model_path")) or path
    return Listing(name, path, adapter, discovery.context_of(card))


async def dialect(client: Client, name: str) -> Dialect:
    """Finds the routes and the fields that the server accepts, by trying them."""
    server = Server(client, name, Abilities(completions=True, logprobs=True, chat_logprobs=True))
    text, chat = await discovery.ask(server, _TEXT), await discovery.ask(server, _CHAT)
    if not (text.tokens or chat.tokens):
        worst = chat if text.status in (404, 405) else text
        if worst.error and "logprob" not in worst.detail.lower():
            problem = f"{client.target.address.api} completes neither a text nor a chat"
            kind = UsageError if 300 <= worst.status < 500 else NoVerdict
            raise kind(f"{problem}: {discovery.why(worst)}")
        refusal = f" ({discovery.why(worst)})" if worst.error else ""
        raise NoVerdict(f"the server gives no logprobs{refusal}; `infersan probe` needs none")
    server = replace(server, can=replace(server.can, completions=bool(text.tokens)))

    async def accepted(fields: dict[str, Any]) -> dict[str, Any]:
        async def works(some: dict[str, Any]) -> bool:
            return bool((await discovery.ask(server, _TEXT, **some)).tokens)

        if await works(fields):
            return fields
        return {key: value for key, value in fields.items() if await works({key: value})}

    # With a new salt, the prompts are prefilled again, whatever an earlier run left in the cache.
    fields = _NEUTRAL | await accepted(_EXTENSIONS | {"cache_salt": secrets.token_hex(16)})
    # A server that gives no ids may leave an end-of-text token out of the middle of an answer.
    if (await discovery.ask(server, _TEXT, **fields)).ids:
        fields |= await accepted({"ignore_eos": True})
    return Dialect(server, fields, discovery.why(chat) if chat.error else None)


def _text(card: dict[str, Any], key: str) -> str:
    value = card.get(key)
    return value if isinstance(value, str) else ""
