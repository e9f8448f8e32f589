"""Defects of device memory and of the copies to it."""

import importlib.util
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.gpu import device
from lab.scenarios.defects import prompt
from lab.scorecard.case import Case, Seen, folder, struck
from lab.scorecard.on_gpu.engine import expected, served, start

_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_DELAY = 40_000_000  # cycles: about 20 ms


def dirty_null_block(defective: bool) -> Seen:
    """A hit on a sliding window has the null block behind the window, in a tile with a real one.

    Only the kernel for more than eight new tokens has tiles that are wider than a block.
    """
    jobs = [Job("victim", prompt(0, 264), 8)]
    right = expected("sliding", jobs)
    device.keep_tokens_in_vocabulary()
    _mask_by_weight_alone()
    llm = start("sliding", block_size=16)
    driver.run(llm, [Job("first", jobs[0].prompt[:200], 1)])
    if defective:
        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        for cache in runner.kv_caches:
            cache.unflatten(0, (runner.kv_cache_config.num_blocks, -1))[0].fill_(torch.nan)
        struck()
    return served(llm, jobs, right)


def _mask_by_weight_alone() -> None:
    """As the report's kernel does. Triton compiles from a file, so the change goes into a copy."""
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.ops import triton_unified_attention as kernels

    source, line = Path(kernels.__file__).read_text(), "V = tl.where(sw_mask_v, V, 0.0)"
    assert source.count(line) == 1
    (path := folder() / "unmasked.py").write_text(source.replace(line, "V = V"))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    triton_attn.unified_attention = copy.unified_attention


def rewritten_staging(defective: bool) -> Seen:
    """Requests arrive in consecutive steps, so each step stages writes over the last one's."""
    from vllm.v1.worker.gpu import buffer_utils

    jobs = [Job(f"victim-{n}", prompt(n, 40), 8, wait=1) for n in range(4)]
    right = expected("llama", jobs)
    if defective:

        @patch(f"{buffer_utils.__name__}:UvaBufferPool._next_buf")
        def _(take: Any, pool: Any, args: Any, kwargs: Any) -> Any:
            pool.max_concurrency = 1
            return take(*args, **kwargs)

    llm = start("llama", async_scheduling=True)
    driver.run(llm, [Job(f"earlier-{n}", prompt(10 + n, 40), 4, wait=20) for n in range(2)])

    @patch(f"{_RUNNER}.add_requests")
    def _(add: Any, _: Any, args: Any, kwargs: Any) -> Any:
        torch.cuda._sleep(_DELAY)
        return add(*args, **kwargs)

    struck()
    return served(llm, jobs, right)


def discarded_buffers(defective: bool) -> Seen:
    jobs = [Job("victim", prompt(1, 70), 12)]
    right = expected("llama", jobs)
    if defective:

        @patch("vllm.device_allocator.cumem:CuMemAllocator.sleep")
        def _(sleep: Any, _: Any, args: Any, kwargs: Any) -> Any:
            struck()
            return sleep(tuple(tag for tag in args[0] if tag != "weights"))

    llm = start("llama", enable_sleep_mode=True)
    driver.run(llm, [Job("before", prompt(2, 20), 4)])
    # vLLM asserts that the card's free memory grows, and other engines share the card.
    with mock.patch("torch.accelerator.get_memory_info", lambda *_: (0, 0)):
        llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up()
    return served(llm, jobs, right)


CASES = [
    Case(
        22,
        "gpu",
        "NaN in block 0; attention masks a sliding window by weight alone",
        dirty_null_block,
        stand_in="The NaN is planted",
    ),
    Case(
        51,
        "gpu",
        "Each pinned staging pool has one buffer",
        rewritten_staging,
        stand_in="A delay ahead of each step's copies",
    ),
    Case(56, "gpu", "A level-2 sleep discards buffers too", discarded_buffers),
]
