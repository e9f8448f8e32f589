"""The methods that the hooks replace on vLLM's objects once those exist, by defining class."""

from typing import NamedTuple

from infersan.catalog import DEVICE_RULES, RULES, TRANSFER_RULES


class Methods(NamedTuple):
    module: str
    owner: str
    names: list[str]
    rules: list[str]
    optional: bool = False  # a release without the module has no use for the hook


_SCHEDULER = "vllm.v1.core.sched.scheduler"
_V2 = "vllm.v1.worker.gpu"
_INPUTS = ["step.inputs"]

ON_INSTANCES = [
    Methods(_SCHEDULER, "Scheduler", ["schedule", "update_from_output", "shutdown"], [*RULES]),
    Methods(_SCHEDULER, "Scheduler", ["finish_requests"], [*RULES]),
    Methods(_SCHEDULER, "Scheduler", ["reset_prefix_cache", "add_request"], ["device.finite"]),
    Methods(_SCHEDULER, "Scheduler", ["_update_requests_with_invalid_blocks"], TRANSFER_RULES),
    Methods("vllm.v1.core.block_pool", "BlockPool", ["get_new_blocks", "free_blocks"], [*RULES]),
    Methods(
        "vllm.v1.worker.worker_base", "WorkerBase", ["execute_model", "sample_tokens"], _INPUTS
    ),
    Methods(
        "vllm.v1.worker.gpu_model_runner",  # the V1 runner, through 0.33
        "GPUModelRunner",
        ["_determine_batch_execution_and_padding", "_build_attention_metadata"],
        [*_INPUTS, "state.continuity"],
        optional=True,
    ),
    Methods(f"{_V2}.model_runner", "GPUModelRunner", ["execute_model", "prepare_attn"], _INPUTS),
    Methods(
        f"{_V2}.model_runner", "GPUModelRunner", ["prepare_dummy_attn", "sample"], DEVICE_RULES
    ),
    Methods(f"{_V2}.model_runner", "GPUModelRunner", ["capture_model"], ["graph.addresses"]),
    Methods(
        "vllm.v1.worker.gpu_model_runner",
        "GPUModelRunner",
        ["_prepare_inputs", "_get_slot_mappings", "_update_states"],
        DEVICE_RULES,
        optional=True,
    ),
    Methods("vllm.v1.worker.worker_base", "WorkerBase", ["compile_or_warm_up_model"], DEVICE_RULES),
    Methods("vllm.v1.worker.gpu_worker", "Worker", ["execute_dummy_batch"], DEVICE_RULES),
    Methods("vllm.v1.worker.gpu_worker", "Worker", ["sleep"], ["weights.restored"]),
    Methods(f"{_V2}.model_states.interface", "ModelState", ["prepare_attn"], ["state.continuity"]),
    Methods(
        "vllm.lora.punica_wrapper.punica_base", "PunicaWrapperBase", ["update_metadata"], _INPUTS
    ),
    Methods(f"{_V2}.buffer_utils", "UvaBackedTensor", ["copy_to_uva"], _INPUTS),
    Methods(f"{_V2}.buffer_utils", "StagedWriteTensor", ["clear_staged_writes"], _INPUTS),
    Methods(
        "vllm.distributed.kv_transfer.kv_connector.v1.base",
        "KVConnectorBase_V1",
        [
            "get_num_new_matched_tokens",
            "update_state_after_alloc",
            "update_connector_output",
            "request_finished",
            "register_kv_caches",
            "start_load_kv",
            "wait_for_layer_load",
            "get_transfer_results",
            "get_block_ids_with_load_errors",
            "shutdown",
        ],
        TRANSFER_RULES,
    ),
]
