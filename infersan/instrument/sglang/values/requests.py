"""What each running request is to be fed, and what its choices are judged by."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from infersan.events import RequestId, Sampling, Tokens
from infersan.instrument.kernels.step_check_layout import RECORD
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.values.choices import UNJUDGED, Judging, Rules

# SGLang ranks probabilities and not logits, and above this too many of those round to the same.
_HOTTEST = 10.0
_LEAST_REPETITION = 1e-3  # a logit is divided by it, and must stay finite
_NO_SEAT = -1


@dataclass(slots=True)
class Followed:
    """One admission of a request."""

    tokens: Tokens | None  # that it was admitted with; None where media or embeddings stand in them
    length: int  # of those
    is_beam: bool  # its tokens are not the sampler's
    rules: Rules = UNJUDGED
    record: bytes = b""
    last: int | None = None  # the token that was last sampled for it, as of the last settled step

    def judge_by(self, rules: Rules) -> None:
        self.rules, self.record = rules, RECORD.pack(1, _NO_SEAT, *rules.settings)


class Requests:
    def __init__(self, judging: Judging | None, gap: Callable[[str], None]) -> None:
        self.prefilling: set[RequestId] = set()
        self.beams: set[RequestId] = set()
        self.with_minimum: set[RequestId] = set()  # of tokens
        self.rows: list[Followed] = []
        self.names: list[RequestId] = []  # a new list whenever the rows differ
        self._judging, self._gap = judging, gap
        self._known: dict[RequestId, Followed] = {}

    def follow(self, launch: Launch) -> None:
        event = launch.event
        for name in (*event.finished, *event.preempted, *event.admitted):
            self._release(name)
        for running in launch.running if event.admitted else ():
            if admitted := event.admitted.get(running.request.rid):
                self._admit(running.request, admitted[1])
        if event.admitted or event.requests != self.names:
            self.names = [*event.requests]
            self.rows = [self._known[name] for name in self.names]

    def take_turns(self) -> None:
        """On the forward stream, where it loads the penalties of those whose turn begins."""
        if self._judging:
            for name, rules in self._judging.take_turns(self.prefilling).items():
                self._known[name].judge_by(rules)

    def prompts(self, launch: Launch) -> dict[int, Tokens | None]:
        """By row, the part of its prompt that it is to be fed. Call once for each step."""
        event, chunks = launch.event, {}
        for row, name in enumerate(event.requests) if self.prefilling else ():
            if name in self.prefilling:
                known, start = self.rows[row], event.starts[row]
                end = start + event.counts[row]
                chunks[row] = known.tokens[start:end] if known.tokens else None
                if end >= known.length:
                    self.prefilling.remove(name)
        return chunks

    def lose_tokens(self) -> None:
        """What the step samples goes unseen, so no rule that needs a history holds any more."""
        for name, known in zip(self.names, self.rows, strict=True):
            if self._judging and self._judging.has_claim(name):
                self._judging.release(name)
                known.judge_by(UNJUDGED)

    def _release(self, name: RequestId) -> None:
        self._known.pop(name, None)
        for each in self.prefilling, self.beams, self.with_minimum:
            each.discard(name)
        if self._judging:
            self._judging.release(name)

    def _admit(self, request: Any, tokens: Tokens) -> None:
        name, is_beam = request.rid, request.beam_group is not None
        others = request.multimodal_inputs, request.input_embeds, request.positional_embed_overrides
        is_text = all(each is None for each in others)
        known = self._known[name] = Followed(tokens if is_text else None, len(tokens), is_beam)
        self.prefilling.add(name)
        rules = UNJUDGED
        if is_beam:
            self.beams.add(name)
        elif self._judging and request.custom_logit_processor:
            self._gap("requests that use a custom logits processor")
        elif self._judging:
            sampling, prompt = self._sampling(request), len(request.origin_input_ids)
            rules = self._judging.rules(name, sampling, array("i", tokens), prompt)
            if rules.limits:
                self.with_minimum.add(name)
        known.judge_by(rules)

    def _sampling(self, request: Any) -> Sampling | None:
        """Greedy sampling arrives as a top-k of 1."""
        params = request.sampling_params
        if params.repetition_penalty < _LEAST_REPETITION:
            return None
        cuts = params.top_k, params.top_p, params.min_p
        if params.temperature > _HOTTEST:
            self._gap(f"top-k, top-p and min-p at a temperature above {_HOTTEST:g}")
            cuts = 0, 1.0, 0.0
        return Sampling(
            params.temperature,
            *cuts,
            (params.repetition_penalty, params.frequency_penalty, params.presence_penalty),
            has_grammar=request.grammar is not None,
            bias={int(token): added for token, added in (params.logit_bias or {}).items()},
            min_tokens=params.min_new_tokens,
            stops=_stops(request) if params.min_new_tokens else [],
            subtracts_first=True,
        )


def _stops(request: Any) -> list[int]:
    tokenizer = request.tokenizer
    stops = {getattr(tokenizer, "eos_token_id", None)}
    stops.update(request.sampling_params.stop_token_ids or (), request.eos_token_ids or ())
    stops.update(getattr(tokenizer, "additional_stop_token_ids", None) or ())
    return [token for token in stops if token is not None]
