"""A request's per-row state in the form that both runners' readers report it."""

import zlib
from array import array
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infersan.events import Sampling, Tokens

_FLOATS = (
    "temperature",
    "top_p",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
_floats_of = attrgetter(*_FLOATS)
# The columns that the V2 runner copies whole, and the names of those copies.
SENT = {name: f"{name} on the device" for name in ("temperature", "top_p", "top_k", "min_p")}


class Admitted(NamedTuple):
    """What a new request is to be fed and how it samples, as far as that is known."""

    data: Any  # its `NewRequestData`
    tokens: Tokens | None  # its prompt, and after a preemption what was sampled since
    sampling: Sampling | None


def wanted(new: Any, prompt: Tokens | None, vocabulary: int) -> dict[str, object]:
    """What a worker should hold for the `NewRequestData` `new`."""
    state: dict[str, object] = {"adapter": new.lora_request.lora_int_id if new.lora_request else 0}
    if prompt is not None and new.prompt_embeds is None:
        state["prompt"] = zlib.crc32(prompt)
    params = new.sampling_params
    if params is None:
        return state
    state.update(zip(_FLOATS, array("f", _floats_of(params)), strict=True))  # as the runner rounds
    state["top_k"] = params.top_k if 0 < params.top_k < vocabulary else vocabulary
    for name, sent in SENT.items():
        state[sent] = state[name]
    if params.temperature:
        state["seed"] = None if params.seed is None else params.seed % 2**64
    allowed = params.allowed_token_ids or ()
    state["allowed tokens"] = sorted(set(allowed))
    state["number of allowed tokens"] = len(allowed)
    state["number of logit biases"] = len(params.logit_bias or ())
    state["number of bad words"] = len(params.bad_words_token_ids or ())
    return state


def scales_drafts(config: Any) -> bool:
    """From 0.36 a drafter may sample at a temperature of its own."""
    return getattr(config.speculative_config, "draft_temperature_scale", None) not in (None, 1)


class Columns:
    """Host arrays with one entry a slot, and which slots changed since the last look."""

    def __init__(self, columns: dict[str, NDArray[Any]]) -> None:
        self._columns = columns
        self._seen = [column.tobytes() for column in columns.values()]
        self._whole = [column.data for column in columns.values()]
        self._used: list[int] = []
        self._spans: list[memoryview] = []  # of each column, from the first used slot to the last
        self._spanned = b""

    def changed(self, used: list[int]) -> list[int]:
        """A change to a slot that is not among `used` may be told later, by the time it is."""
        if used != self._used:
            span = slice(min(used, default=0), max(used, default=0) + 1)
            self._used, self._spans = used, [column[span] for column in self._whole]
        elif b"".join(self._spans) == self._spanned:
            return []
        self._spanned = b"".join(self._spans)
        slots: list[int] = []
        for index, column in enumerate(self._columns.values()):
            if (now := column.tobytes()) != (before := self._seen[index]):
                slots += (np.frombuffer(before, column.dtype) != column).nonzero()[0].tolist()
                self._seen[index] = now
        return slots

    def at(self, slot: int) -> dict[str, Any]:
        return {name: column.item(slot) for name, column in self._columns.items()}
