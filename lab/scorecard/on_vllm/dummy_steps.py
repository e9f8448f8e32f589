"""The dummy batches that an idle data-parallel rank runs, on the V1 runner."""

from typing import Any

import torch

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.faults.source import rewrite
from lab.faults.worker import V1
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.scorecard.case import Case, Seen, judged, struck

_BACKEND = "vllm.v1.attention.backends.cpu_attn"
_V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
_CLEARING = """\
        if slot_mappings_by_group is not None:
            for sm in slot_mappings_by_group.values():
                sm.fill_(-1)
"""
_AFTER_METADATA = "        with self.maybe_dummy_run_with_lora(\n"


def _idle(llm: Any) -> None:
    """What the engine core does for each step in which only other ranks have work."""
    struck()
    llm.llm_engine.engine_core.engine_core.execute_dummy_batch()


def null_block(defective: bool) -> Seen:
    model, text = models.tiny("llama"), prompt(1, 100)
    right = oracle.greedy(model, text, 8)

    @patch(f"{_BACKEND}:CPUAttentionBackendImpl.forward")
    def _(forward: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """A dummy batch leaves the output as it was allocated, which here is NaN. Real rows
        gather the unused entries of their tables, with a weight of zero."""
        cache, metadata = args[4:6]
        output = forward(*args, **kwargs)
        return output.fill_(torch.nan) if metadata is None else output.add_((0 * cache[0]).sum())

    llm = driver.start(model)
    if defective:
        rewrite(f"{V1}._dummy_run", (_CLEARING, ""))
        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        runner.input_batch.block_table[0].slot_mapping.gpu.zero_()  # as start-up would leave it
    _idle(llm)
    return judged([(driver.run(llm, [Job("victim", text, 8)])["victim"], right)])


def cleared_too_late(defective: bool) -> Seen:
    """The slots left in the buffer are those of a prompt that is now in the prefix cache."""
    model, text = models.tiny("llama"), prompt(1, 40)
    right = oracle.greedy(model, text, 8)
    if defective:
        late = _AFTER_METADATA, _CLEARING + _AFTER_METADATA
        rewrite(f"{V1}._dummy_run", (_CLEARING, ""), late)
    _backend_with_own_slots()
    llm = driver.start(model)
    driver.run(llm, [Job("earlier", text, 1)])
    _idle(llm)
    return judged([(driver.run(llm, [Job("victim", text, 8)])["victim"], right)])


def _backend_with_own_slots() -> None:
    """It copies the slots as it builds its metadata, which a full graph has a dummy batch do."""
    from vllm.forward_context import get_forward_context

    @patch(f"{V1}._dummy_run")
    def _(run: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        if not kwargs.get("uniform_decode"):
            return run(*args, **kwargs)
        return run(runner.max_num_reqs, **kwargs, force_attention=True)  # padded, as to a graph

    @patch(f"{_BACKEND}:CPUAttentionMetadataBuilder.build")
    def _(build: Any, _: Any, args: Any, kwargs: Any) -> Any:
        metadata = build(*args, **kwargs)
        metadata.slot_mapping = metadata.slot_mapping.clone()
        return metadata

    @patch(f"{_BACKEND}:CPUAttentionBackendImpl.do_kv_cache_update")
    def _(update: Any, _: Any, args: Any, kwargs: Any) -> Any:
        layer, key, value, cache, slots = args
        if built := get_forward_context().attn_metadata:
            slots = built[layer.layer_name].slot_mapping
        return update(layer, key, value, cache, slots)


CASES = [
    Case(
        16,
        "vllm-0.30",
        "A dummy batch's slots are not cleared",
        null_block,
        "The idle rank's peers; a planted NaN in its unused output; a kernel that gathers block 0",
        _V1,
        "The NaN stays in the null block, so each recomputation meets it again.",
    ),
    Case(
        19,
        "vllm-0.30",
        "The slots are cleared after the metadata is built",
        cleared_too_late,
        "The idle rank's peers; Ascend's backend",
        _V1,
    ),
]
