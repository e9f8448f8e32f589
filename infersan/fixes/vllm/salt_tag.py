"""Marks the cache salt as such in the block hash.

vLLM 0.30 puts an adapter's name and a salt into one tuple as bare strings, so a request salted
with an adapter's name hashes its first block like a request for that adapter.
"""

from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils

from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK


def present() -> bool:
    tokens = [1] * (BLOCK + 1)
    with probing.scheduler() as scheduler:
        adapter = LoRARequest("name", 1, "path")
        scheduler.add_request(probing.request("adapted", tokens, lora_request=adapter))
        scheduler.schedule()
        salted = probing.request("salted", tokens, cache_salt="name")
        if probing.cached_tokens(scheduler, salted):
            return True
        scheduler.add_request(probing.request("twin", tokens, cache_salt="name"))
        scheduler.schedule()
        if not probing.cached_tokens(scheduler, salted):
            raise RuntimeError("the probe got no hit even with the same salt")
        return False


def hooks() -> list[Hook]:
    return [Hook(kv_cache_utils, "generate_block_hash_extra_keys", after=_tag)]


def _tag(result: tuple[Any, int], request: Any, start: int, *_: Any, **__: Any) -> Any:
    keys, next_media = result
    if start or not request.cache_salt:
        return None
    return (*keys, ("cache_salt", request.cache_salt)), next_media
