"""Collects what was sampled for one request, and what its client got."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from infersan.events.output import UNKNOWN, Answer
from infersan.ids import shorten
from infersan.instrument.values.answers import Collector
from infersan.instrument.values.decoding import Decoding

_PROMPT_TAIL = 5  # tokens that SGLang decodes ahead of an answer


class Detokenizing(NamedTuple):
    """What holds for all of a server's requests."""

    tokenizer: Any  # a `tokenizers.Tokenizer`, or None if only token ids are compared
    size: int  # an id beyond it stands for token 0
    is_incremental: bool  # streams carry deltas
    keeps_some_stops: bool  # a tool-call parser may need the text of its closing token


class Choice(Collector):
    def __init__(self, tokenized: Any, how: Detokenizing) -> None:
        """`tokenized` is a `TokenizedGenerateReqInput`."""
        params, decoding, self._how = tokenized.sampling_params, None, how
        if how.tokenizer and tokenized.input_ids is not None:
            tail = self._known(tokenized.input_ids[-_PROMPT_TAIL:])
            decoding = Decoding(how.tokenizer, tail, skips=params.skip_special_tokens, joined={})
        answer = Answer(shorten(tokenized.rid), 0, [], [], None, "", is_whole=False)
        super().__init__(answer, decoding, is_delta=tokenized.stream and how.is_incremental)
        self._trims = not params.no_stop_trim
        self._matched: object = None  # the token or the string that stopped it
        self._earlier = 0  # characters that the detokenizer sent ahead of its last output

    def sampled(self, tokens: Sequence[int], text: str, ending: dict[str, Any] | None) -> None:
        """Given a row of the detokenizer's output."""
        self._answer.sampled += tokens
        if ending:
            self._matched = ending.get("matched")
        else:
            self._earlier += len(text)
        if isinstance(self._matched, int) and self._trims:
            tokens = tokens[:-1]
        if self._decoding:
            self._decoding.add(self._known(tokens))

    def sent(self, output: dict[str, Any]) -> None:
        """An abort's output repeats or drops what came before it, and is no answer."""
        ending = output["meta_info"].get("finish_reason")
        if not (ending and ending.get("type") == "abort"):
            self._got(output.get("text") or "", output["output_ids"], is_last=bool(ending))

    def conclude(self, *, is_finished: bool) -> Answer:
        answer = super().conclude(is_finished=is_finished)
        if answer.decoded is None:
            return answer
        if isinstance(self._matched, str):
            self._cut(answer, answer.decoded, self._matched)
        elif isinstance(self._matched, int) and self._trims and self._how.keeps_some_stops:
            closing = self._how.tokenizer.id_to_token(self._matched) or ""
            answer.decoded += UNKNOWN * len(closing)
            answer.held += len(closing)
        return answer

    def _cut(self, answer: Answer, decoded: str, stop: str) -> None:
        """The text ends at a stop string, unless some of that had been sent before it was whole."""
        if UNKNOWN in decoded or UNKNOWN in stop:  # so its place is not known
            due = min((at for at in map(decoded.find, (UNKNOWN, stop)) if at >= 0), default=0)
            answer.held = len(decoded) - due
        elif (at := decoded.find(stop)) >= 0:
            answer.decoded = decoded[: max(at if self._trims else at + len(stop), self._earlier)]
            answer.held = 0

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if 0 <= token < self._how.size else 0 for token in tokens]
