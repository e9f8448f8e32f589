"""The device rules in a real engine: each fault is named, and contained with its step's output."""

import functools
import gc
import weakref

import pytest

from lab import driver, faults, models, oracle
from lab.driver import Job
from lab.faults import device
from lab.gpu_device import CROWD
from lab.isolate import isolated
from lab.scenarios import prompt
from lab.scorecard import case
from lab.scorecard.on_vllm import dummy_steps
from lab.trial import trial
from lab.versions import VLLM

SHORT = 8  # every fault has struck by then
JOBS = [Job(job.name, job.prompt, SHORT) for job in CROWD]
FAULTS = [
    (device.padding_write, "device.slots", {"victim"}),
    (device.device_position, "device.slots", {"victim"}),
    (device.wrong_slot, "device.slots", {"victim", "neighbour"}),
    (device.dangling_index, "device.indices", {"victim"}),
]


@pytest.fixture
def env(runner):
    if runner.name == "v2" and VLLM <= (0, 32):
        pytest.skip("the later release covers this runner")
    return runner.env


def answers(jobs, kind="llama"):
    return {job.name: oracle.greedy(models.tiny(kind), job.prompt, job.tokens) for job in jobs}


def run(llm, jobs):
    return {name: result.tokens for name, result in driver.run(llm, jobs).items()}


def struck(fault, jobs=JOBS):
    device.indexer(ratio=4)
    fault()
    tokens = run(driver.start(models.tiny("llama")), jobs)
    assert faults.fired[fault.__name__]
    return tokens


@pytest.mark.parametrize(("fault", "rule", "named"), FAULTS, ids=[f[0].__name__ for f in FAULTS])
def test_a_fault_is_named_once_and_no_wrong_token_leaves(fault, rule, named, env):
    result = trial(functools.partial(struck, fault), "contain", env)
    (violation,) = result.violations
    assert (violation["invariant"], set(violation["requests"])) == (rule, named)
    assert (violation["action"], violation["tokens_escaped"]) == ("recomputed", 0)
    assert result.value == answers(JOBS)
    assert result.report["checks"][rule] >= len(JOBS) * SHORT


def test_padding_that_writes_a_live_slot_corrupts_its_owner(env):
    result = trial(functools.partial(struck, device.padding_write, CROWD), "1", env)
    assert result.value["victim"] != answers(CROWD)["victim"]
    (violation,) = result.violations
    assert violation["requests"] == ["victim"]
    assert violation["tokens_escaped"] > 0


def test_a_negative_padding_length_is_a_hazard(env):
    result = trial(functools.partial(struck, device.negative_length), "contain", env)
    (violation,) = result.violations
    assert (violation["severity"], violation["action"]) == ("hazard", "reported")
    assert violation["actual"] == "length -1 in row 3"


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def test_an_idle_rank_must_write_nowhere(env):
    def scenario():
        llm = driver.start(models.tiny("llama"))
        run(llm, JOBS[1:2])  # whose prompt stays cached, in blocks 1 to 3
        worker_of(llm).execute_dummy_batch()
        device.dummy_write(2 * driver.DEFAULTS["block_size"])
        worker_of(llm).execute_dummy_batch()
        run(llm, JOBS[2:])
        return run(llm, JOBS[1:2])

    result = trial(scenario, "contain", env)
    (violation,) = result.violations
    assert (violation["invariant"], violation["actual"]) == ("device.slots", "offset 0 of block 2")
    assert result.value == answers(JOBS[1:2])


@pytest.mark.skipif(VLLM > (0, 32), reason="the fault is in the V1 runner")
def test_slots_that_a_backend_copied_before_they_were_cleared_are_named(tmp_path):
    env = {"VLLM_USE_V2_MODEL_RUNNER": "0", case.FOLDER: str(tmp_path)}
    result = trial(functools.partial(dummy_steps.cleared_too_late, True), "contain", env)
    assert [violation["invariant"] for violation in result.violations] == ["device.slots"]
    assert result.value == case.Seen()


def nan_blocks(llm):
    runner = worker_of(llm).model_runner
    caches = [layer.kv_cache for layer in runner.compilation_config.static_forward_context.values()]
    parts = [part for c in caches for part in (c if isinstance(c, tuple | list) else [c])]
    return sum(int(part.isnan().flatten(1).any(1).sum()) for part in parts)


# Together they take every block of the pool, and each leaves most of its last block unwritten.
HEIRS = [Job(f"heir-{n}", prompt(20 + n, 5), 2) for n in range(11)]


def recycled():
    device.whole_block_reads()
    device.nan_in_cache()
    llm = driver.start(
        models.tiny("llama"), num_gpu_blocks_override=12, max_model_len=256, max_num_seqs=16
    )
    return run(llm, JOBS[1:2]), nan_blocks(llm), run(llm, HEIRS)


def test_a_recycled_block_passes_a_nan_on_unless_it_is_zeroed(env):
    reported = trial(recycled, "1", env)
    _, left, heirs = reported.value
    harmed = {name for name, tokens in answers(HEIRS).items() if heirs[name] != tokens}
    assert left and harmed
    assert harmed < {name for violation in reported.violations for name in violation["requests"]}

    contained = trial(recycled, "contain", env)
    assert contained.value == (answers(JOBS[1:2]), 0, answers(HEIRS))
    (violation,) = contained.violations
    assert (violation["invariant"], violation["requests"]) == ("device.finite", ["victim"])


@pytest.mark.parametrize(
    ("kind", "entry", "named"),
    [("llama", 0, {"victim", "sharer"}), ("llama", 3, {"victim"}), ("mamba2", 0, {"victim"})],
    ids=["shared-block", "own-block", "recurrent-state"],
)
def test_a_nan_costs_only_its_readers_and_leaves_no_trace(kind, entry, named, env):
    jobs = [Job("sharer", [*JOBS[1].prompt[:64], 7], SHORT + 2), *JOBS[1:]]

    def scenario():
        device.nan_in_cache(entry)
        llm = driver.start(models.tiny(kind), enable_prefix_caching=kind == "llama")
        # A reset is refused while any block is held.
        return run(llm, jobs), nan_blocks(llm), llm.reset_prefix_cache()

    result = trial(scenario, "contain", env)
    assert result.value == (answers(jobs, kind), 0, True)
    (violation,) = result.violations
    assert (violation["invariant"], set(violation["requests"])) == ("device.finite", named)


def test_a_block_that_waits_to_be_zeroed_does_not_refuse_a_cache_reset(env):
    def scenario():
        llm = driver.start(models.tiny("llama"))
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        scheduler._infersan._levers.scrub([3])
        was_reset = llm.reset_prefix_cache()
        return was_reset, scheduler.kv_cache_manager.block_pool.blocks[3].ref_cnt

    assert trial(scenario, "contain", env).value == (True, 1)


def test_a_resolved_output_is_freed_without_the_cycle_collector():
    def scenario():
        from infersan.instrument.vllm import relay

        class Promise:
            def get_output(self):
                return None

        gc.disable()
        promise = relay.attach(relay.blank_output(Promise(), waits=True), list)
        alive = weakref.ref(promise)
        promise.get_output()
        del promise
        return alive() is None

    assert isolated(scenario)
