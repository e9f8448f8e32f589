"""Marks the cache salt as such in the block hash."""

from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="salt-tag",
    defect="A cache salt hashes like an adapter of that name, so each hits the other's first block",
    cost="One more hash key for the first block of a salted prompt",
    cures=(("kv.identity", "a salt that names an adapter"),),
)


def present() -> bool:
    tokens = [1] * (BLOCK + 1)
    with probing.scheduler() as scheduler:
        adapter = LoRARequest("name", 1, "path")
        probing.add(scheduler, "adapted", tokens, lora_request=adapter)
        scheduler.schedule()
        salted = probing.request("salted", tokens, cache_salt="name")
        if probing.cached_tokens(scheduler, salted):
            return True
        probing.add(scheduler, "same", tokens, cache_salt="name")
        scheduler.schedule()
        probing.require(
            probing.cached_tokens(scheduler, salted), "got no hit even with the same salt"
        )
        return False


def hooks() -> list[Hook]:
    return [Hook(kv_cache_utils, "generate_block_hash_extra_keys", after=_tag)]


def _tag(result: tuple[Any, int], request: Any, start: int, *_: Any, **__: Any) -> Any:
    keys, next_media = result
    if start or not request.cache_salt:
        return None
    interventions.count_once(FIX)
    return (*keys, ("cache_salt", request.cache_salt)), next_media
