"""`batch-invariance`, `phase-dispatch` and `sparse-indices`, on vLLM's real classes."""

import contextlib
import importlib
import logging
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode

from infersan.fixes.patching import Refusal
from infersan.fixes.vllm import batch_invariance, invariance_policy
from infersan.fixes.vllm.compat import v1_dispatch
from infersan.fixes.vllm.support.probing import Blank
from infersan.instrument.vllm import examination, startup
from lab import models
from lab.engines import driver
from lab.engines.versions import VLLM
from lab.fixes import counted, install
from lab.isolate import isolated
from lab.models import sparse

INVARIANCE, PHASE, SPARSE = "batch-invariance", "phase-dispatch", "sparse-indices"
HAS_V1 = VLLM < (0, 34)
ON = {"VLLM_BATCH_INVARIANT": "1"}
needs_v1 = pytest.mark.skipif(not HAS_V1, reason="the V1 runner is gone")


def before_and_after(observe, *names, env=None, interventions=None):
    def both():
        before = observe()
        counts, states = counted(), install(*names)
        after = observe()
        assert [state.applied for state in states] == [True] * len(names), states
        assert interventions in (None, counts.total()), counts
        return before, after

    return isolated(both, env=env)


# batch-invariance


@contextlib.contextmanager
def as_on_a_gpu():
    """The CPU platform would switch graphs and micro-batching off."""
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    changes = {
        "check_and_update_config": lambda *_: None,
        "support_static_graph_mode": lambda *_: True,
    }
    with (
        mock.patch.multiple(type(current_platform), **changes),
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
    ):
        yield


def arguments(kind="llama", mode="FULL_DECODE_ONLY", graphs=(), **options):
    from vllm import EngineArgs

    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 256, "max_model_len": 256}
    compilation = {"cudagraph_mode": mode, **dict(graphs)}
    return EngineArgs(models.tiny(kind), compilation_config=compilation, **limits | options)


def verdicts(**options):
    with as_on_a_gpu():
        given = arguments(**options)
        chosen = invariance_policy.sizes_chosen(given)
        found = invariance_policy.review(given.create_engine_config(), chosen)
    return {verdict.setting: verdict.action for verdict in found}


def draft_model(**fields):
    method = {"method": "draft_model", "model": models.tiny("llama")}
    return {"speculative_config": {**method, "num_speculative_tokens": 3, **fields}}


DBO = {"enable_dbo": True, "all2all_backend": "deepep_low_latency"}
SPLITS = {**DBO, "kind": "moe", "data_parallel_size": 2, "dbo_decode_token_threshold": 16}
REFUSED, SIZES = {"micro-batching": "refuse"}, {"capture sizes": "warn"}
PIECEWISE = {"piecewise graphs": "warn"}


def table():
    high = {**SPLITS, "dbo_decode_token_threshold": 17}
    schedule = draft_model(num_speculative_tokens_per_batch_size=[(1, 8, 3), (9, 16, 1)])
    cases = {
        "defaults": ({}, {}),
        "defaults below the largest step": ({"max_num_seqs": 600, **BIG}, {}),
        "dbo": (SPLITS, REFUSED),
        "dbo, eager": ({**SPLITS, "enforce_eager": True}, REFUSED),
        "ubatch size": ({**SPLITS, "enable_dbo": False, "ubatch_size": 2}, REFUSED),
        "dbo on one rank": ({**SPLITS, "data_parallel_size": 1}, {}),
        "dbo on dense replicas": ({**SPLITS, "kind": "llama"}, {}),
        "thresholds out of reach": (high, {}),
        "prefill threshold in reach": ({**high, "dbo_prefill_token_threshold": 256}, REFUSED),
        "low maximum": ({"max_cudagraph_capture_size": 8}, SIZES),
        "low sizes": ({"graphs": {"cudagraph_capture_sizes": [1, 8]}}, SIZES),
        "low sizes, eager": ({"max_cudagraph_capture_size": 8, "enforce_eager": True}, {}),
        "enough": ({"max_cudagraph_capture_size": 16}, {}),
        "low for drafts": ({"max_cudagraph_capture_size": 32, **draft_model()}, SIZES),
        "enough for the schedule": ({"max_cudagraph_capture_size": 32, **schedule}, {}),
        "piecewise": ({"mode": "PIECEWISE"}, PIECEWISE),
        "drafter": (
            {"mode": "FULL_AND_PIECEWISE", **draft_model()},
            {**PIECEWISE, "drafter graphs": "change"},
        ),
        "ngram": ({"mode": "PIECEWISE", "speculative_config": driver.ngram(3)}, PIECEWISE),
        "no encoder": ({"graphs": {"cudagraph_mm_encoder": True}}, {}),
    }
    if HAS_V1:  # V1 turns to piecewise graphs under a schedule
        cases["enough for the schedule"] = cases["enough for the schedule"][0], None
    if VLLM >= (0, 35):
        cases |= {
            "dbo over tensor ranks": ({**SPLITS, "data_parallel_size": 1, **TP}, REFUSED),
            "few requests": ({"graphs": {"max_decode_cudagraph_capture_requests": 8}}, SIZES),
            "all requests": ({"graphs": {"max_decode_cudagraph_capture_requests": 16}}, {}),
            "few tokens": ({"graphs": {"max_decode_cudagraph_capture_tokens": 8}}, SIZES),
            "prefill sizes": ({"graphs": {"max_prefill_cudagraph_capture_tokens": 8}}, {}),
        }
    return cases


BIG, TP = {"max_num_batched_tokens": 1024}, {"tensor_parallel_size": 2}


def test_policy_on_real_configurations():
    def judge():
        return {name: (verdicts(**options), due) for name, (options, due) in table().items()}

    results = isolated(judge, env=ON)
    wrong = {
        name: found
        for name, (found, due) in results.items()
        if ("capture sizes" in found if due is None else found != due)
    }
    assert wrong == {}


def test_a_models_own_sizes_encoder_and_graphs():
    """No tiny model has these, so a real configuration is given their marks."""

    def judge():
        from vllm.config import ModelConfig, VllmConfig

        def own_default(config):
            config.compilation_config.max_cudagraph_capture_size = 8

        with mock.patch.object(VllmConfig, "try_verify_and_update_config", own_default):
            found = [verdicts()]
        with as_on_a_gpu():
            config = arguments(graphs={"cudagraph_mm_encoder": True}).create_engine_config()
        with mock.patch.object(ModelConfig, "is_multimodal_model", True):
            found.append([verdict.setting for verdict in invariance_policy.review(config)])
        monitor, hf = mock.Mock(), Blank(use_ordered_embeddings=True)
        config.speculative_config = Blank(
            method="mtp",
            use_gemma4_mtp=lambda: True,
            draft_model_config=Blank(hf_config=hf),
            use_multi_module_mtp=bool,
        )
        with mock.patch.object(VllmConfig, "use_v2_model_runner", False, create=True):
            for hf.use_ordered_embeddings in (True, False):
                startup.note_gaps(monitor, config)
        return found, [call.args for call in monitor.not_covered.call_args_list]

    found, [(rules, reason)] = isolated(judge, env=ON)
    assert found == [{}, ["encoder graphs"]]
    assert rules == ["graph.invariance"] and "centroids" in reason


def start_up(**options):
    logged = []
    # A handler would be dropped when vLLM configures its logging.
    logging.getLogger("vllm.infersan").addFilter(lambda line: logged.append(line.getMessage()))
    try:
        with as_on_a_gpu():
            arguments(**options).create_engine_config()
    except Refusal as refusal:
        return str(refusal)
    return logged


def test_only_the_fix_refuses_and_only_under_batch_invariance(tmp_path):
    watched = {"INFERSAN": "1", "INFERSAN_DIR": str(tmp_path)}
    fixed = {**watched, "INFERSAN_FIXES": INVARIANCE}
    start = partial(start_up, **SPLITS, max_cudagraph_capture_size=8)
    split, sizes = isolated(start, env=watched | ON)
    assert "--enable-dbo" in split and f"INFERSAN_FIXES={INVARIANCE}" in split
    assert "at 8 tokens" in sizes
    assert "Remove --enable-dbo" in isolated(start, env=fixed | ON)
    assert isolated(start, env=fixed) == []
    (state,) = isolated(install, INVARIANCE)
    assert not state.applied and "VLLM_BATCH_INVARIANT is off" in state.reason


def test_doctor_reads_the_arguments_of_serve():
    def examine():
        flags = [models.tiny("llama"), "--max-num-seqs", "16", "-cc.cudagraph_mode=PIECEWISE"]
        with as_on_a_gpu():
            return [
                examination._invariance([*flags, *more])
                for more in (["--max-cudagraph-capture-size", "8"], ["--no-such-flag"])
            ]

    good, bad = isolated(examine, env=ON)
    assert [found["setting"] for found in good["verdicts"]] == [*SIZES, *PIECEWISE]
    assert bad["verdicts"] is None and "--no-such-flag" in bad["reason"]


def test_v2_drafter_loses_its_graphs_only_if_some_are_piecewise():
    def modes(mode, fixed):
        home = importlib.import_module("vllm.v1.worker.gpu.spec_decode.eagle.speculator")
        drafter = object.__new__(home.EagleSpeculator)
        vars(drafter).update(vllm_config=mock.Mock(), device="cpu", num_speculative_steps=3)
        vars(drafter).update(max_num_reqs=4, enable_adaptive_verification=False)
        for cls in type(drafter).__mro__:
            if hasattr(module := sys.modules[cls.__module__], "SpeculatorCudaGraphManager"):
                module.SpeculatorCudaGraphManager = lambda *a, **_: Blank(cudagraph_mode=a[2])
        counts = counted()
        if fixed:
            batch_invariance._ground_v2(None, Blank(speculator=drafter))
        drafter.init_cudagraph_manager(CUDAGraphMode[mode])
        assert counts[INVARIANCE] == (fixed and mode == both)
        managers = drafter.prefill_cudagraph_manager, drafter.decode_cudagraph_manager
        return [manager.cudagraph_mode.name for manager in managers]

    both, full = "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"
    cases = (both, False), (both, True), (full, True)
    found = isolated(lambda: [modes(*case) for case in cases], env=ON)
    assert found == [[both, full], ["NONE", "NONE"], [full, full]]


@needs_v1
def test_v1_drafter_loses_its_graphs():
    def mode(fixed):
        from vllm.v1.spec_decode.eagle import EagleProposer

        drafter = object.__new__(EagleProposer)
        drafter.speculative_config, drafter.cudagraph_dispatcher = Blank(), mock.Mock()
        counts = counted()
        if fixed:
            batch_invariance._ground_v1(None, Blank(drafter=drafter))
        drafter.initialize_cudagraph_keys(CUDAGraphMode.FULL_AND_PIECEWISE)
        assert counts[INVARIANCE] == fixed
        return drafter.cudagraph_dispatcher.initialize_cudagraph_keys.call_args.args[0].name

    assert isolated(lambda: [mode(False), mode(True)], env=ON) == ["PIECEWISE", "NONE"]


def test_drafter_out_of_reach_is_a_warning():
    def warnings():
        with mock.patch.object(batch_invariance, "_log") as log:
            for drafter in (None, SimpleNamespace()):
                batch_invariance._ground_v2(None, Blank(speculator=drafter))
        return [call.args[1] for call in log.warning.call_args_list]

    (warning,) = isolated(warnings, env=ON)
    assert "SimpleNamespace cannot be reached" in warning


# phase-dispatch. A row is (computed, prompt length, drafts), and has four tokens.

VERIFY, PROMPT, CHUNK, RESUMED = (9, 5, 3), (0, 4, 0), (8, 20, 0), (8, 5, 0)


def v1_graph(rows, length=4, rank=0, ranks=1, **forced):
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    mode, sizes = CUDAGraphMode.FULL_DECODE_ONLY, [length, 2 * length]
    config = Blank(
        compilation_config=Blank(
            cudagraph_mode=mode,
            cudagraph_capture_sizes=sizes,
            max_cudagraph_capture_size=sizes[-1],
            pass_config=Blank(),
        ),
        num_speculative_tokens=length - 1,
        scheduler_config=Blank(max_num_seqs=2),
        parallel_config=Blank(
            data_parallel_size=ranks,
            data_parallel_rank=rank,
            tensor_parallel_size=1,
            disable_nccl_for_dp_synchronization=True,
        ),
        observability_config=Blank(),
        model_config=Blank(),
    )
    computed, prompts, drafts = map(np.array, zip(*rows, strict=True))
    runner = object.__new__(GPUModelRunner)
    vars(runner).update(vars(config), vllm_config=config, uniform_decode_query_len=length)
    runner.kv_cache_config = Blank(has_mamba_layers=True)
    runner.input_batch = Blank(
        num_reqs=len(rows),
        num_computed_tokens_cpu=computed,
        num_prompt_tokens=prompts,
        spec_token_ids=[[1] * count for count in drafts],
        lora_id_to_lora_request={},
    )
    runner.cudagraph_dispatcher = CudagraphDispatcher(config)
    runner.cudagraph_dispatcher.initialize_cudagraph_keys(mode, length)
    shape = len(rows) * length, len(rows), np.full(len(rows), length), length
    return getattr(runner, v1_dispatch.DECIDE)(*shape, False, **forced)[0].name


@needs_v1
@pytest.mark.parametrize(
    "names", [[PHASE], [PHASE, "fresh-request-prefill"], ["fresh-request-prefill", PHASE]]
)
def test_v1_replays_a_decode_graph_for_decodes_only(names):
    def graphs():
        cases = {
            "prompt": partial(v1_graph, [VERIFY, PROMPT]),
            "chunk": partial(v1_graph, [VERIFY, CHUNK]),
            "resumed": partial(v1_graph, [VERIFY, RESUMED]),
            "one token": partial(v1_graph, [(9, 5, 0), (0, 1, 0)], 1),
            "verify": partial(v1_graph, [VERIFY, VERIFY]),
            "last token": partial(v1_graph, [(9, 5, 0), (4, 5, 0)], 1),
            "dummy": partial(v1_graph, [PROMPT, PROMPT], force_uniform_decode=True),
        }
        found = {name: (case(), v1_dispatch.is_dummy()) for name, case in cases.items()}
        return {n: mode for n, (mode, _) in found.items()}, [n for n in found if found[n][1]]

    (before, _), (after, dummies) = before_and_after(graphs, *names, interventions=4)
    assert set(before.values()) == {"FULL"}
    assert after == before | dict.fromkeys(["prompt", "chunk", "resumed", "one token"], "NONE")
    assert dummies == ["dummy"]


@needs_v1
def test_data_parallel_ranks_leave_the_graph_together():
    def graphs():
        from vllm.v1.worker import dp_utils

        total = torch.tensor([[8, 8], [8, 8], [0, 0], [2, 2]], dtype=torch.int32)

        def all_reduce(tensor, group):
            mine = tensor[0].nonzero()[0]
            total[:, mine] = tensor[:, mine]
            tensor.copy_(total)

        with (
            mock.patch.object(dp_utils, "_get_device_and_group", lambda _: ("cpu", None)),
            mock.patch.object(dp_utils.dist, "all_reduce", all_reduce),
        ):
            batches = [VERIFY, PROMPT], [VERIFY, VERIFY]
            return [v1_graph(rows, rank=rank, ranks=2) for rank, rows in enumerate(batches)]

    assert before_and_after(graphs, PHASE) == (["FULL", "FULL"], ["NONE", "NONE"])


@needs_v1
def test_live_v1_engine_refuses_only_the_prompt_shaped_like_a_verify_step():
    def run():
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        decide, shaped = GPUModelRunner._is_uniform_decode, []

        def record(**call):
            if decide(**call | {"force_uniform_decode": None}):
                shaped.append(decide(**call))
            return decide(**call)

        llm = driver.start(models.tiny("llama"), speculative_config=driver.ngram(3))
        runner = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner
        runner._is_uniform_decode = record
        runner.drafter.propose = lambda *_, **__: [[7, 7, 7]]
        found = []
        for _ in range(2):
            tokens = driver.run(llm, [driver.Job("a", [1, 2, 3, 4], 3)])["a"].tokens
            found.append((tokens, shaped.copy()))
            shaped.clear()
            install(PHASE)
        return found

    (tokens, before), after = isolated(run, env={"VLLM_USE_V2_MODEL_RUNNER": "0"})
    assert before == [True] * 3 and after == (tokens, [False, True, True])


def test_v2_has_no_such_defect():
    def uniform_length(computed, prompt, drafts):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        states = SimpleNamespace(
            req_id_to_index={"a": 0},
            prefill_len=SimpleNamespace(np=np.array([prompt])),
            num_computed_prefill_tokens=np.array([min(computed, prompt)]),
        )
        output = Blank(
            num_scheduled_tokens={"a": 4},
            total_num_scheduled_tokens=4,
            scheduled_spec_decode_tokens={"a": [1] * drafts} if drafts else {},
        )
        runner = Blank(req_states=states, decode_query_len=4)
        return GPUModelRunner.gather_batch_req_state(runner, output, False)[1]

    lengths, (state,) = isolated(
        lambda: ([uniform_length(*row) for row in (VERIFY, PROMPT, CHUNK)], install(PHASE))
    )
    assert lengths == [4, None, None]
    assert state.applied if HAS_V1 else "absent" in state.reason


# sparse-indices


def test_index_of_a_rejected_token_reaches_no_slot():
    def slots():
        step = sparse.Step([[3, 4], [0, 0]])
        return [sparse.slots(step.run(direct)) for direct in (False, True)]

    before, after = before_and_after(slots, SPARSE)
    every = list(range(64, 70))
    assert before == [[every] * 4] * 2
    assert after == [[every[:3], every[:4], [], []]] * 2


def test_padded_requests_and_prefill_rows_have_their_own_bounds():
    def seen():
        step = sparse.Step([[3, 4], [2, 9], [0, 0]], counts=[2, 1, 0])
        starts, ends = torch.tensor([10, 10]), torch.tensor([11, 15])
        chunk = Blank(token_start=3, cu_seqlen_ks=starts, cu_seqlen_ke=ends)
        step.buffer[:] = sparse.CHOSEN
        step.metadata.prefill = Blank(chunks=[chunk])
        with step.context():
            importlib.import_module("infersan.fixes.vllm.sparse_indices")._mask(
                None, **step.arguments
            )
        return (step.buffer[:6] >= 0).sum(1).tolist()

    assert isolated(seen) == [3, 4, 2, 1, 5, 6]  # the last row is no token's


def test_compiled_code_is_masked_without_being_compiled_again():
    def run():
        step, compilations = sparse.Step([[3, 4]]), []

        def backend(graph, _):
            compilations.append(graph)
            return graph

        def forward(arguments):
            torch.ops.vllm.sparse_attn_indexer(**arguments)

        counts = counted()
        compiled, seen = torch.compile(forward, backend=backend, fullgraph=True), []
        for _ in range(2):
            with step.context():
                compiled(step.arguments)
            seen.append((step.buffer[:2] >= 0).sum(1).tolist())
            install(SPARSE)
        return seen, len(compilations), counts

    assert isolated(run) == ([[6, 6], [3, 4]], 1, {SPARSE: 1})


def test_padding_rows_lengths_are_clamped_with_upstreams_clamp_undone():
    def run():
        from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder as cls

        def lengths():
            builder = object.__new__(cls)
            builder.vllm_config, builder.offsets_buffer = Blank(), torch.arange(2)
            builder.decode_seq_lens_buffer, counts = torch.zeros(4).int(), torch.tensor([2, 0])
            call = torch.tensor([9, 0]), None, counts, counts, None, 2, 4, True, 2, 2
            return builder._prepare_decode_tensors(*call)[0].tolist()

        upstream, prepare = lengths(), cls._prepare_decode_tensors

        def unclamped(*args):
            with mock.patch.object(torch.Tensor, "clamp_", lambda tensor, **_: tensor):
                return prepare(*args)

        cls._prepare_decode_tensors = unclamped
        broken = lengths()
        install(SPARSE)
        return upstream, broken, lengths()

    assert isolated(run) == ([[8, 9], [0, 0]], [[8, 9], [-1, 0]], [[8, 9], [0, 0]])
