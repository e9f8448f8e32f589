"""Carries out the refusals and changes of `infersan.fixes.vllm.invariance_policy`."""

import logging
import weakref
from typing import Any

from vllm.config import CUDAGraphMode, VllmConfig

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook, Refusal, with_stand_in
from infersan.fixes.vllm import invariance_policy
from infersan.fixes.vllm.compat import v1_dispatch
from infersan.fixes.vllm.support.probing import Blank
from infersan.patches import Call, Patch, around

FIX = Fix(
    name="batch-invariance",
    defect="Under batch invariance, neighbours still choose micro-batching and the drafter's "
    "graphs",
    cost="Under batch invariance, a server that could micro-batch does not start, and a drafter "
    "with piecewise graphs runs without graphs, which is slower",
    cures=(("graph.invariance", "micro-batching and a drafter's graphs"),),
)
_V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_log = logging.getLogger("vllm.infersan")


class _Config(Blank):
    """Stands in for `VllmConfig`, which needs a model. Its ranks split a step of 32 decodes."""

    def __post_init__(self) -> None:
        thresholds = {"dbo_decode_token_threshold": 32, "dbo_prefill_token_threshold": 32}
        self.parallel_config = Blank(use_ubatching=True, data_parallel_size=2, **thresholds)
        self.scheduler_config = Blank(max_num_seqs=32, max_num_batched_tokens=32)
        self.model_config = Blank(is_moe=True, max_model_len=32)


class _Drafter:
    def __init__(self) -> None:
        self.manager = Blank()

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        self.manager.cudagraph_mode = cudagraph_mode

    initialize_cudagraph_keys = init_cudagraph_manager


class _Runner:
    """Stands in for both runners, each of which has its own name for the drafter."""

    def __init__(self) -> None:
        self.drafter, self.speculator = _Drafter(), _Drafter()


def present() -> bool:
    """Whether the size of a batch decides its split, and yet such a server starts, or its drafter
    keeps piecewise graphs."""
    if not invariance_policy.is_on():
        return False
    from vllm.v1.worker.ubatch_utils import check_ubatch_thresholds

    config, is_refused = _Config(), False
    try:
        config.__post_init__()
    except Refusal:
        is_refused = True
    if len({check_ubatch_thresholds(config.parallel_config, size, True) for size in (1, 32)}) == 1:
        return False
    runner = _Runner()
    runner.drafter.initialize_cudagraph_keys(CUDAGraphMode.PIECEWISE)
    runner.speculator.init_cudagraph_manager(CUDAGraphMode.PIECEWISE)
    return not is_refused or _has_piecewise(runner.drafter) or _has_piecewise(runner.speculator)


def why_absent() -> str:
    is_on = invariance_policy.is_on()
    return "" if is_on else "the defect is absent while VLLM_BATCH_INVARIANT is off"


def hooks() -> list[Hook]:
    return [
        *with_stand_in(_Config, Hook(VllmConfig, "__post_init__", after=_refuse)),
        *with_stand_in(_Runner, Hook(v1_dispatch.RUNNER, "__init__", after=_ground_v1)),
        *with_stand_in(_Runner, Hook(_V2, "__init__", after=_ground_v2)),
    ]


def _refuse(_result: None, config: Any, *_: Any, **__: Any) -> None:
    for verdict in invariance_policy.micro_batching(config) if invariance_policy.is_on() else ():
        raise Refusal(f"infersan: batch invariance: {verdict.told(True)}")


def _ground_v1(_result: None, runner: Any, *_: Any, **__: Any) -> None:
    # A V1 drafter has piecewise graphs or none. Those that lack the method have no dispatcher.
    drafter, name = getattr(runner, "drafter", None), "initialize_cudagraph_keys"

    def initialise(call: Call, cudagraph_mode: Any) -> None:
        call(CUDAGraphMode.NONE)
        interventions.count(FIX, when=lambda: cudagraph_mode.mixed_mode() != CUDAGraphMode.NONE)

    if invariance_policy.is_on() and hasattr(drafter, name):
        Patch(drafter, name, around(initialise))


def _ground_v2(_result: None, runner: Any, *_: Any, **__: Any) -> None:
    drafter, name = runner.speculator, "init_cudagraph_manager"
    if drafter is None or not invariance_policy.is_on():
        return
    if not hasattr(drafter, name):
        _warn(drafter)
        return
    # On the instance, since each kind of drafter overrides the method. It must not keep it alive.
    reference = weakref.ref(drafter)

    def initialise(call: Call, cudagraph_mode: Any) -> None:
        # Only the drafter knows what it makes of the mode. Nothing is captured until later.
        call(cudagraph_mode)
        if _has_piecewise(reference()):
            call(CUDAGraphMode.NONE)
            interventions.count(FIX)
        if _has_piecewise(reference()):
            _warn(reference())

    Patch(drafter, name, around(initialise))


def _has_piecewise(drafter: Any) -> bool:
    modes = (
        getattr(manager, "cudagraph_mode", None)
        for name, manager in vars(drafter).items()
        if name.endswith("manager")
    )
    return any(isinstance(m, CUDAGraphMode) and m.has_piecewise_cudagraphs() for m in modes)


def _warn(drafter: Any) -> None:
    verdict = invariance_policy.unreachable_drafter(type(drafter).__name__)
    _log.warning("infersan: batch invariance: %s", verdict.message)
