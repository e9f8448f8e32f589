"""All that infersan replaces in vLLM. Each hook goes on through its row; the doctor reads all."""

from infersan.catalog import COLLECTIVE_RULES, DEVICE_RULES, RULES, TRANSFER_RULES
from infersan.instrument.hooks import Row

_ALL, _INPUTS, _STATE = [*RULES], ["step.inputs"], ["state.continuity"]
_MEMORY, _AGREEMENT = ["kv.written", "kv.identity"], ["collective.agreement"]
_CONTENT, _REPLAY = ["weights.content"], ["model.replay", "model.reference"]

# The front end and the engine core
_ENGINE, _METRICS = "vllm.v1.engine", "vllm.entrypoints.serve.instrumentator.metrics"
_CORE, _TEXT = f"{_ENGINE}.core:EngineCore", ["output.text"]
ARGUMENTS = Row("vllm.engine.arg_utils:EngineArgs", "create_engine_config")
METRICS = Row(_METRICS, "get_prometheus_registry attach_router")
MULTIPROCESS = Row("prometheus_client.multiprocess:MultiProcessCollector", "__init__")
RUST = Row("vllm.v1.utils:RustFrontendProcessManager", "__init__")
TRACING = Row(f"{_ENGINE}.async_llm:AsyncLLM", "is_tracing_enabled add_request _add_request")
OUTPUTS = Row(f"{_ENGINE}.output_processor:RequestOutputCollector", "put")
ONLINE = Row(f"{_ENGINE}.async_llm:AsyncLLM", "__init__ generate", _TEXT)
OFFLINE = Row(f"{_ENGINE}.llm_engine:LLMEngine", "__init__ step", _TEXT)
_PROCESSOR = f"{_ENGINE}.output_processor:OutputProcessor"
PROCESSOR = Row(_PROCESSOR, "add_request process_outputs abort_requests", _TEXT)
_API = "vllm.entrypoints.openai"
COMPLETE = Row(f"{_API}.completion.serving:OpenAIServingCompletion", "create_completion", _TEXT)
CHAT = Row(f"{_API}.chat_completion.serving:OpenAIServingChat", "create_chat_completion", _TEXT)
CORE = Row(_CORE, "__init__ get_supported_tasks")
ORIGINS = Row(_CORE, "preprocess_add_request collective_rpc", ["kv.identity"])
CORE_STEP = Row(f"{_CORE}Proc", "_process_engine_step", _REPLAY)

# The scheduler
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
SCHEDULER = Row(_SCHEDULER, "__init__ schedule update_from_output finish_requests shutdown", _ALL)
ARRIVALS = Row(_SCHEDULER, "add_request reset_prefix_cache", ["device.finite"])
PAUSE = Row(_SCHEDULER, "set_pause_state", _REPLAY)
FAILED_LOADS = Row(_SCHEDULER, "_update_requests_with_invalid_blocks", TRANSFER_RULES)
POOL = Row("vllm.v1.core.block_pool:BlockPool", "get_new_blocks free_blocks", _ALL)

# Executors and workers
_EXECUTOR, _WORKERS = "vllm.v1.executor.multiproc_executor:MultiprocExecutor", "vllm.v1.worker"
_RAY = "vllm.v1.executor.ray_executor:RayDistributedExecutor"
_BASE, _WORKER = f"{_WORKERS}.worker_base:WorkerBase", f"{_WORKERS}.gpu_worker:Worker"
_UPDATES = "reload_weights update_weights finish_weight_update apply_model wake_up"
_EXTENSIBLE = f"{_WORKERS}.extensible_kv_cache:ExtensibleKVCache"
EXECUTOR = Row(_EXECUTOR, "collective_rpc", _INPUTS)
EXECUTOR_END = Row(_EXECUTOR, "shutdown", ["collective.stall"])
CORE_END = Row(f"{_CORE}Proc", "_send_engine_dead", ["collective.stall"])
RAY_EXECUTOR = Row(_RAY, "_execute_dag", _INPUTS, "module")
NEW_WORKER = Row(f"{_WORKERS}.worker_base:WorkerWrapperBase", "init_device", _INPUTS)
STEPS = Row(_BASE, "execute_model sample_tokens", _INPUTS)
WARM_UP = Row(_BASE, "compile_or_warm_up_model", DEVICE_RULES)
WORKER_END = Row(_BASE, "shutdown", ["collective.stall"])
IDLE_STEP = Row(_WORKER, "execute_dummy_batch", DEVICE_RULES, "object")
SLEEP = Row(_WORKER, "sleep", ["weights.restored", *_MEMORY], "object")
DISCARD = Row(_WORKER, "discard", ["weights.restored", *_MEMORY], "method")
NEW_CACHE = Row(_WORKER, "initialize_from_config", _MEMORY, "object")
WEIGHT_MOVES = Row(_WORKER, f"{_UPDATES} checkpoint_restore", ["graph.addresses"], "method")
MODEL_LOAD = Row(_BASE, "load_model", _CONTENT)
WAKE_UP = Row(_WORKER, "wake_up", _CONTENT, "object")
WEIGHT_UPDATES = Row(
    _WORKER, "reload_weights update_weights finish_weight_update", _CONTENT, "method"
)
CHECKPOINT_LOAD = Row(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader", "load_weights", _CONTENT
)
CACHE_RELEASE = Row(_EXTENSIBLE, "release_physical", _MEMORY, "module")

# The V2 runner. The V1 runner has the methods of its first four rows too.
_V2 = f"{_WORKERS}.gpu"
_RUNNER, _MODEL_STATE = f"{_V2}.model_runner:GPUModelRunner", f"{_V2}.model_states.interface"
RUNNER_STEPS = Row(_RUNNER, "execute_model sample_tokens", _INPUTS)
CAPTURE = Row(_RUNNER, "capture_model", ["graph.addresses"])
TRIAL_CAPTURE = Row(_RUNNER, "profile_cudagraph_memory", ["paths"], "method")
DUMMY_RUN = Row(_RUNNER, "_dummy_run", DEVICE_RULES)
V2_BATCH = Row(_RUNNER, "prepare_attn", _INPUTS)
V2_REQUESTS = Row(
    _RUNNER, "add_requests _remove_request free_states update_pp_decode_requests", _REPLAY
)
V2_TENSORS = Row(_RUNNER, "prepare_dummy_attn sample", [*DEVICE_RULES, "sampler.choice"])
V2_DISPATCH = Row(f"{_V2}.model_runner", "dispatch_cg_and_sync_dp", ["paths"])
V2_METADATA = Row(f"{_MODEL_STATE}:ModelState", "prepare_attn", _STATE)
V2_LOGITS = Row(f"{_MODEL_STATE}:ModelState", "compute_sample_logits", DEVICE_RULES, "method")
V2_PROCESSOR = Row(
    f"{_V2}.sample.logits_processor.interface:LogitsProcessor",
    "add_request",
    ["sampler.choice"],
    "module",
)
V2_SLOTS = Row(f"{_V2}.block_table:BlockTables", "compute_slot_mappings", DEVICE_RULES)
V2_COLUMN = Row(f"{_V2}.buffer_utils:UvaBackedTensor", "copy_to_uva", _INPUTS)
V2_WRITES = Row(f"{_V2}.buffer_utils:StagedWriteTensor", "clear_staged_writes", _INPUTS)

# The V1 runner, through 0.33
_V1 = f"{_WORKERS}.gpu_model_runner:GPUModelRunner"
_PROPOSER = "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer"
V1_BATCH = Row(_V1, "_determine_batch_execution_and_padding _update_states", _INPUTS, "module")
V1_METADATA = Row(_V1, "_build_attention_metadata", [*_INPUTS, *_STATE], "module")
V1_TENSORS = Row(_V1, "_prepare_inputs _get_slot_mappings", DEVICE_RULES, "module")
V1_DRAFT_SLOTS = Row(_PROPOSER, "_get_slot_mapping", DEVICE_RULES, "method")

# Models, drafters and adapters
_MODEL = "vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration"
_MAMBA, _PUNICA = f"{_WORKERS}.mamba_utils", "vllm.lora.punica_wrapper.punica_base"
_COPIES = "run_fused_precopy run_fused_postprocess_align"
MODEL_CALL = Row("torch.nn:Module", "__call__", ["graph.shadow"])
LOGITS = Row(_MODEL, "compute_logits", [*DEVICE_RULES, *_AGREEMENT], "object")
WEIGHT_LOAD = Row(
    "vllm.model_executor.models.llama:LlamaForCausalLM", "load_weights", _MEMORY, "object"
)
DRAFTER = Row(f"{_V2}.spec_decode.speculator:BaseSpeculator", "propose", DEVICE_RULES, "object")
ENCODER = Row(f"{_WORKERS}.encoder_cudagraph:EncoderCudaGraphManager", "execute", ["paths"])
STATE_COPIES = Row(f"{_MAMBA}:MambaSpecDecodeGPUContext", _COPIES, _STATE, "method")
V1_STATE_COPIES = Row(_MAMBA, "collect_mamba_copy_meta do_mamba_copy_block", _STATE, "method")
ADAPTER_LOAD = Row("vllm.lora.worker_manager:WorkerLoRAManager", "_load_adapter")
ADAPTER_SLOTS = Row(f"{_PUNICA}:PunicaWrapperBase", "update_metadata", _INPUTS)

# Collectives
_GROUP = "vllm.distributed.parallel_state:GroupCoordinator"
NEW_GROUP = Row(_GROUP, "__init__", COLLECTIVE_RULES)
RESULTS = Row(
    _GROUP, "all_reduce all_gather _all_reduce_out_place _all_gather_out_place", _AGREEMENT
)
MICRO_BATCH = Row(f"{_WORKERS}.ubatching:UBatchContext", "_restore_context", ["stage.sizes"])
COMMUNICATOR = Row(
    "vllm.distributed.device_communicators.base_device_communicator:DeviceCommunicatorBase",
    "all_reduce all_gather reduce_scatter custom_all_gather custom_reduce_scatter gather broadcast "
    "all_to_all_single dispatch dispatch_router_logits combine combine_into_output all_gatherv "
    "reduce_scatterv reduce_scatterv_into_output send recv send_tensor_dict recv_tensor_dict",
    COLLECTIVE_RULES,
    "method",
)

# KV connectors
_KV = "vllm.distributed.kv_transfer.kv_connector"
_CONNECTOR, _NIXL = f"{_KV}.v1.base:KVConnectorBase_V1", f"{_KV}.v1.nixl.pull_worker"
_PULL, _FOR_PREFIX = f"{_NIXL}:NixlPullConnectorWorker", "get_loaded_kv_cache_group_ids_for_prefix"
NEW_CONNECTOR = Row(f"{_KV}.factory:KVConnectorFactory", "create_connector", TRANSFER_RULES)
CONNECTOR = Row(
    _CONNECTOR,
    "get_num_new_matched_tokens update_state_after_alloc update_connector_output request_finished "
    "register_kv_caches start_load_kv wait_for_layer_load get_transfer_results "
    "get_block_ids_with_load_errors shutdown",
    TRANSFER_RULES,
)
PREFIX_GROUPS = Row(_CONNECTOR, _FOR_PREFIX, TRANSFER_RULES, "method")
ALL_GROUPS = Row(
    f"{_KV}.v1.base:SupportsHMA", "request_finished_all_groups", TRANSFER_RULES, "object"
)
NIXL_READS = Row(_PULL, "_read_blocks_for_req add_remote_agent", TRANSFER_RULES)
NIXL_CONVERSION = Row(_PULL, "post_process_device_kv_on_receive", ["transfer.content"])
NIXL_RESTORE = Row(_PULL, "_create_nixl_wrapper", TRANSFER_RULES, "method")
NIXL_AGENT = Row(
    "nixl:nixl_agent",
    "check_xfer_state release_xfer_handle get_xfer_descs prep_xfer_dlist make_prepped_xfer "
    "transfer release_dlist_handle",
    TRANSFER_RULES,
    "module",
)
