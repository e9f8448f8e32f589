"""Unequal stages over an equal-stride transport: the check, the fix and afd-plugin's adapter."""

import functools
import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import infersan
from infersan.dashboards.report import summarize
from infersan.fixes import installation
from infersan.trace.reader import read
from lab.afd import cluster
from lab.afd.setup import Setup
from lab.engines.versions import VLLM

HAS_PLUGIN = importlib.util.find_spec("afd_plugin") is not None
needs_plugin = pytest.mark.skipif(not HAS_PLUGIN, reason="afd-plugin is not on PYTHONPATH")
pytestmark = pytest.mark.skipif(
    VLLM < (0, 35) and not HAS_PLUGIN, reason="nothing here depends on vLLM's version"
)

run = functools.cache(cluster.run)


@pytest.fixture(params=["own", pytest.param("camp2p", marks=needs_plugin)])
def base(request):
    return Setup(connector=request.param)


def in_child(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def text(outcome):
    assert {violation["invariant"] for violation in outcome.violations} == {"stage.sizes"}
    return "\n".join(violation["message"] for violation in outcome.violations)


def assert_right_and_silent(outcome):
    assert outcome.right == [True] * 25
    assert outcome.violations == []
    assert outcome.report["checks"]["stage.sizes"] > 0


def assert_two_stages_overlapped(outcome):
    assert outcome.report["paths"]["two-stage"] > 0
    assert all(account.overlaps for account in outcome.accounts)


def test_unequal_stages_give_garbage_and_a_violation(base):
    outcome = run(base)
    assert outcome.right[0] and sum(outcome.right[1:]) < 12
    assert [802, 866] in outcome.accounts[0].query_rows
    assert [433, 674] in outcome.accounts[1].query_rows
    message = text(outcome)
    assert "stage 0" in message
    assert "rank 1 sent 802 rows, 617 sliced" in message
    assert "rank 2 sent 433 rows, 617 sliced" in message
    assert outcome.violations[0]["severity"] == "corruption"


def test_the_check_changes_no_answer(base):
    off = run(base, "0")
    assert off.answers == run(base).answers and off.report["checks"] == {}


def test_padding_the_whole_batch_is_still_caught(base):
    outcome = run(replace(base, padding="batch"))
    assert [433, 1235] in outcome.accounts[1].query_rows  # 1668 in all, like the other rank
    assert not all(outcome.right)
    assert "sent 433 rows, 617 sliced" in text(outcome)


def test_padding_only_the_counts_is_still_caught(base):
    outcome = run(replace(base, padding="counts"))
    assert not all(outcome.right)
    assert "rank 2 sent 433 rows, 802 sliced" in text(outcome)


@pytest.mark.parametrize("ffn", [1, 2])
def test_the_fix_gives_the_answers_of_a_run_without_stages(base, ffn):
    outcome = run(replace(base, ffn=ffn, fix=True))
    assert_right_and_silent(outcome)
    assert_two_stages_overlapped(outcome)
    assert outcome.answers == run(replace(base, stages=False)).answers


@needs_plugin
def test_the_fix_holds_where_the_connector_and_its_kernel_pair_ranks_differently():
    layout = Setup(connector="camp2p", attention=4, ffn=2)
    assert not all(run(layout).right) and "sliced" in text(run(layout))
    assert_right_and_silent(run(replace(layout, fix=True)))


def test_the_fix_keeps_query_lengths_and_overlap(base):
    for fixed, stock in zip(run(replace(base, fix=True)).accounts, run(base).accounts, strict=True):
        assert (fixed.query_rows, fixed.overlaps) == (stock.query_rows, stock.overlaps)


def test_each_sender_counts_the_steps_that_the_fix_pads(base):
    steps = zip(*(account.query_rows for account in run(base).accounts), strict=True)
    unequal = sum(ours != theirs for ours, theirs in steps)
    assert unequal and run(base).interventions == {}
    assert run(replace(base, fix=True)).interventions == {"stage-padding": 2 * unequal}
    assert run(replace(base, fix=True, stages=False)).interventions == {}


def test_one_sender_for_each_receiver_needs_no_fix(base):
    outcome = run(replace(base, ffn=2))
    assert_right_and_silent(outcome)
    assert_two_stages_overlapped(outcome)


def test_a_split_in_warm_up_is_not_counted_as_live(base):
    outcome = run(replace(base, warm_up_only=True))
    assert_right_and_silent(outcome)
    assert not outcome.report["paths"].get("two-stage")


def test_the_fix_follows_changing_sizes_in_compiled_code(base):
    outcome = run(replace(base, fix=True, backend="aot_eager"))
    assert_right_and_silent(outcome)
    assert_two_stages_overlapped(outcome)
    for account in outcome.accounts:
        # Two directions, two stages, and one row or several: no graph is for one size.
        sizes = {rows for step in account.query_rows for rows in step}
        assert 0 < account.graphs <= 8 < len(sizes)


def test_senders_that_disagree_about_the_counts_are_caught_and_do_not_hang(base):
    outcome = run(replace(base, fix=True, counts="own"))
    assert len(outcome.answers) == 25 and not all(outcome.right)
    assert "rank 2 sent 433 rows, 802 sliced" in text(outcome)


def test_strict_mode_ends_the_rank_that_finds_it():
    outcome = run(Setup(), "strict")
    found, *later = outcome.violations
    assert outcome.exit_codes[0] == 1 and "617 sliced" in found["message"]
    # Its peers may see that it is gone before they are killed.
    assert {each["invariant"] for each in later} <= {"collective.stall"}


def test_an_error_in_the_check_stays_out_of_the_ranks(base, monkeypatch):
    monkeypatch.delattr("infersan.instrument.stages.StageLinks.sent")
    monkeypatch.delattr("infersan.instrument.stages.StageLinks.sliced")
    outcome = cluster.run(replace(base, fix=True), internal_errors=3)
    assert all(outcome.right)
    assert "stage.sizes" in [gap["invariant"] for gap in outcome.report["not_covered"]]


def test_a_wire_pads_activations_and_routing_and_trims_the_reply():
    wire = infersan.StageWire(None, 2, 3, pad=True)
    assert wire.publish([[3, 2], [1, 4]], 1) == [[3, 3], [4, 4]]
    held = [torch.ones(2, 4), torch.ones(2, 2, dtype=torch.int32), torch.ones(2, 2)]
    for before, after in zip(held, wire.outgoing(0, 0, *held), strict=True):
        assert after.dtype == before.dtype and after[:, 0].tolist() == [1, 1, 0]
    assert len(wire.incoming(0, torch.ones(3, 4))) == 2
    longest = torch.ones(4, 4)
    assert wire.outgoing(0, 1, longest)[0] is longest
    with pytest.raises(ValueError, match="stage 2"):
        wire.outgoing(0, 2, longest)


def install_fix():
    states = []
    installation.install(["stage-padding"], states.append)
    return states


def without_the_plugin():
    sys.modules["afd_plugin"] = None
    return install_fix()


def test_the_fix_is_absent_without_the_plugin():
    (state,) = in_child(without_the_plugin)
    assert not state.applied and "absent" in state.reason


def with_a_connector_that_pads():
    from afd_plugin.connectors.npu import camp2p

    register = camp2p.direct_register_custom_op

    def register_padding(*, op_func, **options):
        @functools.wraps(op_func)
        def padded(x, *rest):
            context = camp2p.get_forward_context()
            stages = context.additional_kwargs["afd_metadata"].connector.dp_metadata_list
            rows = int(stages[context.ubatch_idx].max_tokens_across_dp_cpu)
            return op_func(torch.nn.functional.pad(x, (0, 0, 0, rows - len(x))), *rest)

        register(op_func=padded, **options)

    camp2p.direct_register_custom_op = register_padding
    return install_fix()


def after_the_operators_exist():
    from afd_plugin.connectors.npu import camp2p

    camp2p._register_camp2p_custom_ops()
    return install_fix()


@needs_plugin
@pytest.mark.parametrize(
    "scenario, applied, words",
    [
        (install_fix, True, "Cost: "),
        (with_a_connector_that_pads, False, "absent"),
        (after_the_operators_exist, False, "did not work"),
    ],
)
def test_the_fix_applies_only_where_it_is_needed_and_works(scenario, applied, words):
    (state,) = in_child(scenario)
    assert state.applied == applied and words in state.reason


def send_with_routing(rows):
    """Later versions of the operator also take routing ids and scales."""
    from afd_plugin.connectors import AFDControlPayload, AFDDPMetadata
    from afd_plugin.connectors.npu import camp2p
    from vllm.forward_context import override_forward_context

    install_fix()
    seen = []

    def body(
        hidden_states: torch.Tensor,
        batch_size: int,
        expert_ids: torch.Tensor,
        expert_scales: torch.Tensor,
    ) -> torch.Tensor:
        seen.extend([len(hidden_states), batch_size, len(expert_ids), len(expert_scales)])
        return hidden_states

    name = "afd_camp2p_send_attn_output"
    camp2p.direct_register_custom_op(op_name=name, op_func=body, dispatch_key="CPU")
    role = SimpleNamespace(role="attention")
    plane = camp2p.CAMP2pAFDControlPlane(SimpleNamespace(afd_config=role, attn_size=2, ffn_size=1))
    plane.update_state_from_dp_metadata(AFDControlPayload({0: AFDDPMetadata([5, 2])}, False, False))
    with override_forward_context(SimpleNamespace(ubatch_idx=0)):
        x = torch.ones(rows, 4)
        returned = getattr(torch.ops.vllm, name)(x, rows, x.int(), x)
    return seen, len(returned)


@needs_plugin
def test_the_fix_pads_routing_and_returns_the_true_rows():
    assert in_child(send_with_routing, 2) == ([5] * 4, 2)


@needs_plugin
def test_the_nccl_connector_is_silent_on_unequal_stages_and_caught_on_wrong_counts():
    healthy = run(Setup(connector="nccl", attention=4, ffn=2))
    assert_right_and_silent(healthy)
    assert_two_stages_overlapped(healthy)
    wrong = run(Setup(connector="nccl", counts="own"))
    assert not all(wrong.right) and "rank 2 sent 433 rows, 802 sliced" in text(wrong)


def create_another_connector(folder):
    os.environ.update(INFERSAN="1", INFERSAN_DIR=str(folder))
    infersan.attach()
    from afd_plugin.connectors import AFDConnectorFactory

    from infersan.instrument import afd

    class Other:
        def __init__(self, *_):
            pass

    AFDConnectorFactory._registry["P2pNcclAFDConnector"] = lambda: Other
    parallel = SimpleNamespace(
        data_parallel_size=1,
        data_parallel_rank=0,
        tensor_parallel_size=1,
        prefill_context_parallel_size=1,
    )
    config = SimpleNamespace(additional_config={"afd": {}}, parallel_config=parallel)
    AFDConnectorFactory.create_connector(0, 0, config)
    afd.recorder_in_use.open("other")


@needs_plugin
def test_a_connector_that_is_not_followed_is_reported(tmp_path):
    in_child(create_another_connector, tmp_path)
    gaps = summarize(read(tmp_path))["not_covered"]
    assert any(gap["invariant"] == "stage.sizes" and "Other" in gap["reason"] for gap in gaps)
