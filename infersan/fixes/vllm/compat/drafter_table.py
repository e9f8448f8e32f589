"""Gives a draft model the block table and slots of its own cache group, on the V1 runner.

The runner looks for the group of EAGLE and its kin. A draft model gets the first, whichever layers
that holds, and writes its KV over their cache.
"""

import copy
from typing import Any
from unittest import mock

from vllm.v1.spec_decode.draft_model import DraftModelProposer

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.compat import v1_step
from infersan.fixes.vllm.compat.v1_dispatch import RUNNER

FIX = Fix(
    name="drafter-table",
    defect="The V1 runner gives a draft model the first cache group's blocks, whoever's they are",
    cost="With a draft model outside the first cache group, two tensor views a step",
    after_import=("vllm.v1.worker.gpu_model_runner",),
    cures=(("step.inputs", "a drafter with another cache group's table"),),
)


def present() -> bool:
    """Whether a draft model in the second cache group is handed blocks or slots of the first."""
    runner = v1_step.runner()
    runner.drafter = mock.Mock(DraftModelProposer, kv_cache_gid=1)
    given = v1_step.prepare(runner)
    return bool((given.block_table_tensor != 2).any() or (given.slot_mapping != 2).any())


def hooks() -> list[Hook]:
    return [Hook(RUNNER, "_build_attention_metadata", after=_own_group)]


def _own_group(built: tuple[Any, Any], runner: Any, *_: Any, **step: Any) -> Any:
    by_layer, first = built
    if first is None or not isinstance(runner.drafter, DraftModelProposer):
        return None
    if (group := runner.drafter.kv_cache_gid) <= 0:
        return None
    own, table = copy.copy(first), runner.input_batch.block_table[group]
    own.block_table_tensor = table.get_device_tensor(len(first.block_table_tensor))
    own.slot_mapping = step["slot_mappings"][group][: len(first.slot_mapping)]
    interventions.count_once(FIX)
    return by_layer, own
