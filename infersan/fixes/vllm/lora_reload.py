"""Adds the version of an adapter's weights to the block hash."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest import mock

from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import adapter_keys, probing
from infersan.fixes.vllm.support.adapter_keys import AdapterKeys
from infersan.fixes.vllm.support.probing import BLOCK

FIX = Fix(
    name="lora-reload",
    defect="An adapter reloaded under the same name hits KV computed with its old weights",
    cost="The engine core reads an adapter's files once a load and hashes each LoRA prompt twice; "
    "changed weights start with a cold prefix cache",
    cures=(("kv.identity", "a reloaded adapter"),),
)
_KEYS = "_infersan_adapter_keys"


def present() -> bool:
    with probing.scheduler() as scheduler, tempfile.TemporaryDirectory() as folder:
        core = probing.blank(EngineCore, scheduler=scheduler, model_executor=mock.MagicMock())
        Path(folder, "adapter_config.json").write_text("{}")
        for weights in ("old", "new"):
            Path(folder, "adapter_model.safetensors").write_text(weights)
            core.add_lora(LoRARequest("probe", 1, folder, load_inplace=True))
            lora = LoRARequest("probe", 1, folder)
            core.add_request(probing.request(weights, [1] * (BLOCK + 1), lora_request=lora))
            output = scheduler.schedule()
        return bool(output.num_scheduled_tokens["new"] <= BLOCK)


def hooks() -> list[Hook]:
    return [
        Hook(kv_cache_utils, "_gen_lora_extra_hash_keys", after=_add_version),
        Hook(EngineCore, "add_request", before=_admit),
        Hook(Scheduler, "_get_local_prefix_cache_hit", before=_look_up),
        Hook(EngineCore, "add_lora", before=_will_load, after=_loaded),
        Hook(EngineCore, "remove_lora", after=_removed),
    ]


def _add_version(keys: list[Any], request: Any, *_: Any, **__: Any) -> list[Any]:
    key = adapter_keys.key(request)
    return keys if key is None else [*keys, ("lora_weights", key)]


def _admit(core: Any, request: Any, *_: Any, **__: Any) -> None:
    if request.lora_request:
        _keys(core.scheduler).admit(request, core.model_executor)


def _look_up(scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
    if request.lora_request:
        _keys(scheduler).look_up(request)


def _will_load(core: Any, lora_request: Any, *_: Any, **__: Any) -> None:
    _keys(core.scheduler).will_load(lora_request, core.model_executor)


def _loaded(_result: bool, core: Any, lora_request: Any, *_: Any, **__: Any) -> None:
    if lora_request.load_inplace:
        _keys(core.scheduler).replaced(lora_request)


def _removed(_result: bool, core: Any, lora_id: int, *_: Any, **__: Any) -> None:
    _keys(core.scheduler).removed(lora_id)


def _keys(scheduler: Any) -> AdapterKeys:
    if not hasattr(scheduler, _KEYS):
        count = partial(interventions.count, FIX)
        setattr(scheduler, _KEYS, AdapterKeys(scheduler.requests, count))
    return cast(AdapterKeys, getattr(scheduler, _KEYS))
