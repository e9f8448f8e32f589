"""The model runners' part of `fresh-request-prefill`: the order of rows and the choice of graph.

A row is fresh when its request has no computed tokens.
"""

from typing import Any

import numpy as np

from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import v1_dispatch

_V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"


def hooks() -> list[Hook]:
    return [
        Hook(v1_dispatch.RUNNER, "_may_reorder_batch", after=_order_v1),
        v1_dispatch.no_decode_graph(_has_fresh_state),
        Hook(_V2, "gather_batch_req_state", after=_order_and_dispatch_v2),
    ]


def _order_v1(_result: None, runner: Any, *_: Any, **__: Any) -> None:
    batch = runner.input_batch
    computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
    if computed.all() or not runner.kv_cache_config.has_mamba_layers:
        return
    for place, row in enumerate(np.flatnonzero(computed).tolist()):
        if place != row:
            batch.swap_states(place, row)


def _has_fresh_state(runner: Any, _scheduled: Any) -> bool:
    batch = runner.input_batch
    computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
    return not computed.all() and bool(runner.kv_cache_config.has_mamba_layers)


def _order_and_dispatch_v2(result: Any, runner: Any, output: Any, *_: Any, **__: Any) -> Any:
    v1_dispatch.forget()
    batch, uniform_length = result
    if batch is None or not batch.has_prefill or not runner.kv_cache_config.has_mamba_layers:
        return None
    fresh = batch.is_prefilling_np & (batch.num_computed_prefill_tokens_np == 0)
    # The last token of a prompt runs as a decode once there is state to start from.
    extend = batch.is_prefilling_np & (batch.num_scheduled_tokens > 1)
    ranks = np.where(fresh, 2, extend)
    if drafts := output.scheduled_spec_decode_tokens:
        # vLLM counts on rows with drafts leading the batch.
        ranks[[bool(drafts.get(request)) for request in batch.req_ids]] = 0
    if (np.diff(ranks) < 0).any():
        order = np.argsort(ranks, kind="stable")
        rows = {
            name: values[order]
            for name, values in batch._asdict().items()
            if isinstance(values, np.ndarray)
        }
        batch = batch._replace(req_ids=[batch.req_ids[row] for row in order], **rows)
    return batch, None if fresh.any() else uniform_length
