"""The checkpoint's tokenizer: what a prompt should become, and which tokens an answer names."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from infersan.probe.model import Answer, Case

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_CONTEXT = 8  # tokens before an answer that decide how it is spelled


@dataclass
class Vocabulary:
    tokenizer: Any
    size: int  # the model's, which may be padded beyond the tokenizer's
    template: str | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def has_template(self) -> bool:
        return bool(self.template or self.tokenizer.chat_template)

    def encode(self, text: str, special: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def prompt(self, case: Case) -> list[int] | None:
        """None for a chat that the template refuses, or that servers rewrite before they render it.

        Each rewrites tools, tool calls and lists of parts in a way of its own.
        """
        if isinstance(case.prompt, str):
            return self.encode(case.prompt, special=True)
        plain = all(
            set(message) == {"role", "content"} and isinstance(message["content"], str)
            for message in case.prompt
        )
        if case.tools or not (plain and self.has_template):
            return None
        arguments = {"add_generation_prompt": True, **self.template_arguments, "tokenize": False}
        try:
            text = self.tokenizer.apply_chat_template(
                case.prompt, chat_template=self.template, **arguments
            )
        except Exception:  # a template is a program, and raises what it likes
            return None
        return self.encode(text)

    def is_unrelated(self, ours: list[int], theirs: list[int]) -> bool:
        """Whether their ids for a text are from another vocabulary, not just cut otherwise."""
        words, spelled = self.decode(ours).lower().split(), self.decode(theirs).lower()
        return sum(word in spelled for word in words) < len(words) / 2

    def decoded(self, answer: Answer, prompt: list[int], is_chat: bool) -> list[int]:
        """The ids of the answer's tokens, up to the first whose text could be that of several."""
        if answer.ids:
            return answer.ids[: len(answer.tokens)]
        found: list[int] = []
        context = prompt[-_CONTEXT:]
        before = len(self.decode(context))
        for token in answer.tokens:
            # A part of a character is shown as nothing, or as the replacement character.
            is_whole = token.key and "\ufffd" not in token.key
            options = self._spellings.get(token.key, []) if is_whole else []
            # The text shows a space that the token's name lacks. A chat's may have lost its first.
            if len(options) > 1 and (found or not is_chat):
                options = [
                    each
                    for each in options
                    if answer.text.startswith(self.decode([*context, *found, each])[before:])
                ]
            if len(options) != 1:
                break
            found += options
        return found

    @functools.cached_property
    def _spellings(self) -> dict[str, list[int]]:
        """Servers name a token by its piece, by its text alone, or by its text after another."""
        anchor = self.encode("a")
        skip = len(self.decode(anchor))
        table: dict[str, list[int]] = defaultdict(list)
        single_bytes: dict[str, list[int]] = defaultdict(list)
        for piece, token in self.tokenizer.get_vocab().items():
            for name in {piece, self.decode([token]), self.decode([*anchor, token])[skip:]}:
                (single_bytes if _BYTE.fullmatch(piece) else table)[name].append(token)
        # A model spells a character as a byte only if it has no token for it.
        return single_bytes | table
