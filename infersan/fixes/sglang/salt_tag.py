"""Keeps the cache keys of requests for the base model apart from those for adapters."""

from array import array
from contextlib import suppress
from typing import Any

from sglang.srt.managers.req import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook

FIX = Fix(
    name="salt-tag",
    defect="An extra_key that ends with an adapter's id shares that adapter's cache entries",
    cost="A suffix on the extra_key of a request that has no adapter",
    engines=("sglang",),
)
_TAG = "|no-adapter"  # an adapter's id is hexadecimal, so it cannot end like this


def present() -> bool:
    return _key(lora_id="0" * 32) == _key(extra_key="0" * 32)


def hooks() -> list[Hook]:
    return [Hook(Req, "__init__", before=_tag)]


def _key(**fields: str) -> str:
    request = object.__new__(Req)
    with suppress(Exception):  # what follows the key may need the server's arguments
        Req.__init__(request, "probe", "", array("q", [1]), SamplingParams(), **fields)
    return str(request.extra_key)


def _tag(*_: Any, extra_key: Any = None, lora_id: Any = None, **__: Any) -> dict[str, Any] | None:
    if not extra_key or lora_id is not None:
        return None
    interventions.count_once(FIX)
    return {"extra_key": extra_key + _TAG}
