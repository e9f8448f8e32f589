"""What a request is made of, taken as the client sent it."""

import itertools
import zlib
from array import array
from typing import Any, NamedTuple, cast

from infersan.events import Adapter, Origin, Sampling, Tokens
from infersan.events.transfers import Inputs
from infersan.ids import shorten
from infersan.instrument.sampling import summary

_ATTRIBUTE = "_infersan"
_serials = itertools.count(1)
_LONGEST_TRACEPARENT = 128  # 55 characters today; a later version may append fields


class Entry(NamedTuple):
    """A request's latest admission to the batch."""

    step: int
    tokens: int
    cached: int  # of those, the ones that were taken as computed
    loaded: int  # and of these, the ones that a connector gave


class Arrival:
    """Made from an `EngineCoreRequest` on the input thread, before the engine has touched it.

    A scheduler that is driven directly has only its `Request`, which has the same fields.
    """

    __slots__ = ("embeddings", "entry", "origin", "sampling")

    def __init__(self, request: Any) -> None:
        lora = request.lora_request
        self.origin = Origin(
            name=shorten(getattr(request, "external_req_id", None) or request.request_id),
            salt=shorten(request.cache_salt) if request.cache_salt else None,
            adapter=Adapter(lora.lora_int_id, shorten(lora.lora_name)) if lora else None,
            mixes_embeddings=request.prompt_is_token_ids is not None,
            continues=bool(request.resumable),
            serial=next(_serials),
            arrived=int(request.arrival_time * 1e9),
            settings=summary(request.sampling_params, lora and lora.lora_name, request.cache_salt),
        )
        if headers := getattr(request, "trace_headers", None):
            self.origin.traceparent = str(headers.get("traceparent", ""))[:_LONGEST_TRACEPARENT]
        self.entry: Entry | None = None
        self.sampling = sampling_of(request)
        self.embeddings = _embedding_digests(request) if request.prompt_embeds is not None else {}

    def tokens(self, request: Any) -> Tokens:
        """The request's tokens so far, with a digest wherever the model gets other input."""
        if not (self.embeddings or request.mm_features):
            return cast(Tokens, request._all_token_ids)  # it is faster to encode than to convert
        tokens = array("i", request._all_token_ids)
        for position, digest in self.embeddings.items():
            if position < len(tokens):  # a connector may cut off the prompt's end
                tokens[position] = digest
        for item in request.mm_features:
            # Marking an item's first position sets apart every prefix that reaches it.
            place = item.mm_position
            if place.offset < len(tokens):
                mark = f"{item.identifier}/{tokens[place.offset]}"
                tokens[place.offset] = _digest(mark.encode(errors="replace"))
        return tokens


def sampling_of(request: Any) -> Sampling | None:
    """None for a request that samples nothing, or is told its tokens."""
    asked = request.sampling_params
    if asked is None or getattr(asked, "trace_decode_token_ids", None):
        return None
    penalties = asked.repetition_penalty, asked.frequency_penalty, asked.presence_penalty
    return Sampling(
        *(asked.temperature, asked.top_k, asked.top_p, asked.min_p, penalties),
        has_grammar=asked.structured_outputs is not None,
        bias=dict(asked.logit_bias or ()),
        allowed=[*(asked.allowed_token_ids or ())],
        bad_words=[[*word] for word in asked.bad_words_token_ids or () if word],
        min_tokens=asked.min_tokens,
        stops=[*asked.all_stop_token_ids] if asked.min_tokens else [],
        budget=asked.thinking_token_budget,
    )


def remember(preprocessed: tuple[Any, int], arrival: Arrival) -> None:
    setattr(preprocessed[0], _ATTRIBUTE, arrival)


def arrival_of(request: Any) -> Arrival:
    arrival: Arrival | None = getattr(request, _ATTRIBUTE, None)
    if arrival is None:
        arrival = Arrival(request)
        setattr(request, _ATTRIBUTE, arrival)
    return arrival


def inputs_of(request: Any, config: Any) -> Inputs:
    """For comparing with another server's request."""
    arrival = arrival_of(request)
    inputs = Inputs(arrival.origin, array("i", request._all_token_ids))
    # The name of a media item depends on the model's path, and without a prefix cache vLLM may
    # make it up from the request's id.
    if request.mm_features and config.cache_config.enable_prefix_caching:
        inputs.media = str(zlib.crc32(config.model_config.model.encode()))
    if inputs.media or (arrival.embeddings and not request.mm_features):
        inputs.marked = arrival.tokens(request)
    return inputs


def host_bytes(tensor: Any) -> Any:
    """A host tensor of any dtype as a numpy array of bytes."""
    import torch

    return tensor.detach().contiguous().view(torch.uint8).numpy()


def _embedding_digests(request: Any) -> dict[int, int]:
    is_token = request.prompt_is_token_ids
    return {
        position: _digest(row)
        for position, row in enumerate(host_bytes(request.prompt_embeds))
        if is_token is None or not is_token[position]
    }


def _digest(data: Any) -> int:
    """Negative, so that it equals no token."""
    return -1 - (zlib.crc32(data) >> 1)
