"""Reads the copies that a runner makes of recurrent state between the columns of a request's table.

One brings a state to the column that a step runs in, before the step's metadata is built. Another
saves the state at a block's end that accepted drafts have crossed, after the step has sampled.
The hooks are on vLLM's module, since the object that launches both has slots.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from infersan.events import Acceptance, Prepared, RequestId, StateCopy
from infersan.instrument.hooks import Guard
from infersan.instrument.vllm import table
from infersan.patches import Call, around

_CONTEXT = "MambaSpecDecodeGPUContext"
_Copies = tuple[dict[RequestId, StateCopy], dict[RequestId, Acceptance] | None]
# Of the runner that was last given a step: a process runs one model at a time.
_running: Callable[[], "CopyReader | None"] = lambda: None  # noqa: E731


class _Rows(NamedTuple):
    requests: list[RequestId]
    slots: list[int]


class _Launch(NamedTuple):
    rows: int
    by_slot: bool  # or by row
    arrays: Any  # the three that its kernel goes by, on their way to the host


def is_followed(runner: Any) -> bool:
    """Whether this runner makes its copies through the functions that are hooked."""
    from vllm.v1.worker import mamba_utils

    context = getattr(mamba_utils, _CONTEXT, None)
    if not (
        hasattr(context, "run_fused_precopy") and hasattr(context, "run_fused_postprocess_align")
    ):
        return False
    if hasattr(runner, "mamba_state_idx"):  # the V1 runner
        return hasattr(mamba_utils, "collect_mamba_copy_meta")
    owners = (cls for cls in type(runner.model_state).__mro__ if "preprocess_state" in vars(cls))
    return next(owners, object).__name__ == "MambaHybridModelState"


class CopyReader:
    def __init__(self, runner: Any, guard: Guard) -> None:
        self.guard = guard
        self._reference = weakref.ref(self)
        # The V1 runner saves by another kernel, and a pipeline several steps later.
        stages = runner.vllm_config.parallel_config.pipeline_parallel_size
        self._sees_saves = stages == 1 and not hasattr(runner, "mamba_state_idx")
        self._has_drafts = False
        self._verified: _Rows | None = None  # of the last step that had tokens, if it had drafts
        self._moving: _Launch | None = None
        self._saving: _Launch | None = None
        self._listed: dict[RequestId, StateCopy] = {}
        self._made: dict[RequestId, StateCopy] = {}
        _install()

    def before_step(self, has_drafts: bool) -> None:
        global _running
        _running, self._has_drafts = self._reference, has_drafts
        self._moving, self._listed, self._made = None, {}, {}

    def take(self, batch: Prepared) -> Callable[[], _Copies]:
        """Call when the metadata is built. Call the result once the device has got that far."""
        rows = _Rows([*batch.requests], [*batch.slots])
        moving, made, saving, verified = self._moving, {**self._made}, self._saving, self._verified
        self._saving, self._verified = None, rows if self._has_drafts and self._sees_saves else None

        def read() -> _Copies:
            copies = _by_request(moving, rows) if moving else made
            moved = {request: its for request, its in copies.items() if 0 <= its[0] != its[2]}
            return moved, _by_request(saving, verified) if verified else None

        return read

    def moving(
        self,
        _context: Any,
        num_reqs: int,
        state_idx_gpu: Any,
        src_col_gpu: Any,
        token_bias_gpu: Any,
        idx_mapping: Any,
    ) -> None:
        self._moving = _launch(num_reqs, idx_mapping, src_col_gpu, token_bias_gpu, state_idx_gpu)

    def saving(
        self,
        _context: Any,
        num_reqs: int,
        num_accepted_tokens_gpu: Any,
        state_idx_gpu: Any,
        new_num_computed_tokens_gpu: Any,
        idx_mapping: Any,
    ) -> None:
        if self._verified and self._saving is None:
            told = state_idx_gpu, num_accepted_tokens_gpu, new_num_computed_tokens_gpu
            self._saving = _launch(num_reqs, idx_mapping, *told)

    def listed(self, *args: Any, **kwargs: Any) -> None:
        """Without speculation, the V1 runner lists its copies on the host."""
        from vllm.v1.worker.mamba_utils import collect_mamba_copy_meta as collect

        given = inspect.signature(collect).bind(*args, **kwargs).arguments
        copy = given["src_block_idx"], given["accept_token_bias"], given["dest_block_idx"]
        self._listed[given["req_state"].req_id] = copy

    def launched(self, *_: Any, **__: Any) -> None:
        self._made |= self._listed


def _launch(rows: int, idx_mapping: Any, *arrays: Any) -> _Launch:
    import torch

    return _Launch(rows, idx_mapping is not None, torch.stack(arrays).to("cpu", non_blocking=True))


def _by_request(launch: _Launch | None, rows: _Rows) -> dict[RequestId, tuple[int, int, int]]:
    if launch is None:
        return {}
    first, second, third = launch.arrays.tolist()
    entries = (rows.slots if launch.by_slot else range(len(rows.slots)))[: launch.rows]
    pairs = zip(rows.requests, entries, strict=False)
    return {request: (first[at], second[at], third[at]) for request, at in pairs}


@functools.cache
def _install() -> None:
    from vllm.v1.worker import mamba_utils

    table.STATE_COPIES.patch(
        getattr(mamba_utils, _CONTEXT),
        run_fused_precopy=around(_tell, CopyReader.moving),
        run_fused_postprocess_align=around(_tell, CopyReader.saving),
    )
    table.V1_STATE_COPIES.patch(
        mamba_utils,
        collect_mamba_copy_meta=around(_tell, CopyReader.listed),
        do_mamba_copy_block=around(_tell, CopyReader.launched),
    )


def _tell(observer: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if reader := _running():
        reader.guard(functools.partial(observer, reader, *args, **kwargs))
    return call(*args, **kwargs)
