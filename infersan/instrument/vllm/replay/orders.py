"""What an engine core tells its workers in one step of a replay."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from infersan.events import BlockId, RequestId, Tables
from infersan.events.replay import Replay
from infersan.instrument.replay import orders


@dataclass
class Subject(orders.Subject):
    prompt: list[int] | None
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
        return cls(tokens, request.num_prompt_tokens, admitted, prompt, adapter, media, embeddings)

    @property
    def is_text(self) -> bool:
        return not (self.media or self.embeddings)

    @property
    def adapter_folder(self) -> str:
        return str(self.adapter.path) if self.adapter else ""

    def spans(self) -> Iterator[range]:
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
