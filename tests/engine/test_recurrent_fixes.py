"""`draft-padding` and `fresh-request-prefill`, in the real engine and on its real dispatch."""

import importlib
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.scheduler import Scheduler

from infersan.fixes.vllm import fresh_request_prefill
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK, Blank
from lab.engines.versions import VLLM
from lab.fixes import counted, install
from lab.isolate import isolated
from lab.scenarios import gated_layers, recurrent_state
from lab.trial import trial

PADDING, FRESH = "draft-padding", "fresh-request-prefill"
needs_v1 = pytest.mark.skipif(VLLM >= (0, 34), reason="the V1 runner is gone")


def assert_cured(scenario, fix, runner, fault=None):
    env = {**runner.env, "LAB_FAULT": f"lab.faults.recurrent:{fault}" if fault else ""}
    stock = isolated(scenario, env=env)
    assert stock.tokens != stock.oracle
    fixed = trial(scenario, "1", {**env, "INFERSAN_FIXES": fix})
    assert {state["applied"] for state in fixed.report["fixes"]} == {True}
    assert (fixed.value.tokens, fixed.violations) == (stock.oracle, [])
    assert fixed.interventions.keys() == {*fix.split(",")}


def skip_without_ngram(runner):
    if not runner.has_ngram:
        pytest.skip("vLLM refuses ngram on this runner")


def test_one_token_prompt_beside_drafts_on_mamba(runner):
    skip_without_ngram(runner)
    # A hybrid, because without attention the V1 runner also loses its accepted counts.
    assert_cured(partial(recurrent_state.padded_prompt, "hybrid"), PADDING, runner)


def test_one_token_prompt_beside_drafts_on_gdn(runner):
    skip_without_ngram(runner)
    # Without its padding the row is one token long, which 0.30 takes for a decode.
    needed = PADDING if VLLM > (0, 30) else f"{PADDING},{FRESH}"
    assert_cured(partial(gated_layers.padded_prompt, "gdn"), needed, runner)


@pytest.mark.parametrize("kind", ["gdn", "linear"])
def test_fresh_row_on_a_recycled_slot(kind, runner):
    if kind == "gdn" and VLLM > (0, 30):
        pytest.skip("repaired upstream")
    assert_cured(partial(gated_layers.fresh_row, kind), FRESH, runner)


def test_budget_of_one_token_with_upstreams_fix_undone(runner):
    assert_cured(recurrent_state.one_token_budget, FRESH, runner, "fresh_row_as_decode")


def test_short_prompt_beside_drafts_with_upstreams_fix_undone(runner):
    skip_without_ngram(runner)
    assert_cured(
        partial(recurrent_state.short_prompt, "hybrid"), FRESH, runner, "short_prompt_as_decode"
    )


def before_and_after(name, observe, *args, interventions=None):
    def both():
        before = observe(*args)
        counts, states = counted(), install(name)
        after = observe(*args)
        assert [state.applied for state in states] == [True], states
        assert interventions in (None, counts[name]), counts
        return before, after

    return isolated(both)


# The scheduler


def admissions(recurrent):
    """The tokens given to a one-token prompt, and a step later to the tail of a cached prompt."""
    with probing.scheduler() as scheduler:
        scheduler.num_spec_tokens, scheduler.has_mamba_layers = 3, recurrent
        running, given = probing.request("running", [1] * (BLOCK + 1)), []
        scheduler.add_request(running)
        scheduler.schedule()
        for name, tokens in {"fresh": [2], "tail": [1] * (BLOCK + 1)}.items():
            running.append_output_token_ids(3)
            scheduler.add_request(probing.request(name, tokens))
            given.append(scheduler.schedule().num_scheduled_tokens[name])
        return given


def test_only_a_request_without_state_loses_its_padding():
    assert before_and_after(PADDING, admissions, True, interventions=1) == ([4, 4], [1, 4])


def test_attention_models_keep_all_padding():
    assert before_and_after(PADDING, admissions, False, interventions=0) == ([4, 4], [4, 4])


def test_padding_fix_stays_out_of_an_engine_that_never_pads():
    def install_on_mended():
        schedule = Scheduler.schedule

        def unpadded(self):
            self.num_spec_tokens = 0
            return schedule(self)

        Scheduler.schedule = unpadded
        return install(PADDING)

    (state,) = isolated(install_on_mended)
    assert not state.applied and "absent" in state.reason


# The classifiers


def test_every_classifier_is_cured():
    def misclassifying():
        importlib.import_module("vllm.v1.attention.backends.gdn_attn")
        return fresh_request_prefill.misclassifying()

    before, after = before_and_after(FRESH, misclassifying)
    assert {"linear", "Bailing", "Bailing with drafts"} <= set(before) and after == []


def decodes(module, prefilling):
    """How many of two one-token rows without context the module's builders take for decodes."""
    starts = torch.tensor([0, 1, 2])
    batch = Blank(
        query_start_loc_cpu=starts,
        seq_lens_cpu_upper_bound=starts.diff(),
        is_prefilling=torch.tensor([prefilling] * 2),
        max_query_len=1,
        num_reqs=2,
        num_actual_tokens=2,
    )
    return importlib.import_module(module).split_decodes_and_prefills(batch)[0]


LINEAR = "vllm.v1.attention.backends.linear_attn"


@pytest.mark.parametrize(
    ("module", "prefilling", "expected"),
    [(LINEAR, True, 0), (LINEAR, False, 2), ("vllm.v1.attention.backends.utils", True, 2)],
    ids=["live", "capture", "attention"],
)
def test_only_live_recurrent_rows_are_reclassified(module, prefilling, expected):
    assert before_and_after(FRESH, decodes, module, prefilling) == (2, expected)


def test_kda_builder_is_reached():
    def kda_decodes():
        module = importlib.import_module("vllm.models.kimi_k3.nvidia.kda_metadata")
        with pytest.raises(TypeError):  # only the start of its construction matters here
            gdn = sys.modules["vllm.v1.attention.backends.gdn_attn"].GDNAttentionMetadataBuilder
            gdn.__init__(object.__new__(module.KimiK3KDAMetadataBuilder))
        return decodes(module.__name__, True)

    assert before_and_after(FRESH, kda_decodes) == (2, 0)


# Order and dispatch. A row is (computed, scheduled, prompt length).

DECODE, FRESH_ROW, EXTEND, TAIL = (9, 1, 5), (0, 1, 5), (8, 4, 20), (4, 1, 5)


def v2_batch(rows, recurrent=True):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    computed, scheduled, prompts = map(np.array, zip(*rows, strict=True))
    states = SimpleNamespace(
        req_id_to_index={str(n): n for n in range(len(rows))},
        prefill_len=SimpleNamespace(np=prompts),
        num_computed_prefill_tokens=np.minimum(computed, prompts),
    )
    cache = Blank(has_mamba_layers=recurrent)
    runner = Blank(req_states=states, decode_query_len=1, kv_cache_config=cache)
    output = Blank(
        num_scheduled_tokens={str(n): int(count) for n, count in enumerate(scheduled)},
        total_num_scheduled_tokens=int(scheduled.sum()),
        scheduled_spec_decode_tokens={},
    )
    batch, uniform_length = GPUModelRunner.gather_batch_req_state(runner, output, False)
    order = [int(request) for request in batch.req_ids]
    assert batch.idx_mapping_np.tolist() == order
    assert batch.num_scheduled_tokens.tolist() == scheduled[order].tolist()
    return [rows[n] for n in order], uniform_length


def test_v2_orders_decode_extend_prefill():
    rows = [FRESH_ROW, EXTEND, DECODE, TAIL]
    before, after = before_and_after(FRESH, v2_batch, rows, interventions=1)
    assert before == ([FRESH_ROW, DECODE, TAIL, EXTEND], None)
    assert after == ([DECODE, TAIL, EXTEND, FRESH_ROW], None)


def test_v2_leaves_attention_models_and_decodes_alone():
    def batches():
        return v2_batch([FRESH_ROW, DECODE], recurrent=False), v2_batch([DECODE, DECODE])

    before, after = before_and_after(FRESH, batches, interventions=0)
    assert before == after == (([FRESH_ROW, DECODE], None), ([DECODE, DECODE], 1))


def v1_graph(computed, recurrent=True, **forced):
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    mode = CUDAGraphMode.FULL_DECODE_ONLY
    compilation = Blank(
        cudagraph_mode=mode,
        cudagraph_capture_sizes=[1, 2],
        max_cudagraph_capture_size=2,
        pass_config=Blank(),
    )
    config = Blank(
        compilation_config=compilation,
        scheduler_config=Blank(max_num_seqs=2),
        parallel_config=Blank(data_parallel_size=1, tensor_parallel_size=1),
        observability_config=Blank(),
        model_config=Blank(),
    )
    runner = object.__new__(GPUModelRunner)
    vars(runner).update(vars(config), vllm_config=config, uniform_decode_query_len=1)
    runner.kv_cache_config = Blank(has_mamba_layers=recurrent)
    runner.input_batch = Blank(
        num_reqs=2, num_computed_tokens_cpu=np.array(computed), lora_id_to_lora_request={}
    )
    runner.cudagraph_dispatcher = CudagraphDispatcher(config)
    runner.cudagraph_dispatcher.initialize_cudagraph_keys(mode)
    decide = runner._determine_batch_execution_and_padding
    return decide(2, 2, np.ones(2), 1, use_cascade_attn=False, **forced)[0].name


@needs_v1
def test_v1_keeps_only_a_live_fresh_row_out_of_the_decode_graph():
    def graphs():
        return {
            "fresh": v1_graph([9, 0]),
            "decodes": v1_graph([9, 9]),
            "attention": v1_graph([9, 0], recurrent=False),
            "dummy": v1_graph([0, 0], force_uniform_decode=True),
            # A dummy batch inherits `is_prefilling` from the live step before it.
            "dummy decodes": decodes(LINEAR, True),
        }

    before, after = before_and_after(FRESH, graphs, interventions=1)
    full = dict.fromkeys(["fresh", "decodes", "attention", "dummy"], "FULL")
    assert before == {**full, "dummy decodes": 2}
    assert after == {**before, "fresh": "NONE"}
