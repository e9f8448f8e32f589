"""Puts a case into the words that one server understands."""

from dataclasses import dataclass
from typing import Any

from infersan.probe.client import Client
from infersan.probe.model import Abilities, Answer, Case, Token

TOP = 5  # the most that OpenAI's completions allow


@dataclass(frozen=True)
class Server:
    client: Client
    model: str
    can: Abilities

    async def ask(self, case: Case, length: int, salt: str | None = None, **more: Any) -> Answer:
        can, prompt = self.can, case.prompt
        body = self._body(length, salt, bool(more.get("echo")))
        if case.streamed and can.streaming:
            body["stream"] = True
            if can.stream_usage:
                body["stream_options"] = {"include_usage": True}
        # Answers of one length keep the load steady, but a tool call is parsed only if it ends.
        if can.ignore_eos and not case.tools:
            body["ignore_eos"] = True
        if isinstance(prompt, str) and can.completions:
            body |= {"prompt": prompt} | ({"logprobs": TOP} if can.logprobs else {})
            return await self.client.post("completions", body | more)
        body["messages"] = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if can.chat_logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP}
        if case.tools:
            body["tools"] = case.tools
        return await self.client.post("chat/completions", body | more)

    async def prefill(
        self, case: Case, answer: Answer, salt: str | None = None
    ) -> list[Token] | Answer | None:
        """Scores the answer's tokens as part of a prompt.

        Returns the failure if the request fails, and None if the same tokens cannot be sent.
        """
        prompt: str | list[int]
        if answer.prompt_ids and answer.ids:
            prompt = answer.prompt_ids + answer.ids
        elif isinstance(case.prompt, str):
            prompt = case.prompt + answer.text
        else:
            return None
        body = self._body(1, salt, True) | {"prompt": prompt, "echo": True, "logprobs": TOP}
        echo = await self.client.post("completions", body)
        if echo.error:
            return echo
        start = len(answer.prompt_ids) or answer.prompt_length
        if not start:
            return None
        scored = echo.tokens[start : start + len(answer.tokens)]
        if isinstance(prompt, list):
            return scored if len(scored) == len(answer.tokens) else None
        # A text may be cut into other tokens than those that it was made of.
        same = [token.key for token in scored] == [token.key for token in answer.tokens]
        return scored if same else None

    def _body(self, length: int, salt: str | None, echo: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": length, "temperature": 0}
        if self.can.token_ids:
            # Asked for both, vLLM 0.36 leaves the prompt out of the logprobs.
            body |= {"return_token_ids": not echo, "return_tokens_as_token_ids": True}
        # A model's default penalty would make the chosen token differ from the likeliest.
        if self.can.repetition_penalty:
            body["repetition_penalty"] = 1
        if self.can.cache_salt and salt:
            body["cache_salt"] = salt
        return body
