"""The cases of `scripts/gpu` for `kv.content`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lab.faults.content import flip_bit, overwrite
from lab.gpu.catalog import ON_CPU
from lab.scenarios import content

_HALF = {} if ON_CPU else {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
# Each takes the engine's options.
CASES: dict[str, Callable[..., dict[str, Any]]] = {
    "block-overwritten": partial(content.while_running, overwrite),
    "block-bit-flipped": partial(content.while_running, flip_bit),
    "cached-block-overwritten": partial(content.while_cached, overwrite),
    "kv-never-stored": partial(content.never_stored, ""),
    "layer-never-stored": partial(content.never_stored, "layers.1.", reused=True),
    "damaged-offload": partial(
        content.damaged_in_store,
        "SimpleCPUOffloadConnector" if ON_CPU else "OffloadingConnector",
        on_cpu=ON_CPU,
    ),
    "healthy-same-bytes": partial(content.same_bytes, **_HALF),
}
