"""Defects in the handling of images."""

from typing import Any

from lab.faults import fired, patch


def unhashed_media() -> None:
    """A block's hash leaves out the images that the block holds."""

    @patch("vllm.v1.core.kv_cache_utils:_gen_mm_extra_hash_keys")
    def _(keys_of: Any, _: Any, args: Any, kwargs: Any) -> Any:
        keys, next_item = keys_of(*args, **kwargs)
        fired["unhashed_media"] += len(keys)
        return [], next_item
