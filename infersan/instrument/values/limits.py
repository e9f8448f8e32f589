"""The limits on a request's tokens that need its history, and no logits."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from infersan.events import Sampling, Tokens
from infersan.events.device import Breach


class Thinking(NamedTuple):
    """The tokens that open and close a model's reasoning, and those that a budget forces."""

    opening: list[int]
    closing: list[int]
    forced: list[int]


class Limits:
    def __init__(
        self, sampling: Sampling, tokens: Tokens, prompt: int, thinking: Thinking | None
    ) -> None:
        self.is_lost = False  # a token of its request has gone unseen
        self._sampling, self._tokens, self._prompt = sampling, array("i", tokens), prompt
        # Together, masks may leave no token at all, and then any may come.
        banned = {token for token, added in sampling.bias.items() if added == -math.inf}
        at_times = {*sampling.stops, *(word[-1] for word in sampling.bad_words)}
        has_choice = not sampling.allowed or not (banned | at_times).issuperset(sampling.allowed)
        self._masks = has_choice and not sampling.has_grammar
        self._allowed, self._banned = frozenset(sampling.allowed), banned
        self._words: dict[int, list[Tokens]] = {}
        for word in sampling.bad_words:
            self._words.setdefault(word[-1], []).append(array("i", word[:-1]))
        self._thinking = None if sampling.budget is None else thinking
        self._since: int | None = None  # where its reasoning began, if that is still open
        if self._thinking:
            opening, closing, _ = self._thinking
            if (opened := _last(tokens, opening)) > _last(tokens, closing):
                self._since = opened + len(opening)

    def admit(self, token: int) -> Breach | None:
        """Call with each token that is sampled."""
        breach, tokens = None if self.is_lost else self._breach(token), self._tokens
        tokens.append(token)
        if thinking := self._thinking:
            if tokens[-len(thinking.closing) :].tolist() == thinking.closing:
                self._since = None
            elif tokens[-len(thinking.opening) :].tolist() == thinking.opening:
                self._since = len(tokens)
        return breach

    def _breach(self, token: int) -> Breach | None:
        sampling, tokens, thinking = self._sampling, self._tokens, self._thinking
        if thinking and self._since is not None:
            assert sampling.budget is not None
            if len(tokens) - self._since >= sampling.budget:
                return None if token in thinking.forced else "budget"
        if not self._masks:
            return None
        if token in self._banned or (self._allowed and token not in self._allowed):
            return "masked"
        sampled = len(tokens) - self._prompt
        if sampled < sampling.min_tokens and token in sampling.stops:
            return "min-tokens"
        for head in self._words.get(token, ()):
            if len(head) <= sampled and tokens[len(tokens) - len(head) :] == head:
                return "bad word"
        return None


def _last(tokens: Tokens, marker: Sequence[int]) -> int:
    data, sought = tokens.tobytes(), array("i", marker).tobytes()
    found = data.rfind(sought)
    while found > 0 and found % tokens.itemsize:
        found = data.rfind(sought, 0, found + len(sought) - 1)
    return found // tokens.itemsize
