"""What an engine core tells its workers in one step of a replay, and what each answers."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from infersan.events import BlockId, RequestId, Tables
from infersan.events.replay import FirstNaN, Readings, Replay

RULES = ["model.replay", "model.reference"]
RECORDED_TOKENS = 64  # of a request
MOST_AUDITS = 8  # that are open at a time


@dataclass
class Subject:
    """The input of a request, as far as it had come when its recording ended."""

    tokens: list[int]
    prompt: list[int] | None
    prompt_end: int
    admitted: int  # the step
    adapter: Any
    media: list[Any]
    embeddings: dict[str, Any]  # fields of vLLM's `NewRequestData`

    @classmethod
    def of(cls, request: Any, admitted: int) -> "Subject":
        if adapter := copy.copy(request.lora_request):
            adapter.load_inplace = False  # or it would be read from its files again
        media = [copy.copy(item) for item in request.mm_features or ()]
        for number, item in enumerate(media):  # so as to miss the encoder's cache
            item.identifier = f"infersan replay {number}"
        fields = ("prompt_embeds", "prompt_is_token_ids")
        embeddings = {name: its for name in fields if (its := getattr(request, name)) is not None}
        tokens, prompt = [*request._all_token_ids], request.prompt_token_ids
        return cls(tokens, prompt, request.num_prompt_tokens, admitted, adapter, media, embeddings)

    def spans(self) -> Iterator[range]:
        """Of its media."""
        for item in self.media:
            yield range(item.mm_position.offset, item.mm_position.offset + item.mm_position.length)


@dataclass
class Chunk:
    replay: Replay
    start: int
    end: int
    tables: Tables
    blocks: list[BlockId]  # those of the tables that it may write
    subject: Subject | None  # with the first
    finished: list[RequestId]  # whose slots the next step would free

    @property
    def is_decode(self) -> bool:
        return self.replay.way in ("decode", "graph") and self.start >= self.replay.start


@dataclass
class Answer:
    refusal: str = ""  # all ranks refuse alike
    is_broken: bool = False
    seconds: float = 0.0
    readings: Readings | None = None  # from one rank of the last stage
    modules: dict[str, Any] = field(default_factory=dict)  # from one rank of each stage
    widths: dict[str, int] = field(default_factory=dict)
    nan: FirstNaN | None = None
    is_finite: bool = True


@dataclass
class Recording:
    readings: Readings | None
    paths: list[str]
    seconds: float  # that it took from the customers' steps


NO_SLOT = "no free slot"
