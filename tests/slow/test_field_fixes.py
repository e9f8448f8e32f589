"""The fixes for defects that the scorecard reproduces on unmodified vLLM."""

import dataclasses
import random
import sys
import time
from functools import partial

import pytest

from lab import models
from lab.connectors import store
from lab.engines import disaggregated, driver, hosts
from lab.engines.disaggregated import eventually
from lab.engines.versions import VLLM
from lab.faults import patch
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.scenarios.nixl_transfers import TOKENS, judged, question_for
from lab.scenarios.stores import job, stocked
from lab.scorecard import plays
from lab.scorecard.case import Seen, struck
from lab.scorecard.on_vllm import accepted_counts, loads, nixl, ranks, recurrent
from lab.trial import trial

NEEDS_HOSTS = pytest.mark.skipif(bool(hosts.obstacle()), reason=hosts.obstacle())
NEEDS_V1 = pytest.mark.skipif(VLLM >= (0, 34), reason="the case runs on the V1 runner")
ONLY_0_30 = pytest.mark.skipif(VLLM > (0, 30), reason="later releases lack the defect")
BEFORE_0_36 = pytest.mark.skipif(VLLM >= (0, 36), reason="the defect is repaired upstream")
NO_DEADLINE = pytest.mark.skipif(VLLM >= (0, 35), reason="it checks the lease itself")
ARRIVE_BY, LOADED = "infersan_arrive_by", "vllm:external_prefix_cache_hits_total"
DEFECTS = [
    *(
        pytest.param(scenario, "parked-loads", "step.progress", False, marks=ONLY_0_30)
        for scenario in (loads.load_behind_the_head, loads.no_room_for_drafts)
    ),
    pytest.param(
        accepted_counts.permuted_twice, "accepted-counts", "state.continuity", False, marks=NEEDS_V1
    ),
    pytest.param(nixl.lapsed_lease, "lapsed-lease", "transfer.lease", False, marks=NO_DEADLINE),
    pytest.param(
        loads.device_not_rewound, "rejected-load", "step.inputs", False, marks=BEFORE_0_36
    ),
    pytest.param(
        loads.placeholders_kept, "rejected-load", "transfer.outcome", True, marks=BEFORE_0_36
    ),
    pytest.param(
        recurrent.smaller_group, "state-chunks", "state.continuity", False, marks=NEEDS_V1
    ),
    pytest.param(
        ranks.layout_guessed,
        "lone-shard",
        "collective.agreement",
        False,
        marks=[NEEDS_HOSTS, BEFORE_0_36],
    ),
]


def played(scenario, **env):
    (case,) = (c for c in sys.modules[scenario.__module__].CASES if c.play is scenario)

    def play(defective):
        struck()  # with its fix, a defect may never strike
        return scenario(defective)

    return plays.play(dataclasses.replace(case, play=play, env=case.env | env), "1", True)


@pytest.mark.parametrize(("scenario", "fix", "rule", "hinted"), DEFECTS)
def test_the_answer_is_wrong_and_named_without_the_fix(scenario, fix, rule, hinted):
    run = played(scenario)
    assert run.seen.wrong or run.seen.hung
    assert (run.violations[0].invariant, run.violations[0].fix) == (rule, fix if hinted else "")


@pytest.mark.parametrize(("scenario", "fix", "rule", "hinted"), DEFECTS)
def test_the_answer_is_right_and_silent_with_the_fix(scenario, fix, rule, hinted):
    run = played(scenario, INFERSAN_FIXES=fix)
    is_logged = scenario is nixl.lapsed_lease  # the lease still runs out
    assert (run.seen, run.violations, run.errors) == (Seen(logged=is_logged), [], [])
    assert run.checks


@NO_DEADLINE
def test_only_a_prompt_that_arrives_late_is_not_loaded(tmp_path):
    env = {"INFERSAN": "1", "INFERSAN_FIXES": "lapsed-lease"}
    changes = {"timely": {}, "late": {ARRIVE_BY: 1}, "garbled": {ARRIVE_BY: "soon"}}
    loaded = {}
    with disaggregated.pair(tmp_path, env=env) as pair:
        for name, change in changes.items():
            question, before = question_for(name), pair.consumer.metric(LOADED)
            params = pair.prefill(name, question)
            assert params[ARRIVE_BY] > time.time()
            got = pair.decode(name, question, params | change, TOKENS)
            assert judged(pair, name, question, got).is_right
            loaded[name] = pair.consumer.metric(LOADED) > before
        assert eventually(lambda: pair.producer.metric("vllm:kv_cache_usage_perc") == 0)
        assert pair.violations() == []
    assert loaded == {"timely": True, "late": False, "garbled": True}


def shared_load(policy, **options):
    """Others hit the blocks of a load that fails each time: in its step, the next, and later."""

    @patch("lab.connectors.store:Store.update_state_after_alloc")
    def _(update, _, args, kwargs):
        update(*args, **kwargs)
        (args[0].kv_transfer_params or {}).pop("tried", None)

    text = prompt(1, 100)
    jobs = [job("bystander", prompt(2, 20)), job("victim", text, sync=True, lose=1)]
    for wait in 0, 1, 5:
        jobs.append(driver.Job(f"sharer-{wait}", text + prompt(3 + wait, 9), 8, wait=wait))
    right = {one.name: oracle.greedy(models.tiny("llama"), one.prompt, 8) for one in jobs}
    llm = stocked([text], kv_transfer_config=store.config(policy), **options)
    results = driver.run(llm, jobs, max_steps=200)
    return {name: got.finish_reason for name, got in results.items() if got.tokens != right[name]}


@pytest.mark.parametrize("runs_ahead", [False, True], ids=["sync", "async"])
def test_all_who_share_a_load_that_always_fails_are_answered_rightly(runner, runs_ahead):
    scenario = partial(shared_load, "recompute", async_scheduling=runs_ahead)
    run = trial(scenario, "1", {**runner.env, "INFERSAN_FIXES": "auto"})
    assert (run.value, run.violations) == ({}, [])
    assert run.interventions.get("rejected-load") or VLLM >= (0, 36)


def test_a_failed_load_is_still_an_error_under_the_default_policy():
    scenario = partial(shared_load, "fail", async_scheduling=False)
    run = trial(scenario, "1", {"INFERSAN_FIXES": "rejected-load"})
    assert run.value == {"victim": "error", "sharer-0": "error"}
    assert run.interventions == {}


@ONLY_0_30
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_loads_and_undecided_lookups_that_crowd_a_small_pool_all_end_rightly(policy):
    def scenario():
        draw, model = random.Random(0), models.tiny("llama")
        texts = [prompt(n, draw.randint(70, 200)) for n in range(12)]
        llm = stocked(
            texts[1::2], num_gpu_blocks_override=12, max_model_len=256, scheduling_policy=policy
        )
        jobs = [job(f"job-{n}", text, undecided=draw.randint(0, 3)) for n, text in enumerate(texts)]
        results = driver.run(llm, jobs, max_steps=600).values()
        return [got.tokens for got in results], [oracle.greedy(model, text, 8) for text in texts]

    run = trial(scenario, "1", {"INFERSAN_FIXES": "parked-loads"})
    tokens, right = run.value
    assert (tokens, run.violations) == (right, [])
    assert run.report["checks"]["transfer.outcome"]
    assert run.interventions["parked-loads"]
