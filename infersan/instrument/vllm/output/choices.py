"""Collects what was sampled for one choice of a request, and what its client got."""

from typing import Any

from infersan.events.output import Answer
from infersan.ids import shorten
from infersan.instrument.values.answers import Collector
from infersan.instrument.values.decoding import Decoding


class Choice(Collector):
    def __init__(self, added: Any, index: int, decoding: Decoding | None, *, mute: bool) -> None:
        """`added` is an `EngineCoreRequest`. One that is `mute` is to get no text."""
        params, name = added.sampling_params, shorten(added.external_req_id)
        self.request: str = added.request_id
        answer = Answer(name, index, [], [], "" if mute else None, "", is_whole=False)
        answer.includes_stop = params.include_stop_str_in_output
        self._stops = [*(params.stop or ())]
        super().__init__(answer, decoding, is_delta=params.output_kind.name == "DELTA")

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
        reason = completion.finish_reason
        self._got(completion.text, completion.token_ids, is_last=bool(reason))
        if reason == "stop" and completion.stop_reason in self._stops:
            self._answer.stop = completion.stop_reason
