"""The graph rules in a real engine with a stand-in for the graphs, which a CPU does not have."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from infersan.events.graphs import GraphKey
from infersan.instrument.torch import graphs
from infersan.instrument.torch.captured_tensors import CapturedTensors
from lab import models
from lab.engines import driver, graph_standin
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import mishaps, patch
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial

TEXT = prompt(1, 40)
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
ENV = {**V2, "INFERSAN_DEEP": "1"}


def answer(kind="llama", frozen=None):
    right = oracle.greedy(models.tiny(kind), TEXT, 8)
    llm = graph_standin.start(models.tiny(kind), frozen)
    return driver.run(llm, [Job("victim", TEXT, 8)])["victim"].tokens == right


def found(run):
    return [(each["invariant"], each["requests"], each["action"]) for each in run.violations]


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_run_without_the_graph_leaves_the_cache_and_the_state_as_they_were(kind):
    run = trial(lambda: answer(kind), "contain", ENV)
    assert run.value and run.violations == []
    assert min(run.report["checks"][f"graph.{rule}"] for rule in ("shadow", "batch")) >= 6


def test_a_graph_that_differs_from_its_code_is_given_up_and_its_request_recomputed():
    run = trial(lambda: answer(frozen=lambda hidden: hidden.roll(1, -1)), "contain", ENV)
    assert run.value
    assert found(run) == [("graph.shadow", ["victim"], "recomputed")]
    assert "fallback" in run.violations[0]["details"][-1]


def test_a_rank_whose_checks_broke_still_runs_the_second_pass_that_its_peers_wait_in():
    def scenario():
        model, text, passes = models.tiny("hybrid"), TEXT[:20], []
        right, llm = oracle.greedy(model, text, 4), graph_standin.start(model)
        llm.watch._shadow._has_peers = True
        mishaps.sabotage("infersan.instrument.vllm.worker.graphs:GraphWatch._check_batch")
        mishaps.sabotage("infersan.instrument.vllm.worker.graph_shadow:Shadow._states")
        layers = llm.watch._runner.get_model().modules()
        last = [layer for layer in layers if "RMSNorm" in type(layer).__name__][-1]
        last.register_forward_hook(lambda *_: passes.append(None))
        return driver.run(llm, [Job("victim", text, 4)])["victim"].tokens == right, len(passes)

    run = trial(scenario, "1", ENV, internal_errors=2)
    assert (run.value, run.violations) == ((True, 1 + 3 * 2), [])


def decode(llm, rows):
    driver.run(llm, [Job(str(row), prompt(row, 5), 3) for row in range(rows)])


def test_half_a_batch_in_two_micro_batches_is_sound_unless_its_table_is_elsewhere():
    def scenario():
        llm = graph_standin.start(models.tiny("llama"), before_capture=graph_standin.in_halves)
        decode(llm, graph_standin.ROWS // 2)

        @patch("vllm.v1.attention.backends.cpu_attn:CPUAttentionMetadataBuilder.build")
        def _(build, _, args, kwargs):
            built = build(*args, **kwargs)
            built.block_table = built.block_table.clone()
            return built

        driver.run(llm, [Job("victim", TEXT, 2)])

    run = trial(scenario, "1", V2)
    assert found(run) == [("graph.batch", ["victim"], "reported")]
    assert "block_table" in run.violations[0]["actual"]
    assert run.report["checks"]["graph.batch"] == 3


def test_drafts_that_the_device_trims_need_only_fit_the_graph_once_trimmed():
    def trim(runner):
        """As under adaptive verification, each row's count is its bound of six."""
        prepare = runner.prepare_attn

        def on_batch(batch):
            llms[0].watch._reader._is_adaptive = True
            bounds = batch.num_scheduled_tokens.clip(min=6)
            return prepare(dataclasses.replace(batch, num_scheduled_tokens=bounds))

        runner.prepare_attn = on_batch

    def scenario():
        key = GraphKey(tokens=4, rows=8, longest=6, uniform=False, adapters=0)
        llms.append(graph_standin.start(models.tiny("llama"), key=key, before_capture=trim))
        decode(llms[0], 4)
        decode(llms[0], 5)

    llms = []
    run = trial(scenario, "1", {**V2, "INFERSAN_SKIP": "step.inputs"})
    assert [violation["actual"] for violation in run.violations] == ["5 rows with 5 tokens"]


def test_an_idle_ranks_graph_must_not_read_the_state_slots_of_its_last_batch():
    def scenario():
        llm = graph_standin.start(models.tiny("hybrid"))
        worker = llm.llm_engine.model_executor.driver_worker.worker
        for stale in (0, 5, 0):
            decode(llm, 1)
            with torch.inference_mode():
                next(iter(llm.graph._infersan_captured.states.values()))[0][0] = stale
            worker.execute_dummy_batch()

    (violation,) = trial(scenario, "1", V2).violations
    assert (violation["invariant"], violation["actual"]) == ("device.slots", "block 5")


@pytest.mark.skipif(VLLM >= (0, 34), reason="it has no V1 runner")
def test_the_v1_runner_asks_for_no_graph_in_a_step_that_is_ordered_so():
    def scenario():
        llm, allowed = driver.start(models.tiny("llama")), []

        @patch("vllm.v1.cudagraph_dispatcher:CudagraphDispatcher.dispatch")
        def _(dispatch, _, args, kwargs):
            allowed.append([mode.name for mode in kwargs.get("valid_modes") or ()])
            return dispatch(*args, **kwargs)

        driver.run(llm, [Job("before", TEXT, 1)])
        llm.llm_engine.engine_core.engine_core.scheduler._infersan._actions.avoid_graphs(None)
        driver.run(llm, [Job("after", TEXT, 1)])
        return allowed

    assert trial(scenario, "contain", {"VLLM_USE_V2_MODEL_RUNNER": "0"}).value == [[], ["NONE"]]


def settle(rows, dispatches):
    """What two data-parallel ranks with these many decodes run, by vLLM's own vote."""
    from vllm.config import CUDAGraphMode, ParallelConfig
    from vllm.v1.worker.gpu import dp_utils
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

    from infersan.instrument.vllm.worker import runner_v2

    config, votes, outcomes = ParallelConfig(), {}, {}
    config.enable_dbo = True
    for rank in (0, 1, 0):  # the first call only casts that rank's vote

        def vote(tensor, rank=rank, **_):
            votes[rank] = tensor.clone()
            tensor.copy_(sum(votes.values()))

        def dispatch(reqs, tokens, *_, num_ubatches=1, rank=rank, **__):
            sizes = (CUDAGraphMode.FULL, 64, 64)
            sizes = (CUDAGraphMode.NONE, tokens, reqs) if dispatches[rank] == "none" else sizes
            return BatchExecutionDescriptor(*sizes, num_ubatches=num_ubatches)

        reader = SimpleNamespace(
            is_ordered_eager=dispatches[rank] == "ordered",
            rank=SimpleNamespace(kind="live"),
            guard=SimpleNamespace(on=False),
            runner=SimpleNamespace(dp_size=2),
        )
        group = SimpleNamespace(cpu_group=None, cpu_all_reduce_=vote)
        args = SimpleNamespace(dispatch=dispatch), rows[rank], rows[rank], 1, 2, rank
        kwargs = {"parallel_config": config, "allow_ubatching": True, "uniform_decode": True}
        with (
            mock.patch.object(runner_v2, "_running", lambda reader=reader: reader),
            mock.patch.object(dp_utils, "get_dp_group", lambda group=group: group),
            mock.patch("torch.distributed.all_reduce", vote),
        ):
            ran, sync = runner_v2.on_dispatch(dp_utils.dispatch_cg_and_sync_dp)(*args, **kwargs)
        outcomes[rank] = ran.cg_mode.name, ran.num_ubatches, sync.num_tokens_across_dp.tolist()
    return outcomes[0], outcomes[1]


def test_one_replicas_fallback_takes_its_data_parallel_peers_with_it():
    def scenario():
        return [settle([40, 60], [first, "graph"]) for first in ("graph", "ordered", "none")]

    usual, fallback, alone = isolated(scenario, env={"INFERSAN": "0"})
    assert usual == (("FULL", 2, [64, 64]),) * 2
    assert fallback == (("NONE", 1, [40, 60]),) * 2
    assert alone[0] != alone[1]  # as they would be if a rank merely had no graphs


@pytest.mark.parametrize("ends", [["capture_end"], ["capture_end_pre", "capture_end_post"]])
def test_a_capture_ends_once_by_whichever_method(ends, monkeypatch):
    class InHalves(graph_standin.Graph):
        def capture_end(self):
            self.capture_end_pre()
            self.capture_end_post()

        capture_end_pre = capture_end_post = lambda _: None

    context, observer = SimpleNamespace(captured=None), mock.Mock()
    monkeypatch.setattr(graphs, "_watch", SimpleNamespace(context=context))
    monkeypatch.setattr(graphs, "_observer", lambda: observer)
    graphs.hook(InHalves)
    graph = InHalves()
    graph.capture_begin()
    assert context.captured == []
    for name in ends:
        getattr(graph, name)()
    assert (context.captured, observer.captured.call_count) == (None, 1)


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
        self.scratch = [torch.zeros(4)]
        self.window = self.scratch[0][1:]


def reload(holder):
    holder.old, holder.layer.weight.data = holder.layer.weight.data, torch.zeros(2, 2)


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda holder: holder.layer.weight.data.add_(1), []),
        (lambda holder: setattr(holder, "window", None), []),
        (reload, [("model.layer.weight", "moved")]),
        (lambda holder: holder.scratch[0].resize_(1 << 20), [("model.window", "resized")]),
        (
            lambda holder: (holder.scratch.clear(), delattr(holder, "window")),
            [("model.window", "freed")],
        ),
    ],
    ids=["in-place", "view-dropped", "moved", "resized", "freed"],
)
def test_only_memory_that_has_gone_elsewhere_is_a_loss(change, lost):
    holder = Holder()
    residents = CapturedTensors(lambda: {"model": holder}, "cpu")
    change(holder)
    residents.look_for_freed(0)
    residents.look_for_moved(0)
    assert [(loss.name, loss.fate) for loss in residents.losses] == lost
