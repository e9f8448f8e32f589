"""A connector that infersan knows only by vLLM's base interface, in a real engine."""

import os
import signal
import time
from types import SimpleNamespace

import pytest
from vllm import SamplingParams

from infersan.catalog import TRANSFER_RULES
from infersan.instrument.vllm.transfer.scheduler_side import ORDERS
from infersan.invariants.transfer import manifests
from infersan.records import Transfer
from infersan.trace.reader import read
from lab import models
from lab.connectors import store
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import patch, worker
from lab.faults.transfers import gpu_checksums
from lab.models import oracle
from lab.scenarios import stores
from lab.scenarios.defects import prompt
from lab.scenarios.stores import job, stocked
from lab.trial import trial

SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
PROMPT = prompt(1, 100)
from_036 = pytest.mark.skipif(VLLM < (0, 36), reason="earlier releases lack it")


def test_loads_and_saves_with_preemption_aborts_and_reported_failures_are_silent(runner):
    prompts = [prompt(9, 40) + prompt(seed, 30 + 9 * seed) for seed in range(5)]

    def scenario():
        right = [oracle.greedy(models.tiny("llama"), tokens, 40) for tokens in prompts]
        llm = stocked(prompts, num_gpu_blocks_override=12, max_model_len=192)
        jobs = [job(f"job-{i}", tokens, 40) for i, tokens in enumerate(prompts)]
        jobs[1] = job("job-1", prompts[1], 40, lose=1)
        aborted = Job("aborted", prompts[4], 40, abort_after=1)
        results = driver.run(llm, [aborted, *jobs])
        return [results[one.name].tokens for one in jobs] == right, store.moved

    run = trial(scenario, "contain", runner.env)
    right, moved = run.value
    assert right and moved["load"] >= 5 and moved["save"] >= 5
    assert run.violations == []
    assert min(run.report["checks"][f"transfer.{rule}"] for rule in ("order", "lease")) >= 5
    assert any("no manifest" in gap["reason"] for gap in run.report["not_covered"])
    story = [r.event for r in run.records if isinstance(r, Transfer) and r.request == "job-0"]
    assert story[:4] == ["issued", "landed", "credited", "read"]


@pytest.mark.skipif(VLLM < (0, 33), reason="earlier releases start each load at once")
def test_a_load_that_waits_for_the_last_step_on_its_blocks_is_silent():
    """vLLM does so for HiSparse, whose pages go back to the pool while a step still uses them."""

    def scenario():
        model, hog = models.tiny("llama"), prompt(4, 180)
        right, answer = oracle.greedy(model, PROMPT, 8), oracle.greedy(model, hog, 8)
        llm = stocked([PROMPT], num_gpu_blocks_override=7, max_model_len=192)
        llm.llm_engine.engine_core.engine_core.scheduler.defer_async_loads = True
        patch(f"{SCHEDULER}._request_blocks_can_be_freed")(lambda *_: True)
        deferred = set()

        @patch(f"{SCHEDULER}._drain_deferred_loads")
        def _(drain, scheduler, args, kwargs):
            deferred.update(scheduler.deferred_loads)
            return drain(*args, **kwargs)

        stops = Job("hog", hog, 10, params={"stop_token_ids": [max(answer, key=answer.index)]})
        results = driver.run(llm, [stops, Job("victim", PROMPT, 8, wait=1)])
        return results["victim"].tokens == right, len(deferred)

    run = trial(scenario, "1")
    assert (run.value, run.violations) == ((True, 1), [])


def test_a_manifest_travels_with_any_connectors_parameters():
    run = trial(stores.handed_over, "contain", {"INFERSAN_DEEP": "1"})
    assert run.value["tokens"] == run.value["oracle"]
    found = [(v["invariant"], v["requests"], v["action"]) for v in run.violations]
    assert found == [("transfer.content", ["victim"], "recomputed")]
    assert run.report["checks"]["transfer.content"] == 2


def test_report_mode_loads_sums_and_offers_without_waiting_for_a_frozen_checker():
    def scenario():
        llm = stocked([prompt(2, 8)])  # held, since an engine's end does wait for its checker
        stores.stocked = lambda *_: llm
        [run] = read(os.environ["INFERSAN_DIR"])
        checker, began = run.processes[0].info["checker"], time.monotonic()
        os.kill(checker, signal.SIGSTOP)
        try:
            stores.handed_over()
            return time.monotonic() - began
        finally:
            os.kill(checker, signal.SIGCONT)

    run = trial(scenario, "report", {"INFERSAN_DEEP": "1", "INFERSAN_WAIT_SECONDS": "30"})
    assert run.value < 30 and run.report["runs"][0]["fully_checked"]
    found = [(v["invariant"], v["requests"]) for v in run.violations]
    assert found == [("transfer.content", ["victim"])]
    assert run.report["checks"]["transfer.content"] == 2


def test_a_manifest_names_the_rule_that_its_request_broke():
    def scenario():
        llm, suspects = stocked([]), []
        recorder = llm.llm_engine.engine_core.engine_core.scheduler._infersan._recorder
        offer = {"kv_transfer_params": {"do_remote_decode": True}}
        params = SamplingParams(max_tokens=8, ignore_eos=True, extra_args=offer)
        worker.stale_position()
        for seed, name in enumerate(["victim", "sound"]):
            llm.llm_engine.add_request(name, {"prompt_token_ids": prompt(seed, 100)}, params)
            while not (ended := [each for each in llm.llm_engine.step() if each.finished]):
                recorder.sync()
            suspects.append(manifests.decode(ended[0].kv_transfer_params["infersan"]).suspect)
        return suspects

    assert trial(scenario, "report").value == ["step.inputs", ""]


@pytest.mark.parametrize(
    ("kernel", "env", "rule"),
    [
        (True, {}, "transfer.content"),
        (False, {"INFERSAN_DEEP": "1"}, "transfer.content"),
        (False, {}, "transfer.lease"),  # by the seal, which is of one of the two layers
        (True, {"INFERSAN_SKIP": "transfer.content"}, "transfer.lease"),
    ],
)
def test_layers_that_change_places_are_contained(kernel, env, rule):
    def scenario():
        if kernel:
            gpu_checksums()
        return stores.swapped_layers()

    run = trial(scenario, "contain", env)
    assert run.value["tokens"] == run.value["oracle"]
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [(rule, ["victim"])]


@from_036
def test_verdicts_leave_with_an_output_that_waits_for_vllms_own_checksums():
    """vLLM refuses `enable_kv_checksum` on a CPU, so only its wrapper is real here."""

    def scenario():
        waits = []
        checksums = SimpleNamespace(copy_event=SimpleNamespace(synchronize=lambda: waits.append(1)))

        @patch("vllm.v1.worker.gpu.kv_connector:ActiveKVConnector.add_kv_checksums")
        def _(add, connector, args, kwargs):
            connector._kv_checksums = checksums
            return add(*args, **kwargs)

        return stores.handed_over(), len(waits)

    run = trial(scenario, "contain", {"INFERSAN_DEEP": "1"})
    answers, waits = run.value
    assert waits and answers["tokens"] == answers["oracle"]
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [
        ("transfer.content", ["victim"])
    ]


@from_036
@pytest.mark.parametrize(
    ("connector", "rules"), [("Store", ["transfer.lease"]), ("OrderedStore", [])]
)
def test_only_an_ordered_load_may_fill_blocks_that_a_step_still_writes(connector, rules):
    def scenario():
        model, hog = models.tiny("llama"), prompt(4, 180)
        answer = oracle.greedy(model, hog, 8)
        small = {"num_gpu_blocks_override": 7, "max_model_len": 192}
        llm = stocked([PROMPT], kv_transfer_config=store.config(connector=connector), **small)
        llm.llm_engine.engine_core.engine_core.scheduler.defer_block_free = False
        stops = Job("hog", hog, 10, params={"stop_token_ids": [max(answer, key=answer.index)]})
        driver.run(llm, [stops, Job("victim", PROMPT, 8, wait=1)])

    assert [v["invariant"] for v in trial(scenario, "1").violations] == rules


@from_036
def test_a_group_that_is_not_loaded_for_the_adopted_prefix_is_not_expected():
    def scenario():
        expected = []
        patch("lab.connectors.store:Store.get_loaded_kv_cache_group_ids_for_prefix")(lambda *_: ())

        @patch(f"{SCHEDULER}.update_from_output")
        def _(update, _, args, kwargs):
            orders = getattr(args[0], ORDERS, None)
            expected.extend(load.blocks for load in (orders.loads if orders else ()))
            return update(*args, **kwargs)

        driver.run(stocked([PROMPT]), [job("victim", PROMPT)])
        return expected

    assert trial(scenario, "1").value == [([],)]


@from_036
def test_the_prefill_benchmarks_connector_is_followed_and_its_data_is_not_vouched_for():
    def scenario():
        extra = {"uncached_prompt_tokens": 10}
        bench = {"kv_connector": "PrefillBenchConnector", "kv_role": "kv_both"}
        config = {**bench, "kv_connector_extra_config": extra}
        llm = driver.start(
            models.tiny("llama"), kv_transfer_config=config, enable_prefix_caching=False
        )
        driver.run(llm, [Job("bench", PROMPT, 4)])

    run = trial(scenario, "contain")
    assert (run.violations, run.report["checks"]["transfer.outcome"]) == ([], 1)
    gaps = run.report["not_covered"]
    blind = {gap["invariant"] for gap in gaps if "PrefillBenchConnector" in gap["reason"]}
    assert blind == {*TRANSFER_RULES}


def ignore_failures():
    patch(f"{SCHEDULER}._handle_invalid_blocks")(lambda *_: set())


def skip_the_wait():
    @patch(f"{SCHEDULER}.schedule")
    def _(schedule, scheduler, args, kwargs):
        waiting = (r for r in scheduler.requests.values() if "REMOTE" in r.status.name)
        scheduler.finished_recving_kv_req_ids.update(request.request_id for request in waiting)
        return schedule(*args, **kwargs)

    @patch(f"{SCHEDULER}._update_from_kv_xfer_finished")
    def _(update, scheduler, args, kwargs):
        args[0].finished_recving = None  # vLLM asserts that the request is still waiting
        return update(*args, **kwargs)


@pytest.mark.parametrize(
    ("fault", "params", "rule", "action"),
    [
        (ignore_failures, {"lose": 1}, "transfer.outcome", "recomputed"),
        (ignore_failures, {"lose": 1, "sync": True}, "transfer.outcome", "failed"),
        (skip_the_wait, {}, "transfer.order", "recomputed"),
    ],
)
def test_a_load_that_is_read_though_it_did_not_arrive_is_contained(fault, params, rule, action):
    def scenario():
        right = oracle.greedy(models.tiny("llama"), PROMPT, 8)
        llm = stocked([PROMPT])
        fault()
        result = driver.run(llm, [job("victim", PROMPT, **params)])["victim"]
        return result.tokens == right, len(result.tokens), result.finish_reason

    reported = trial(scenario, "report")
    assert reported.value == (False, 8, "length")
    assert [(v["invariant"], v["requests"]) for v in reported.violations] == [(rule, ["victim"])]
    assert reported.violations[0]["tokens_escaped"] == 8

    contained = trial(scenario, "contain")
    assert contained.value == ((True, 8, "length") if action != "failed" else (False, 0, "error"))
    assert [(v["invariant"], v["action"]) for v in contained.violations] == [(rule, action)]


def test_a_token_in_flight_when_its_load_is_found_to_have_failed_is_withheld(runner):
    """Stock vLLM takes the request back to the failed block, and before 0.36 still sends that
    token."""

    def scenario():
        right = oracle.greedy(models.tiny("llama"), PROMPT, 8)
        llm = stocked([PROMPT], async_scheduling=True)
        return driver.run(llm, [job("victim", PROMPT, lose=1, sync=True)])["victim"].tokens == right

    contained = trial(scenario, "contain", runner.env)
    found = [(v["invariant"], v["action"], v["tokens_escaped"]) for v in contained.violations]
    expected = [("transfer.outcome", "recomputed", 0)] if VLLM < (0, 36) else []
    assert (contained.value, found) == (True, expected)


@pytest.mark.skipif(VLLM > (0, 30), reason="later releases serve the loaded request first")
def test_a_queue_that_is_stuck_behind_a_finished_loads_blocks_is_a_stall():
    def scenario():
        head, loaded = prompt(1, 200), prompt(2, 200)
        llm = stocked([loaded], num_gpu_blocks_override=12, max_model_len=256)
        with pytest.raises(driver.StepLimitReached):
            driver.run(llm, [job("head", head, undecided=1), job("loaded", loaded)], max_steps=20)
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            llm.llm_engine.step()

    (violation,) = trial(scenario, "1", {"INFERSAN_STALL_SECONDS": "2"}).violations
    assert (violation["invariant"], violation["requests"]) == ("step.progress", ["head", "loaded"])


def test_a_save_that_never_ends_is_a_stall():
    def scenario():
        llm = stocked([])
        driver.run(llm, [job("victim", PROMPT, stuck=True)])
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            llm.llm_engine.step()

    (violation,) = trial(scenario, "1", {"INFERSAN_STALL_SECONDS": "2"}).violations
    assert (violation["invariant"], violation["requests"]) == ("step.progress", ["victim"])
    assert "the send of" in violation["message"]
