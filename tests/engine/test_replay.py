"""`model.replay` in a real engine."""

import random
from functools import partial

import pytest
import torch

import infersan
from infersan.events import CacheGroup, CacheLayout
from infersan.instrument.vllm.replay.blocks import SpareBlocks
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import model as faults
from lab.features import unchanged
from lab.scenarios.audits import ANSWER, auditor_of, crowd, served, status
from lab.trial import trial

V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
EAGERLY = {**V2, "INFERSAN_AUDIT": "100%"}
CHECKED = ("model.replay", "kv.written", "step.inputs")
ATTENTION = "model.layers.1.self_attn"
newest = pytest.mark.skipif(VLLM < (0, 36), reason="the later release covers this")


def start(kind="llama", **options):
    return driver.start(models.tiny(kind), **{"max_num_batched_tokens": 96, **options})


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.get_model()


@pytest.mark.by_release
def test_replays_show_in_no_answer_and_in_no_metric():
    """The pool is small enough for evictions and preemptions, and every slot is taken."""

    def scenario():
        from vllm import SamplingParams

        llm = start(
            num_gpu_blocks_override=12, max_num_seqs=3, max_model_len=256, disable_log_stats=False
        )
        params = SamplingParams(temperature=0.8, max_tokens=10, logprobs=0, ignore_eos=True)
        answers = []
        for lengths in [40, 45, 50], [124, 125, 93, 60], [60, 93]:
            prompts = [{"prompt_token_ids": models.prompt(n, n)} for n in lengths]
            for each in llm.generate(prompts, params, use_tqdm=False):
                steps = each.outputs[0].logprobs
                bits = [(token, its.logprob.hex()) for s in steps for token, its in s.items()]
                answers.append((bits, each.num_cached_tokens))
            served(llm, [])
        counters = {m.name: m.value for m in llm.get_metrics() if type(m).__name__ == "Counter"}
        return answers, {name: n for name, n in counters.items() if "second" not in name}

    run = unchanged(scenario, EAGERLY, CHECKED)
    assert run.value[1]["vllm:num_preemptions"] > 0 and run.value[1]["vllm:prefix_cache_hits"] > 0
    audits = run.report["audits"]
    assert audits["clean"] >= 3 and audits["busy_seconds"] > 0 and not audits["inconclusive"]


@newest
@pytest.mark.parametrize("is_sound", [True, False], ids=["sound", "faulty"])
def test_a_cache_that_has_filled_up_is_still_audited(is_sound):
    def scenario():
        if not is_sound:
            faults.decode_kernel()
        llm = start(num_gpu_blocks_override=400, max_num_batched_tokens=512)
        auditor = auditor_of(llm)
        auditor.due, auditor.is_choosing = float("inf"), False
        served(llm, [Job(f"filler-{n}", models.prompt(n, 480), 1) for n in range(28)])
        auditor.due, auditor.is_choosing = 0, True
        served(llm, [Job("victim", models.prompt(99, 300), ANSWER)])

    run = trial(scenario, "1", V2)
    assert run.report["audits"]["tokens"] == {"eager": ANSWER, "warm-replay": ANSWER}
    assert [each["requests"] for each in run.violations] == [["victim"]] * (not is_sound)


@pytest.mark.parametrize(
    ("fault", "position", "cause"),
    [
        pytest.param(faults.decode_kernel, 70, f"first differ in {ATTENTION}", marks=newest),
        pytest.param(faults.rotary_in_decode, 70, "rotary_emb", marks=newest),
        (faults.not_causal, 69, "first differ in model.layers.0.self_attn"),
    ],
    ids=["kernel", "rotary", "not-causal"],
)
def test_a_fault_that_no_other_rule_sees_is_one_violation(fault, position, cause):
    def scenario():
        fault()
        llm = start()
        served(llm, crowd(count=1))
        served(llm, crowd("-later", 3))

    run = trial(scenario, "1", V2)
    [violation] = run.violations
    assert violation["invariant"] == "model.replay"
    assert violation["message"].startswith('request "victim" and a fresh prefill')
    assert violation["message"].endswith(f"from position {position}, on the path eager")
    assert cause in violation["details"][0]
    assert len(violation["requests"]) == run.report["audits"]["mismatched"] == 4
    assert violation["tokens_escaped"] >= 3 * ANSWER
    assert run.report["audits"]["rules_out"] is None


@newest
def test_a_drift_that_no_single_request_shows_is_summed_over_requests():
    def scenario():
        faults.decode_kernel(0.0018)
        llm = start()
        served(llm, crowd("first"))
        alone = infersan.check(llm)
        for wave in range(3):
            served(llm, crowd(f"{wave}"))
        return alone

    run = trial(scenario, "1", EAGERLY)
    assert run.value == [] and run.report["audits"]["worst_score"] < 1
    [violation] = run.violations
    assert "of 3 requests" in violation["actual"] and ATTENTION in violation["details"][0]


@newest
def test_contain_evicts_then_empties_the_cache_and_then_fails_the_health_route():
    def scenario():
        faults.not_causal()
        llm, seen = start(), []
        for wave in range(4):
            [job] = crowd(count=1)
            hit = driver.run(llm, [Job(f"again-{wave}", job.prompt, ANSWER)])[f"again-{wave}"]
            infersan.check(llm)
            seen.append((hit.cached_tokens, status()))
        return seen

    run = trial(scenario, "contain", V2)
    assert run.value == [(0, "ok")] * 3 + [(0, "damaged")]
    [violation] = run.violations
    assert [line for line in violation["details"] if line.startswith("fallback")] == [
        "fallback: the prefix cache was emptied",
        "fallback: none has helped, so the health route fails",
    ]


@newest
def test_a_prompt_is_evicted_though_one_replay_repeats_the_fault_of_its_prefill():
    """A replay's chunks are sized by the clock, and so one may happen to end with the prompt."""

    def scenario():
        faults.not_causal()
        llm, [job] = start(), crowd(count=1)
        auditor_of(llm).budget.tokens = len(job.prompt)
        served(llm, [job])
        return driver.run(llm, [Job("heir", job.prompt, 1)])["heir"].cached_tokens

    run = trial(scenario, "contain", V2)
    assert run.value == 0
    assert "from position 69," in run.violations[0]["message"]


@newest
def test_a_request_that_still_runs_is_failed_under_contain():
    def scenario():
        faults.decode_kernel()
        return driver.run(start(), [Job("victim", models.prompt(1, 20), 480)])["victim"]

    run = trial(scenario, "contain", EAGERLY)
    assert run.value.finish_reason == "error" and len(run.value.tokens) < 480
    [violation] = run.violations
    assert violation["action"] == "failed"
    assert violation["tokens_escaped"] == len(run.value.tokens) - 1  # the first was a prefill's


def poisoned(llm):
    weight = model_of(llm).get_parameter("model.layers.1.mlp.down_proj.weight")
    weight.data[3, 5] = torch.nan


@newest
@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (faults.nan_in_decode, id, f"the decode path; the first NaN is in {ATTENTION}"),
        (int, poisoned, "the weights: model.layers.1.mlp.down_proj.weight is not finite"),
    ],
    ids=["path", "weight"],
)
def test_a_nan_is_traced_to_its_module(before, after, cause):
    def scenario():
        before()
        after(llm := start())
        served(llm, crowd(count=1, tokens=4))

    run = trial(scenario, "1", {"INFERSAN_SKIP": "weights.content"})
    [violation] = run.violations
    assert violation["invariant"] == "device.finite" and cause in violation["details"][-1]


@newest
def test_an_answer_is_not_compared_with_weights_that_came_later():
    def scale(name, llm):
        model_of(llm).get_parameter(name).data.mul_(1.5)

    def scenario():
        llm, dropped = start(enable_prefix_caching=False), []
        for n, change in enumerate(
            [
                partial(scale, "lm_head.weight"),
                partial(scale, "model.layers.0.mlp.down_proj.weight"),
                lambda llm: llm.collective_rpc("reload_weights"),
            ]
        ):
            auditor_of(llm).due = float("inf")  # so that the audit is still open at the change
            driver.run(llm, crowd(f"{n}", 1))
            dropped.append(auditor_of(llm).has_work)
            change(llm)
            infersan.check(llm)
        served(llm, crowd("after", 2))
        return dropped

    run = trial(scenario, "1", V2)
    assert run.value == [True] * 3 and run.violations == []
    assert run.report["audits"]["clean"] == 2


@newest
def test_no_audit_runs_when_they_are_switched_off():
    def scenario():
        faults.decode_kernel()
        served(start(), crowd(count=1))

    run = trial(scenario, "1", {"INFERSAN_AUDIT": "0"})
    assert run.violations == [] and "replay" not in run.report["not_live"]
    assert "model.replay" not in run.report["runs"][0]["rules"]


@pytest.mark.by_release
@pytest.mark.parametrize("size", [64, 4000], ids=["no-reserve", "reserve"])
def test_spare_blocks_cost_the_pool_no_grant_and_no_cached_block_beyond_the_reserve(size):
    from infersan.fixes.vllm.support import probing

    with probing.scheduler(blocks=size - 1) as scheduler:
        draw, pool = random.Random(size), scheduler.kv_cache_manager.block_pool
    spare = SpareBlocks(pool, CacheLayout((CacheGroup("full", 16),), size, 0, False), 0)
    reserve, held, tables, lent = size // 100 * (size > 64), [], None, 0
    for number in range(300):
        free = pool.free_block_queue.get_all_free_blocks()
        if free and draw.random() < 0.55:
            count, empty = draw.randint(1, min(len(free), size // 8)), _empty(free)
            spare.before_grant(count)
            evicted = count - _empty(pool.free_block_queue.get_all_free_blocks()[:count])
            assert evicted <= max(0, count - empty + reserve)
            held.append(pool.get_new_blocks(count))
            if tables and {block.block_id for block in held[-1]} & {*tables[0]}:
                assert not spare.holds(tables)
        elif held:
            blocks = held.pop(draw.randrange(len(held)))
            for block in blocks[: draw.randint(0, len(blocks))]:
                key = f"{number} {block.block_id}".encode() + bytes(4)
                block.set_block_hash(key)
                pool.cached_block_hash_to_block.insert(key, block)
            pool.free_blocks(reversed(blocks))
        if not (tables and spare.holds(tables)):
            tokens = draw.randint(1, size * 2)
            tables = spare.tables(tokens, None) if spare.take(tokens, 0) else None
            lent += bool(tables)
        for block in tables[0] if tables else ():
            assert (pool.blocks[block].ref_cnt, pool.blocks[block].block_hash) == (0, None)
        assert pool.get_num_free_blocks() == size - 1 - sum(map(len, held))
    assert lent > 3


def _empty(blocks):
    return sum(block.block_hash is None for block in blocks)
