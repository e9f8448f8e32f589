"""Embeddings that a client sends may not be finite. The NaN that follows is no fault of the server,
but it must not reach another request."""

import os
from collections.abc import Iterator
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import table
from infersan.instrument.vllm.scheduler.containment import SchedulerActions
from infersan.instrument.vllm.scheduler.requests import arrival_of
from infersan.patches import Call, around
from infersan.settings import Mode

RULE = "device.finite"
_FLAW = "_infersan_not_finite"
_ALWAYS_NAMED = 8  # and after these the 16th, the 32nd and so on


def inspect(core: Any, preprocessed: tuple[Any, int]) -> None:
    """On the input thread, once the engine has filled in the media that it had cached."""
    request = preprocessed[0]
    if request.prompt_embeds is not None or request.mm_features:
        dtype = core.vllm_config.model_config.dtype
        setattr(request, _FLAW, next(_flaws(request, dtype), ""))


def _flaws(request: Any, dtype: Any) -> Iterator[str]:
    if request.prompt_embeds is not None:
        is_token = request.prompt_is_token_ids
        for position in _bad_rows(request.prompt_embeds, dtype):
            if is_token is None or position >= len(is_token) or not is_token[position]:
                yield f"prompt_embeds at position {position}"
    for item in request.mm_features:
        for key, field in (item.data or {}).items():
            # An image is decoded from integers, but a sound file may hold floats.
            if ("embed" in key or item.modality == "audio") and _bad_rows(field.data, dtype):
                yield f"{key} at position {item.mm_position.offset}"


def _bad_rows(data: Any, dtype: Any) -> list[int]:
    """Those that hold a NaN or an infinity once they are cast to `dtype`."""
    import torch

    if isinstance(data, list | tuple):
        return [row for row, part in enumerate(data) if _bad_rows(part, dtype)]
    if not (isinstance(data, torch.Tensor) and data.is_cpu and data.is_floating_point()):
        return []
    if not data.numel() or data.layout != torch.strided:
        return []
    rows = torch.atleast_2d(data.float() if data.element_size() == 1 else data).flatten(1)
    extremes = torch.stack([rows.amin(1), rows.amax(1)]).to(dtype)  # both pass a NaN on
    return list(extremes.isfinite().all(0).logical_not().nonzero().flatten().tolist())


class ClientInputs:
    """Under `contain` such a request is refused. Otherwise it runs, in blocks of its own."""

    def __init__(self, recorder: Recorder, scheduler: Any, actions: SchedulerActions) -> None:
        self._recorder = recorder
        self._actions = actions
        self._seen = 0
        self._guard = Guard(recorder, "the hook on clients' embeddings", [RULE])
        if RULE not in recorder.settings.skip:
            table.ARRIVALS.patch(scheduler, add_request=around(self._on_add))

    def _on_add(self, call: Call, /, request: Any, *args: Any, **kwargs: Any) -> Any:
        if flaw := getattr(request, _FLAW, ""):
            self._guard(_hide_from_cache, request)
        result = call(request, *args, **kwargs)
        if flaw:
            self._guard(self._set_apart, request, flaw)
        return result

    def _set_apart(self, request: Any, flaw: str) -> None:
        if self._recorder.settings.mode is Mode.CONTAIN:
            message = f"This request's {flaw} hold NaN or infinity in the model's dtype."
            self._actions.refuse(request.request_id, message)
            outcome = "it was refused"
        else:
            self._actions.scrubber.follow(request)
            outcome = "its blocks are zeroed after use"
        self._recorder.add("inputs/not-finite")
        self._seen = seen = self._seen + 1
        if seen <= _ALWAYS_NAMED or seen.bit_count() == 1:
            name = arrival_of(request).origin.name
            said = f'the client of request "{name}" sent NaN or infinity in its {flaw}; {outcome}'
            self._recorder.not_covered([RULE], f"{said} ({seen:,} so far)")


def _hide_from_cache(request: Any) -> None:
    """A kernel that masks by multiplying carries a NaN back to the earlier positions of a chunk,
    so even the blocks before it must not be found by others."""
    request.block_hashes[:] = [os.urandom(len(digest)) for digest in request.block_hashes]
