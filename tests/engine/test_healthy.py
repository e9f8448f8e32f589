"""A healthy engine with real models: silent, checked, recorded, and unchanged by being watched."""

import functools
import gc
import sys
import weakref

import pytest

from infersan.instrument.vllm.scheduler.queues import SchedulerQueues
from infersan.records import Admitted, Forward, Step
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.gaps import particular
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.standin import Engine, NullModel, Setup
from lab.trial import trial

SHARED = prompt(1, 70)
JOBS = [
    Job("first", SHARED + prompt(2, 20), 24),
    Job("same-step", SHARED + prompt(3, 25), 24),
    Job("one-token", [9], 24, wait=1),
    Job("aborted", prompt(4, 150), 24, abort_after=4),
    Job("repeats", prompt(5, 6) * 10, 24, wait=1),
    Job("whole-hit", SHARED[:65], 8, wait=2),
]
PICKY = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 20,
    "seed": -3,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.3,
}
TIGHT = {"max_model_len": 192, "max_num_batched_tokens": 128, "long_prefill_token_threshold": 96}
SETUPS = {
    "full": ("llama", {"num_gpu_blocks_override": 9}),
    "full-sync": ("llama", {"num_gpu_blocks_override": 9, "async_scheduling": False}),
    "sliding": ("sliding", {"num_gpu_blocks_override": 9}),
    "two-groups": ("mixed", {"num_gpu_blocks_override": 16}),
    "drafts": ("llama", {"num_gpu_blocks_override": 7, "speculative_config": driver.ngram(3)}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_crowded_traffic_is_right_and_silent(setup, runner):
    kind, options = SETUPS[setup]
    if setup == "drafts" and not runner.has_ngram:
        pytest.skip("this runner has no prompt-lookup drafter")

    def scenario():
        model = models.tiny(kind)
        right = {job.name: oracle.greedy(model, job.prompt, job.tokens) for job in JOBS}
        results = driver.run(driver.start(model, **TIGHT, **options), JOBS)
        return {name: (results[name].tokens, right[name]) for name in right}

    run = trial(scenario, "strict", runner.env)
    for name, (tokens, right) in run.value.items():
        assert tokens == (right[: len(tokens)] if name == "aborted" else right)
    assert run.violations == []
    assert particular(run.report) == []
    checks = run.report["checks"]
    unused = ("spec.rollback", "state.continuity", "device.indices", "graph.", "weights.")
    unused += ("model.",)  # so full a cache has no room for a replay
    assert [rule for rule in checks if not checks[rule] and not rule.startswith(unused)] == []
    assert (checks["spec.rollback"] > 0) == (setup == "drafts")
    names = [record.request for record in run.records if isinstance(record, Admitted)]
    assert run.report["paths"]["preemption"] >= len(names) - len(set(names)) > 0
    assert ("speculation" in run.report["paths"]) == (setup == "drafts")


def sampled_with_everything():
    jobs = [
        Job("picky", prompt(1, 40), 6, params=PICKY),
        Job("biased", prompt(2, 30), 3, params={"logit_bias": {7: 2.0}, "min_tokens": 2}),
        Job("twins", prompt(3, 40), 4, params={"n": 2, "temperature": 1, "seed": 5}, wait=1),
        Job("scored", prompt(1, 40), 4, params={"prompt_logprobs": 1, "bad_words": ["a"]}),
        Job("allowed", prompt(4, 9), 9, params={"allowed_token_ids": [3, 4, 5]}),
    ]
    return driver.run(driver.start(models.tiny("llama")), jobs)


def test_every_kind_of_sampling_state_is_silent_and_unchanged(runner):
    run = trial(sampled_with_everything, "1", runner.env)
    assert run.violations == []
    assert run.value == isolated(sampled_with_everything, env=runner.env)


def test_steps_are_recorded_with_phase_sizes_and_path_apart_from_other_runs(runner):
    def scenario():
        llm = driver.start(models.tiny("llama"), async_scheduling=False)
        driver.run(llm, [Job("a", prompt(1, 40), 4), Job("b", prompt(2, 10), 2, wait=1)])
        llm.collective_rpc("execute_dummy_batch")

    run = trial(scenario, "1", runner.env)
    names = {r.sequence: r.request for r in run.records if isinstance(r, Admitted)}
    steps = [r for r in run.records if isinstance(r, Step) and r.sequences]
    assert [(s.phase, [names[n] for n in s.sequences], s.starts, s.counts) for s in steps] == [
        ("prefill", ["a"], [0], [40]),
        ("mixed", ["a", "b"], [40, 0], [1, 10]),
        ("decode", ["a", "b"], [41, 10], [1, 1]),
        ("decode", ["a"], [42], [1]),
    ]
    forwards = [record for record in run.records if isinstance(record, Forward)]
    assert [
        (f.step, f.path, f.rows, f.tokens, f.padded_tokens) for f in forwards if f.kind == "live"
    ] == [(s.step, "eager", len(s.counts), sum(s.counts), sum(s.counts)) for s in steps]
    assert forwards[-1].kind == "dummy"
    assert (run.report["steps"], run.report["paths"]) == (4, {"eager": 4})


def test_with_the_flag_off_nothing_is_patched_or_written(tmp_path):
    def scenario():
        sys.modules.pop("infersan.checker", None)  # other tests import it before the fork
        llm = driver.start(models.tiny("llama"))
        driver.run(llm, JOBS[2:3])
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        return (
            "infersan.plugin" in sys.modules,
            [*vars(scheduler)],
            "infersan.checker" in sys.modules,
        )

    loaded, attributes, monitored = isolated(scenario, env={"INFERSAN_DIR": str(tmp_path)})
    assert loaded and not monitored
    assert "schedule" not in attributes
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_value_stops_start_up_and_lists_the_right_ones():
    with pytest.raises(ValueError, match=r"contain.*strict"):
        isolated(functools.partial(driver.start, models.tiny("llama")), env={"INFERSAN": "contian"})


def test_hooks_do_not_keep_a_scheduler_or_a_runner_alive(runner):
    def scenario():
        llm = driver.start(models.tiny("llama"))
        driver.run(llm, JOBS[2:3])
        core = llm.llm_engine.engine_core.engine_core
        parts = core.scheduler, core.model_executor.driver_worker.worker.model_runner
        references = [weakref.ref(part) for part in parts]
        llm.llm_engine.engine_core.shutdown()
        del llm, core, parts
        gc.collect()
        return [reference() is None for reference in references]

    assert trial(scenario, "1", runner.env).value == isolated(scenario, env=runner.env)


@pytest.mark.skipif(VLLM < (0, 35), reason="earlier CPU workers send no invented steps")
def test_the_invented_steps_of_warm_up_are_recorded_apart_and_not_judged():
    def scenario():
        driver.run(driver.start(models.tiny("llama"), enforce_eager=False), JOBS[2:3])

    run = trial(scenario, "strict")
    assert run.report["not_live"]["warmup"] > 0
    assert run.report["checks"]["step.inputs"] == run.report["steps"] == JOBS[2].tokens


def test_a_pooling_model_whose_rows_yield_no_token_is_silent(runner):
    def scenario():
        options = {"runner": "pooling", "convert": "embed", "max_num_batched_tokens": 64}
        llm = driver.start(models.tiny("llama"), **options)
        for _ in range(2):
            llm.embed([{"prompt_token_ids": job.prompt} for job in JOBS[:3]], use_tqdm=False)

    run = trial(scenario, "strict", runner.env)
    assert run.report["checks"]["kv.identity"] > 0


@pytest.mark.skipif(VLLM < (0, 36), reason="earlier releases hold no prefills")
def test_the_watchdog_is_not_owed_a_prefill_that_the_ranks_hold_back():
    def scenario():
        from vllm.v1.core.sched.dp_prefill_hold import PrefillHold

        setup = Setup(chunk_threshold=16, async_scheduling=False)
        engine, seen = Engine(setup, NullModel(setup)), []
        scheduler = engine.core.scheduler
        scheduler.prefill_hold = PrefillHold(scheduler)
        engine.add(engine.request("decode", [1], 50))
        engine.add(engine.request("prefill", range(200), 1))
        for scheduler.prefill_hold.hold in False, True, False:
            engine.step()
            owed = [pending.request for pending in SchedulerQueues(scheduler).census()]
            seen.append((scheduler.requests["prefill"].num_computed_tokens, owed))
        return seen

    both = ["decode", "prefill"]
    assert isolated(scenario, env={"INFERSAN": "0"}) == [(16, both), (16, ["decode"]), (32, both)]
