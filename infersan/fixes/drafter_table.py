"""Gives a draft model the block table and slots of its own cache group, on the V1 runner.

The runner looks for the group of EAGLE and its kin. A draft model gets the first, whichever layers
that holds, and writes its KV over their cache.
"""

import copy
import re
from typing import Any

from infersan.fixes import excerpts, patching
from infersan.fixes.patching import Hook
from infersan.fixes.v1_dispatch import RUNNER

_PROPOSER = "vllm.v1.spec_decode.draft_model:DraftModelProposer"
_LOOKED_FOR = r"isinstance\(\s*self\.drafter,([\w\s,()]+):\s*if self\.drafter\.kv_cache_gid =="


def present() -> bool:
    """The choice is made while the layers' metadata is built, which needs a model."""
    kinds = re.search(_LOOKED_FOR, excerpts.source(RUNNER))
    is_left_out = kinds is not None and "DraftModelProposer" not in kinds[1]
    return is_left_out and not patching.is_hooked(_own_group)


def hooks() -> list[Hook]:
    return [Hook(RUNNER, "_build_attention_metadata", after=_own_group)]


def _own_group(built: tuple[Any, Any], runner: Any, *_: Any, **step: Any) -> Any:
    by_layer, first = built
    if first is None or not isinstance(runner.drafter, excerpts.imported(_PROPOSER)):
        return None
    if (group := runner.drafter.kv_cache_gid) <= 0:
        return None
    own, table = copy.copy(first), runner.input_batch.block_table[group]
    own.block_table_tensor = table.get_device_tensor(len(first.block_table_tensor))
    own.slot_mapping = step["slot_mappings"][group][: len(first.slot_mapping)]
    return by_layer, own
