"""Collects what a client got for one choice of a request."""

from collections.abc import Sequence

from infersan.events.output import Answer, shared
from infersan.instrument.values.decoding import Decoding


class Collector:
    """An engine's hooks extend it, and tell `_answer` and `_decoding` what was sampled."""

    def __init__(self, answer: Answer, decoding: Decoding | None, *, is_delta: bool) -> None:
        self.concluded: Answer | None = None
        self._answer, self._decoding, self._is_delta = answer, decoding, is_delta
        self._texts: list[str] = []
        self._length = 0

    def _got(self, text: str, tokens: Sequence[int], *, is_last: bool) -> None:
        answer = self._answer
        if self._is_delta:
            self._texts.append(text)
            self._length += len(text)
            answer.sent += tokens
        else:
            if self._texts and not text.startswith(self._texts[0]) and answer.retracted is None:
                answer.retracted = shared(text, self._texts[0])
            self._texts, self._length = [text], len(text)
            # Only the last output's ids are read whole, or the cost would be quadratic.
            known = 0 if is_last else len(answer.sent)
            answer.sent[known:] = tokens[known:]
        answer.marks.append((self._length, len(answer.sent)))
        answer.is_whole |= is_last

    def conclude(self, *, is_finished: bool) -> Answer:
        answer = self._answer
        answer.text = "".join(self._texts)
        answer.is_whole |= is_finished
        if self._decoding:
            answer.decoded, answer.held = self._decoding.finish()
            answer.has_open_start = self._decoding.has_open_start
        self.concluded = answer
        return answer
