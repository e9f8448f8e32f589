"""Defects of CUDA graphs."""

from typing import Any

from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.gpu import device, graphs
from lab.gpu.cases import SPECULATION
from lab.scenarios.defects import prompt
from lab.scenarios.recurrent_state import DRAFTS
from lab.scorecard.case import Case, Seen, struck
from lab.scorecard.on_gpu.engine import expected, served, start

_RUNNER = "vllm.v1.worker.gpu.model_runner"
_VICTIM = [Job("victim", prompt(1, 70), 12)]


def short_prompt(defective: bool) -> Seen:
    jobs = [Job("victim", prompt(0, 1 + DRAFTS), 8)]
    right = expected("hybrid", jobs)
    llm = start("hybrid", max_num_seqs=4, **SPECULATION)
    driver.run(llm, [Job(f"earlier-{n}", prompt(n + 1, 20), 4) for n in range(4)])
    if defective:

        @patch(f"{_RUNNER}:get_uniform_decode_token_count")
        def _(count: Any, _: Any, args: Any, kwargs: Any) -> Any:
            by_shape = count(*args[:3], True)
            if by_shape != count(*args, **kwargs):
                struck()
            return by_shape

    return served(llm, jobs, right)


def frozen_branch(defective: bool) -> Seen:
    right = expected("llama", _VICTIM)
    if defective:
        graphs.add_shortcut()
    llm = start("llama")
    struck()
    return served(llm, _VICTIM, right)


def grown_workspace(defective: bool) -> Seen:
    from vllm.v1.worker.workspace import current_workspace_manager

    jobs = [Job(f"victim-{n}", prompt(n, 40 + 30 * n), 24, wait=3) for n in range(6)]
    right = expected("moe", jobs)
    # It needs CUTLASS, which a bare wheel lacks, for a kernel that float32 inputs never reach.
    gate = "vllm.model_executor.layers.fused_moe.router.gate_linear:GateLinear"
    patch(f"{gate}._register_sm90_bf16x3_warmup")(lambda *_: None)
    if defective:
        patch(f"{_RUNNER}:lock_workspace")(lambda *_: None)

        @patch(f"{_RUNNER}:GPUModelRunner.capture_model")
        def _(capture: Any, _: Any, args: Any, kwargs: Any) -> Any:
            current_workspace_manager()._current_workspaces[0] = None  # no warm-up has sized it
            return capture(*args, **kwargs)

    llm = start("moe", moe_backend="triton")
    struck()
    return served(llm, jobs, right)


def reloaded_weights(defective: bool) -> Seen:
    right = expected("llama", _VICTIM)
    device.keep_tokens_in_vocabulary()  # the freed memory may come to hold a NaN
    llm = start("llama")
    driver.run(llm, [Job("before", prompt(2, 20), 4)])
    if defective:
        reload = "vllm.model_executor.model_loader.reload.layerwise"
        patch(f"{reload}:_copy_and_restore_kernel_tensors")(lambda *_: struck())
    llm.collective_rpc("reload_weights")
    return served(llm, _VICTIM, right)


CASES = [
    Case(24, "gpu", "Decodes are told by shape; a prompt of 1 + drafts tokens", short_prompt),
    Case(
        26,
        "gpu",
        "A shortcut for short contexts is captured; `INFERSAN_DEEP=1`",
        frozen_branch,
        stand_in="Triton attention for DeepSeek-V4's indexer",
        env={"INFERSAN_DEEP": "1"},
    ),
    Case(
        27,
        "gpu",
        "The workspace is not sized or locked; experts then grow it",
        grown_workspace,
        env={"TRITON_F32_DEFAULT": "ieee"},  # two of the oracle's logits may be too close for TF32
        note="The graphs use freed memory, which changes a token only once a live tensor has it.",
    ),
    Case(28, "gpu", "`reload_weights` does not copy into the old tensors", reloaded_weights),
]
