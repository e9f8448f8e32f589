"""Turns a request's sampling settings into what its choices are judged by."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from infersan.events import RequestId, Sampling
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.vllm.worker.device.limits import Limits, Thinking
from infersan.instrument.vllm.worker.sampling import Admitted

_EDITS_BYTES = 32 << 20
_HUGE = 1e30  # and yet a float32


class Rules(NamedTuple):
    settings: tuple[float, ...]  # a `RECORD` from its third field on
    limits: Limits | None = None


UNJUDGED = Rules((-1, 0, 0, 0, 1.0, 1.0, math.inf, 1.0, 0.0, 0.0))


class Judging:
    """A request that changes its logits needs a row of `Kept.edits`, and keeps it to its end. While
    none is free, such a request's choices are checked only against its limits, and not counted."""

    def __init__(
        self,
        shape: at.Shape,
        kept: at.Kept,
        thinking: Thinking | None,
        gap: Callable[[str], None],
    ) -> None:
        self._shape, self._kept, self._thinking, self._gap = shape, kept, thinking, gap
        self._size = min(shape.seats, _EDITS_BYTES // (8 * shape.vocabulary) or 1)
        self._free = [*range(self._size)]
        self._taken: dict[RequestId, int] = {}

    def release(self, request: RequestId) -> None:
        if request in self._taken:
            self._free.append(self._taken.pop(request))

    def rules(self, admitted: Admitted) -> Rules:
        data, tokens, sampling = admitted
        if not sampling or tokens is None or max(sampling.temperature, *sampling.penalties) > _HUGE:
            if data.sampling_params is not None:
                self._gap("requests that are told their tokens, or whose settings are not known")
            return UNJUDGED
        flags, seat, until, limits = at.JUDGED + at.HAS_GRAMMAR * sampling.has_grammar, -1, 0, None
        temperature, top_k, top_p = sampling.temperature, sampling.top_k, sampling.top_p
        if not temperature:
            temperature, top_k, top_p, reach = 1.0, 1, 1.0, math.inf
        else:
            top_k = top_k if 0 < top_k < self._shape.vocabulary else 0x7FFF_FFFF
            reach = -temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
        if sampling.is_limited or sampling.bias or sampling.penalties != (1, 0, 0):
            prompt = getattr(data, "prompt_len", None) or len(data.prompt_token_ids or tokens)
            until = min(prompt + sampling.min_tokens, 0x7FFF_FFFF)
            if sampling.is_limited:
                limits = Limits(sampling, tokens, prompt, self._thinking)
            if not self._free:
                self._gap(f"more than {self._size} requests at a time with penalties or masks")
                return Rules(UNJUDGED.settings, limits) if limits else UNJUDGED
            seat = self._taken[data.req_id] = self._free.pop()
            self._edit(seat, np.frombuffer(tokens, np.int32), prompt, sampling)
        settings = seat, flags, top_k, until, temperature, top_p, min(reach, _HUGE)
        return Rules((*settings, *sampling.penalties), limits)

    def _edit(self, seat: int, tokens: Any, prompt: int, sampling: Sampling) -> None:
        """The copy is queued behind the steps of the seat's last holder."""
        shape, kept = self._shape, self._kept
        if kept.edits is None:
            kept.edits = at.on_device(shape, self._size, 2, shape.vocabulary, dtype=torch.int32)
        staged = at.shared(shape, 2, shape.vocabulary, dtype=torch.int32)
        bias, marks = staged.numpy()[0].view(np.float32), staged.numpy()[1]

        def known(ids: Any) -> Any:
            ids = np.asarray(ids, np.int64)
            return ids[(ids >= 0) & (ids < shape.vocabulary)]

        marks[known(tokens[:prompt])] = at.IN_PROMPT
        np.add.at(marks, known(tokens[prompt:]), at.SAMPLED)
        marks[known(sampling.stops)] |= at.STOPS
        marks[known([word[-1] for word in sampling.bad_words if len(word) > 1])] |= at.MAY_BE_BAD
        if self._thinking and sampling.budget is not None:
            marks[known(self._thinking.forced)] |= at.MAY_BE_FORCED
        if sampling.allowed:
            bias[:] = -np.inf
            bias[known(sampling.allowed)] = 0
        for token, added in sampling.bias.items():
            if 0 <= token < shape.vocabulary:
                bias[token] += added
        bias[known([word[0] for word in sampling.bad_words if len(word) == 1])] = -np.inf
        kept.edits[seat].copy_(staged, non_blocking=True)
