"""Lets only decodes replay a decode graph. The V1 runner goes by the shape of the batch alone.

The V2 runner and its drafters ask whether a row is prefilling, and V1's drafters have no decode
graphs, so neither has the defect.
"""

from typing import Any

import numpy as np
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from infersan.catalog import Fix
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat import v1_dispatch
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import Blank

FIX = Fix(
    name="phase-dispatch",
    defect="The V1 runner replays a decode graph for a prefill that has a decode batch's shape",
    cost="A few operations on host arrays a step; such a step runs piecewise or eagerly",
    after_import=("vllm.v1.worker.gpu_model_runner",),
    cures=(("graph.batch", "a prefill in a decode graph"),),
)
_DRAFTS = 3


def present() -> bool:
    probing.require(_takes_for_decodes(computed=9), "got no decode graph for true decodes")
    return _takes_for_decodes(computed=0)


def hooks() -> list[Hook]:
    return [v1_dispatch.no_decode_graph(FIX, _has_prefill)]


def _has_prefill(runner: Any, scheduled: Any) -> bool:
    """Reads only what the scheduler sent to every rank."""
    batch, length = runner.input_batch, runner.uniform_decode_query_len
    if (scheduled != length).any():
        return False  # the shape says so already
    computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
    if length == 1:  # a chunk of one token runs as a decode, once it has a context
        return not computed.all()
    # A resumed request prefills past its prompt, and is known by its lack of drafts.
    drafts = min(map(len, batch.spec_token_ids[: batch.num_reqs]))
    return bool(drafts < length - 1 or (computed < batch.num_prompt_tokens[: batch.num_reqs]).any())


def _takes_for_decodes(computed: int) -> bool:
    """A verify step's row, beside one as long whose prompt has that length too."""

    def dispatch(*_: Any, uniform_decode: bool = False, **__: Any) -> None:
        raise probing.Answered(uniform_decode)

    length = 1 + _DRAFTS
    runner = probing.blank(GPUModelRunner, model_config=Blank(), kv_cache_config=Blank())
    runner.uniform_decode_query_len, runner.cudagraph_dispatcher = length, Blank(dispatch=dispatch)
    runner._pad_for_sequence_parallelism = lambda tokens: tokens
    runner.input_batch = Blank(
        num_reqs=2,
        num_computed_tokens_cpu=np.array([9, computed]),
        num_prompt_tokens=np.array([length, length]),
        spec_token_ids=[[1] * _DRAFTS, [1] * _DRAFTS if computed else []],
        lora_id_to_lora_request={},
    )
    shape = 2 * length, 2, np.full(2, length), length, False
    try:
        is_uniform = probing.answer_of(lambda: getattr(runner, v1_dispatch.DECIDE)(*shape))
    finally:
        v1_dispatch.forget()
    probing.require(isinstance(is_uniform, bool), "saw the runner ask for no graph")
    return bool(is_uniform)
