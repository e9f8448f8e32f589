"""The V1 runner's part of `fresh-request-prefill`: the order of rows and the choice of graph.

A row is fresh when its request has no computed tokens.
"""

from functools import partial
from typing import Any

import numpy as np

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat import v1_dispatch


def hooks(fix: Fix) -> list[Hook]:
    return [
        Hook(v1_dispatch.RUNNER, "_may_reorder_batch", after=partial(_order, fix)),
        v1_dispatch.no_decode_graph(fix, _has_fresh_state),
    ]


def _order(fix: Fix, _result: None, runner: Any, *_: Any, **__: Any) -> None:
    batch = runner.input_batch
    computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
    if computed.all() or not runner.kv_cache_config.has_mamba_layers:
        return
    begun = np.flatnonzero(computed).tolist()
    if begun and begun[-1] >= len(begun):
        interventions.count(fix)
    for place, row in enumerate(begun):
        if place != row:
            batch.swap_states(place, row)


def _has_fresh_state(runner: Any, _scheduled: Any) -> bool:
    batch = runner.input_batch
    computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
    return not computed.all() and bool(runner.kv_cache_config.has_mamba_layers)
