"""The text of a request's tokens, from the tokenizer alone and none of the engine's state."""

from collections.abc import Mapping, Sequence
from typing import Any

from infersan.events.output import UNKNOWN, shared

_PIECE = 64  # tokens that are decoded at once, so that a long answer causes no long pause
_RESERVE = 16  # left for the end, which may be a stop token or lie inside a character
_CONTEXT = 64  # the most tokens that are looked back on
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Decoding:
    """A token's text depends on those before it, so a piece is what it adds to its context's."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], *, skips: bool, joined: Mapping[int, str]
    ) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`, and `skips` is for its special tokens. One of
        `joined` that follows another has exactly the text given there."""
        self._tokenizer, self._skips, self._joined = tokenizer, skips, joined
        self._tokens = [*prompt[-_CONTEXT - 1 :]]
        self._first = self._done = len(self._tokens)
        self._pieces: list[str] = []
        self.has_open_start = not self._is_settled(self._first)

    def add(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        if len(self._tokens) - self._done >= _PIECE + _RESERVE:
            self._advance(len(self._tokens) - _RESERVE)

    def finish(self) -> tuple[str, int]:
        """The text, and how many of its last characters a stream may still hold back."""
        end = len(self._tokens)
        ends = range(end, max(self._done, end - _RESERVE) - 1, -1)
        settled = next(filter(self._is_settled, ends), None)
        self._advance(settled or self._done)
        due = 0 if settled is None else sum(map(len, self._pieces))
        self._advance(end)
        text = "".join(self._pieces)
        return text, len(text) - due

    def _advance(self, end: int) -> None:
        tokens, joined = self._tokens, self._joined
        for at in range(max(self._done, self._first + 1), end) if joined else ():
            if tokens[at] in joined and tokens[at - 1] in joined:
                self._add_piece(at)
                self._pieces.append(joined[tokens[at]])
                self._done += 1
        self._add_piece(end)

    def _add_piece(self, end: int) -> None:
        done, self._done = self._done, end
        if done == end:
            return
        if (start := self._context(done)) is not None:
            before, after = self._decode(start, done), self._decode(start, end)
            if not (UNKNOWN in after and any(map(self._spells_unknown, self._tokens[start:end]))):
                changed = len(before) - shared(before, after)
                self._pieces.append(UNKNOWN * changed + after[len(before) :])
                return
        # Invalid bytes may turn each token of a run into a character of its own.
        self._pieces.append(UNKNOWN * (len(self._decode(done, end)) + end - done + _CONTEXT))

    def _is_settled(self, end: int) -> bool:
        start = self._context(end)
        return start is not None and not self._decode(start, end).endswith(UNKNOWN)

    def _context(self, end: int) -> int | None:
        """Where decoding may start without a change to what follows `end`. A run of byte-fallback
        tokens is valid or invalid as a whole, so that is never inside one."""
        found = 0
        for at in range(end - 1, max(end - _CONTEXT, 0) - 1, -1):
            if self._decode(at, at + 1):
                found += 1
                if found >= _LONGEST_CHARACTER and not self._is_byte(self._tokens[at]):
                    return at
        return 0 if end <= _CONTEXT else None

    def _is_byte(self, token: int) -> bool:
        return self._spelling(token).startswith("<0x")

    def _spells_unknown(self, token: int) -> bool:
        """A stream takes it for half a character, and may then spoil the valid bytes behind it."""
        return self._spelling(token).endswith(UNKNOWN)

    def _spelling(self, token: int) -> str:
        return (token >= 0 and self._tokenizer.id_to_token(token)) or ""

    def _decode(self, start: int, end: int) -> str:
        tokens = [token for token in self._tokens[start:end] if token >= 0]
        text: str = self._tokenizer.decode(tokens, self._skips)
        return text


def backend(tokenizer: Any) -> Any:
    """An engine has other rules for the text of any other tokenizer, such as Mistral's own."""
    import tokenizers
    import transformers

    is_fast = isinstance(tokenizer, transformers.PreTrainedTokenizerFast)
    backend = tokenizer._tokenizer if is_fast else None
    return backend if isinstance(backend, tokenizers.Tokenizer) else None
