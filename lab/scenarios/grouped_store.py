"""A load that follows a local hit on a model with two cache groups. Run it through `isolated`."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.models import oracle
from lab.scenarios.defects import ANSWER, Outcome, prompt
from lab.scenarios.stores import forget

HIT, LOADED = 64, 32
_COLUMN = 2
_caches: dict[str, Any] = {}
_kept: dict[str, Any] = {}
_tables: dict[str, Any] = {}  # of requests that have finished
_loading: dict[str, Any] = {}


class Nothing(KVConnectorMetadata):
    """Both halves of the connector are in one process."""


class GroupedStore(KVConnectorBase_V1, SupportsHMA):
    """Keeps the third block of each group of "stock", and loads those for "victim"."""

    def _third_blocks(self, tables: Any) -> dict[str, int]:
        groups = zip(self._kv_cache_config.kv_cache_groups, tables, strict=True)
        return {layer: table[_COLUMN] for group, table in groups for layer in group.layer_names}

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        loads = "victim" in request.request_id and computed == HIT
        return LOADED * loads, loads

    def update_state_after_alloc(self, request: Any, blocks: Any, loaded: int) -> None:
        if loaded:
            _loading[request.request_id] = self._third_blocks(blocks.get_block_ids())

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        _tables[request.request_id.split("-")[0]] = block_ids
        if "stock" in request.request_id:
            for layer, block in self._third_blocks(block_ids).items():
                _kept[layer] = _caches[layer][block].clone()
        return False, None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        _caches.update(kv_caches)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        arrived = set(_loading)
        for request in arrived:
            for layer, block in _loading.pop(request).items():
                _caches[layer][block] = _kept[layer]
        return set(), arrived

    def build_connector_meta(self, step: Any) -> Nothing:
        return Nothing()

    def _idle(self, *args: Any, **kwargs: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _idle


def load_after_hit(**llm_kwargs: Any) -> Outcome:
    """The second group's hit is next to be evicted when the load needs blocks.

    For `faults.scheduler.block_in_two_groups`.
    """
    model, question = models.tiny("mixed"), prompt(0, HIT + LOADED + 1)
    right = oracle.greedy(model, question, ANSWER)
    config = {
        "kv_connector": "GroupedStore",
        "kv_connector_module_path": __name__,
        "kv_role": "kv_both",
    }
    hybrid = {"disable_hybrid_kv_cache_manager": False, "prefix_cache_retention_interval": None}
    llm = driver.start(model, kv_transfer_config=config, **hybrid, **llm_kwargs)
    driver.run(llm, [Job("stock", question, 1)])
    forget(llm)
    driver.run(llm, [Job("head", question[: HIT + 1], 1)])
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    free = scheduler.kv_cache_manager.block_pool.free_block_queue
    for block in free.get_all_free_blocks():
        if block.block_id != _tables["head"][1][_COLUMN - 1]:
            free.remove(block)
            free.append(block)
    victim = driver.run(llm, [Job("victim", question, ANSWER)])["victim"]
    return Outcome(victim.tokens, victim.cached_tokens, victim.finish_reason, right)
