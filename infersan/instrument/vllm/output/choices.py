"""Collects what was sampled for one choice of a request, and what its client got."""

from typing import Any

from infersan.events.output import Answer, shared
from infersan.ids import shorten
from infersan.instrument.values.decoding import Decoding


class Choice:
    def __init__(self, added: Any, index: int, decoding: Decoding | None, *, mute: bool) -> None:
        """`added` is an `EngineCoreRequest`. One that is `mute` is to get no text."""
        params, name = added.sampling_params, shorten(added.external_req_id)
        self.request: str = added.request_id
        self.concluded: Answer | None = None
        self._answer = Answer(name, index, [], [], "" if mute else None, "", is_whole=False)
        self._answer.includes_stop = params.include_stop_str_in_output
        self._stops = [*(params.stop or ())]
        self._is_delta = params.output_kind.name == "DELTA"
        self._decoding = decoding
        self._texts: list[str] = []
        self._length = 0

    def sampled(self, output: Any) -> None:
        """Given an `EngineCoreOutput`, before the engine can change it."""
        if tokens := output.new_token_ids:
            answer, reason = self._answer, output.finish_reason
            answer.sampled += tokens
            answer.last_step = len(tokens)
            if reason is not None and reason.name == "STOP" and not answer.includes_stop:
                tokens = tokens[:-1]
            if self._decoding:
                self._decoding.add(tokens)

    def sent(self, completion: Any) -> None:
        """Given a `CompletionOutput`, before the client can change it."""
        answer, text, reason = self._answer, completion.text, completion.finish_reason
        if self._is_delta:
            self._texts.append(text)
            self._length += len(text)
            answer.sent += completion.token_ids
        else:
            if self._texts and not text.startswith(self._texts[0]) and answer.retracted is None:
                answer.retracted = shared(text, self._texts[0])
            self._texts, self._length = [text], len(text)
            # Only the last output's ids are read whole, or the cost would be quadratic.
            known = 0 if reason else len(answer.sent)
            answer.sent[known:] = completion.token_ids[known:]
        answer.marks.append((self._length, len(answer.sent)))
        if reason:
            answer.is_whole = True
            if reason == "stop" and completion.stop_reason in self._stops:
                answer.stop = completion.stop_reason

    def conclude(self, *, is_finished: bool) -> Answer:
        answer = self._answer
        answer.text = "".join(self._texts)
        answer.is_whole |= is_finished
        if self._decoding:
            answer.decoded, answer.held = self._decoding.finish()
            answer.has_open_start = self._decoding.has_open_start
        self.concluded = answer
        return answer
