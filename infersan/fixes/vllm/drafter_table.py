"""Gives a draft model the block table and slots of its own cache group, on the V1 runner.

The runner looks for the group of EAGLE and its kin. A draft model gets the first, whichever layers
that holds, and writes its KV over their cache.
"""

import copy
from typing import Any

from infersan.fixes.patching import Hook, with_stand_in
from infersan.fixes.vllm.support import v1_step
from infersan.fixes.vllm.support.v1_dispatch import RUNNER

_PROPOSER = "DraftModelProposer"


def present() -> bool:
    """Whether a draft model in the second cache group is handed blocks or slots of the first."""
    if not v1_step.exists():
        return False
    runner = v1_step.runner(__name__)
    runner.drafter = runner.scope[_PROPOSER]()
    runner.drafter.kv_cache_gid = 1
    given = v1_step.prepare(runner)
    return bool((given.block_table_tensor != 2).any() or (given.slot_mapping != 2).any())


def hooks() -> list[Hook]:
    hook = Hook(RUNNER, "_build_attention_metadata", after=_own_group)
    return with_stand_in(v1_step.runner_class(__name__), hook)


def _own_group(built: tuple[Any, Any], runner: Any, *_: Any, **step: Any) -> Any:
    by_layer, first = built
    if first is None or all(cls.__name__ != _PROPOSER for cls in type(runner.drafter).__mro__):
        return None
    if (group := runner.drafter.kv_cache_gid) <= 0:
        return None
    own, table = copy.copy(first), runner.input_batch.block_table[group]
    own.block_table_tensor = table.get_device_tensor(len(first.block_table_tensor))
    own.slot_mapping = step["slot_mappings"][group][: len(first.slot_mapping)]
    return by_layer, own
