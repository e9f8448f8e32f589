"""All that infersan replaces in SGLang. Each hook goes on through its row; the doctor reads all."""

from infersan.catalog import COLLECTIVE_RULES, RULES
from infersan.instrument.hooks import Row

_ALL, _KV = [*RULES], ["kv.written", "kv.identity", "kv.ownership"]
_CALLS, _AGREEMENT = ["collective.sequence", "collective.stall"], ["collective.agreement"]
_TRANSFERS = ["transfer.order", "transfer.outcome", "transfer.lease", "step.progress"]

METRICS = Row(
    "sglang.srt.observability.prometheus_exposition:PrometheusExpositionProcess", "render"
)

# The scheduler
_MANAGERS, _MEMORY = "sglang.srt.managers", "sglang.srt.mem_cache"
_SCHEDULER, _PARTS = f"{_MANAGERS}.scheduler:Scheduler", f"{_MANAGERS}.scheduler_components"
_PAGED = f"{_MEMORY}.allocator.paged:PagedTokenToKVPoolAllocator"
SCHEDULER = Row(_SCHEDULER, "__init__ run_batch process_batch_result", _ALL)
INPUTS = Row(_SCHEDULER, "process_input_requests _add_request_to_queue", _ALL)
LOOP = Row(_SCHEDULER, "run_event_loop _process_input_request on_idle", ["collective.stall"])
RECEIVER = Row(f"{_PARTS}.request_receiver:SchedulerRequestReceiver", "recv_requests", _ALL)
STREAMER = Row(f"{_PARTS}.output_streamer:SchedulerOutputStreamer", "stream_output", _ALL)
TURNS = Row(_SCHEDULER, "get_next_batch_to_run should_process_last_batch_early", _ALL)
COMMITS = Row(
    f"{_PARTS}.batch_result_processor:SchedulerBatchResultProcessor", "_rows_still_in_batch", _ALL
)
TOKENS = Row(f"{_MEMORY}.allocator.token:TokenToKVPoolAllocator", "alloc free", _KV)
PAGES = Row(_PAGED, "alloc alloc_extend alloc_decode _release_page_ids", _KV)
PREFIX_CACHE = Row(f"{_MEMORY}.base_prefix_cache:BasePrefixCache", "checkpoint", _KV)

# The model runner
_MODEL, _PATHS = "sglang.srt.model_executor", ["paths"]
_PREFILL_GRAPHS = f"{_MODEL}.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"
RUNNER = Row(
    f"{_MODEL}.model_runner:ModelRunner", "forward sample", ["device.slots", "device.finite"]
)
SPECULATION = Row(
    "sglang.srt.speculative.eagle_worker_v2:EAGLEWorkerV2", "forward_batch_generation", _KV
)
EAGER = Row(f"{_MODEL}.runner.eager_runner:EagerRunner", "execute", _PATHS)
DECODE_GRAPHS = Row(
    f"{_MODEL}.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner", "execute", _PATHS
)
PREFILL_GRAPHS = Row(_PREFILL_GRAPHS, "execute", [*_PATHS, "transfer.order"])
_GRAPHS = ["graph.batch", "graph.addresses"]
DECODE_CAPTURES = Row(DECODE_GRAPHS.owner, "capture capture_one_shape", _GRAPHS)
MESSAGES = Row(_SCHEDULER, "_process_input_request", ["graph.addresses"])
PREFILL_CAPTURES = Row(_PREFILL_GRAPHS, "capture", _GRAPHS)
CPU_GRAPHS = Row(f"{_MODEL}.cpu_graph_runner:CPUGraphRunner", "execute", _PATHS)
LOGITS = Row("sglang.srt.layers.logits_processor:LogitsProcessor", "_get_logits", _AGREEMENT)

# Values
_FED, _CHOICE = ["device.inputs"], ["sampler.choice"]
FEEDING = Row(f"{_MODEL}.model_runner:ModelRunner", "forward sample", _FED + _CHOICE)
VERIFY = Row("sglang.srt.sampling.sampling_pipeline:VerifyStep", "adjust commit", _FED + _CHOICE)
GRAMMAR_MASK = Row("sglang.srt.constrained.base_grammar_backend:GrammarMask", "apply", _CHOICE)
_WEIGHTS = ["weights.content"]
BETWEEN_STEPS = Row(_SCHEDULER, "on_idle _process_input_request", _WEIGHTS)
LOADER = Row("sglang.srt.model_loader.loader:DefaultModelLoader", "load_weights_only", _WEIGHTS)
WRITES = Row(f"{_MODEL}.model_runner:ModelRunner", "_forward_raw", ["kv.content"])
IDLE = Row(_SCHEDULER, "on_idle", ["kv.content"])
_FRONT_END, _TEXT = f"{_MANAGERS}.tokenizer_manager:TokenizerManager", ["output.text"]
_ANSWERS = "_send_one_request _send_batch_request _handle_batch_output _stream_one_response"
FRONT_END = Row(_FRONT_END, "__init__", _TEXT)
ANSWERS = Row(_FRONT_END, _ANSWERS, _TEXT)

# Audits
_AUDITS, _GRANTS = ["model.replay", "model.reference"], "alloc alloc_extend alloc_decode clear"
BETWEEN = Row(_SCHEDULER, "_process_input_request maybe_sleep_on_idle", _AUDITS)
FLUSH = Row(f"{_MEMORY}.base_prefix_cache:BasePrefixCache", "reset", _AUDITS)
GRANTS = Row(f"{_MEMORY}.allocator.base:BaseTokenToKVPoolAllocator", _GRANTS, _AUDITS)
EVICTION = Row(GRANTS.owner, "evict_to_free_tokens", _AUDITS)
STATES = Row(f"{_MEMORY}.allocator.mamba:MambaSlotAllocator", "_do_alloc clear", _AUDITS)
HEAD = Row(LOGITS.owner, "_get_logits", _AUDITS)

# Collectives
_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_FUSED = "fused_allreduce_rmsnorm fused_allreduce_rmsnorm_quant_per_group"
NEW_GROUP = Row(_GROUP, "__init__", COLLECTIVE_RULES)
RESULTS = Row(_GROUP, "all_reduce all_gather", _AGREEMENT)
FLASHINFER = Row(_GROUP, "_flashinfer_allreduce", _CALLS, "method")
FUSED = Row(_GROUP, _FUSED, _CALLS, "method")
CPU_KERNEL = Row("torch._ops:OpOverload", "_op", _CALLS, "method")
_DEVICE = "sglang.srt.distributed.device_communicators"
_NCCL = "all_reduce outplace_all_reduce all_to_all_single all_gather reduce_scatter broadcast"
_CUSTOM = "custom_all_reduce all_gather_reg all_gather_unreg reduce_scatter"
NCCL = Row(f"{_DEVICE}.pynccl:PyNcclCommunicator", f"{_NCCL} send recv", _CALLS, "object")
CUSTOM = Row(f"{_DEVICE}.custom_all_reduce:CustomAllreduce", _CUSTOM, _CALLS, "method")
QUICK = Row(f"{_DEVICE}.quick_all_reduce:QuickAllReduce", "quick_all_reduce", _CALLS, "method")
MSCCLPP = Row(
    f"{_DEVICE}.pymscclpp:PyMscclppCommunicator", "all_reduce all_gather", _CALLS, "method"
)
SYMMETRIC = Row(
    f"{_DEVICE}.torch_symm_mem:TorchSymmMemCommunicator", "all_reduce", _CALLS, "method"
)
PCIE = Row(f"{_DEVICE}.pcie_ipc_ar:PcieIpcCommunicator", "pcie_ipc_all_reduce", _CALLS, "method")

# Transfers
_DECODE, _COMMON = "sglang.srt.disaggregation.decode", "sglang.srt.disaggregation.common.conn"
_PREFILL = "sglang.srt.disaggregation.prefill:SchedulerDisaggregationPrefillMixin"
_ARRIVALS = "_commit_transfer_to_req move_transferred_with_outcomes"
LAYER_COUNTER = Row(
    f"{_MANAGERS}.cache_controller:LayerDoneCounter", "wait_until", ["transfer.order"]
)
LAYER_EVENT = Row(f"{_MANAGERS}.cache_controller:LayerLoadingEvent", "wait", ["transfer.order"])
DESTINATIONS = Row(f"{_DECODE}:DecodePreallocQueue", "_send_kv_metadata", _TRANSFERS)
KV_RECEIVER = Row(f"{_COMMON}:CommonKVReceiver", "send_metadata", _TRANSFERS)
KV_MANAGER = Row(f"{_COMMON}:CommonKVManager", "apply_prefill_status note_abort_ack", _TRANSFERS)
ARRIVALS = Row(f"{_DECODE}:DecodeTransferQueue", _ARRIVALS, _TRANSFERS)
DECODE_ROWS = Row(f"{_DECODE}:DecodeReqToTokenPool", "free", ["transfer.lease"])
_UTILITIES, _BYTES = "sglang.srt.disaggregation.utils", ["transfer.content"]
METADATA = Row(f"{_UTILITIES}:MetadataBuffers", "set_buf", ["transfer.identity", *_BYTES])
METADATA_GATE = Row(_UTILITIES, "_apply_metadata_gate", _BYTES)
SENDS = Row(_PREFILL, "_send_kv process_disagg_prefill_transfer_queue", ["step.progress"])
