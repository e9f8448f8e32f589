"""Lets only decodes replay a decode graph. The V1 runner goes by the shape of the batch alone.

The V2 runner and its drafters ask whether a row is prefilling, and V1's drafters have no decode
graphs, so neither has the defect.
"""

import functools
from typing import Any

import numpy as np
from vllm.config import CUDAGraphMode

from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import excerpts, v1_dispatch, v1_step
from infersan.fixes.vllm.support.probing import Blank

_DRAFTS = 3


class _Asked(Exception):
    """Stops the runner once it has said which class of graph it wants."""


def present() -> bool:
    if not v1_step.exists():
        return False
    runner = _runner()
    if not _takes_for_decodes(runner, computed=9):
        raise RuntimeError("the probe's true decodes took no decode graph")
    return _takes_for_decodes(runner, computed=0)


def hooks() -> list[Hook]:
    runner = v1_dispatch.RUNNER
    owners = [runner] if excerpts.imported(runner) else [runner, _excerpt()]
    return [v1_dispatch.no_decode_graph(_has_prefill, owner) for owner in owners]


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


def _takes_for_decodes(cls: Any, computed: int) -> bool:
    """A verify step's row, beside one as long whose prompt has that length too."""

    def dispatch(*_: Any, uniform_decode: bool = False, **__: Any) -> None:
        raise _Asked(uniform_decode)

    length = 1 + _DRAFTS
    runner: Any = object.__new__(type("Probe", (cls,), {"__getattr__": Blank.__getattr__}))
    runner.model_config, runner.kv_cache_config = Blank(), Blank()
    runner.uniform_decode_query_len, runner.cudagraph_dispatcher = length, Blank(dispatch=dispatch)
    runner._pad_for_sequence_parallelism = lambda tokens: tokens
    runner.input_batch = Blank(
        num_reqs=2,
        num_computed_tokens_cpu=np.array([9, computed]),
        num_prompt_tokens=np.array([length, length]),
        spec_token_ids=[[1] * _DRAFTS, [1] * _DRAFTS if computed else []],
        lora_id_to_lora_request={},
    )
    try:
        getattr(runner, v1_dispatch.DECIDE)(2 * length, 2, np.full(2, length), length, False)
    except _Asked as asked:
        return bool(asked.args[0])
    finally:
        v1_dispatch.forget()
    raise RuntimeError("the runner asked for no graph")


def _runner() -> Any:
    return excerpts.imported(v1_dispatch.RUNNER) or _excerpt()


@functools.cache
def _excerpt() -> Any:
    scope = {"CUDAGraphMode": CUDAGraphMode, "np": np}
    return excerpts.excerpt(v1_dispatch.RUNNER, ["_is_uniform_decode", v1_dispatch.DECIDE], scope)
