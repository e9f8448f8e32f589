"""The device rules in a real engine: each fault is named, and contained with its step's output."""

import functools
import gc
import weakref
from dataclasses import replace

import pytest
import torch

from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import device
from lab.gpu.device import CROWD
from lab.isolate import isolated
from lab.models import drafters, oracle
from lab.scenarios.defects import prompt
from lab.scorecard import case
from lab.scorecard.on_vllm import dummy_steps
from lab.trial import trial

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


V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}


def blocks_written_by(idle, llm):
    """The truth, from the caches themselves."""
    layers = worker_of(llm).model_runner.compilation_config.static_forward_context.values()
    caches = [getattr(layer, "kv_cache", ()) for layer in layers]
    parts = [part for c in caches for part in (c if isinstance(c, tuple | list) else [c])]
    before = [part.contiguous().clone().view(torch.uint8) for part in parts]
    idle()
    changes = (
        old != new.contiguous().view(torch.uint8) for old, new in zip(before, parts, strict=True)
    )
    return {int(block) for change in changes for block in change.flatten(1).any(1).nonzero()} - {0}


def idle_twice(llm, fault):
    """A sound dummy batch and a faulty one, each between live steps. Returns what they wrote."""
    worker, written = worker_of(llm), []
    idle = getattr(worker, "probe_forward", worker.execute_dummy_batch)
    for step in (lambda: None), fault:
        run(llm, [Job(f"before-{n}", prompt(n, 5), 2) for n in range(8)])
        step()
        written.append(blocks_written_by(idle, llm))
    run(llm, [Job("after", prompt(9, 5), 1)])
    return written


def test_an_idle_rank_must_leave_recurrent_state_alone():
    def scenario():
        return idle_twice(driver.start(models.tiny("hybrid")), device.stale_dummy_tables)

    result = trial(scenario, "1", V2)
    sound, (block,) = result.value
    (violation,) = result.violations
    assert not sound and "recurrent state slot" in violation["message"]
    assert (violation["severity"], violation["actual"]) == ("corruption", f"block {block}")


@pytest.mark.parametrize("is_faulty", [False, True], ids=["sound", "stale"])
def test_a_padding_row_must_leave_recurrent_state_alone(is_faulty):
    def scenario():
        from vllm.config import CUDAGraphMode

        llm = driver.start(models.tiny("mamba2"))
        state = type(worker_of(llm).model_runner.model_state)

        @faults.patch("vllm.v1.worker.gpu.model_runner:dispatch_cg_and_sync_dp")
        def _(dispatch, _, args, kwargs):
            """Pads a single decode to two rows, as a full graph would."""
            shape, *rest = dispatch(*args, **kwargs)
            return replace(shape, num_tokens=2, num_reqs=2) if args[2] == 1 else shape, *rest

        @faults.patch(f"{state.__module__}:{state.__name__}.prepare_attn")
        def _(build, _, args, kwargs):
            is_padded = args[0].num_reqs_after_padding > args[0].num_reqs
            return build(args[0], CUDAGraphMode.FULL if is_padded else args[1], *args[2:], **kwargs)

        if is_faulty:
            device.stale_padding_table()
        run(llm, [Job("stays", prompt(1, 5), 5), Job("leaves", prompt(2, 5), 2)])

    found = [violation["expected"] for violation in trial(scenario, "1", V2).violations]
    assert found == ["the null block in group 0 for row 1 of the batch"] * is_faulty


def test_a_drafter_that_writes_its_cache_in_a_dummy_batch_is_a_hazard(tmp_path):
    """The V1 runner does so as it is."""
    is_v1 = VLLM <= (0, 32)

    def scenario():
        speculation = drafters.draft_model(tmp_path, 2)
        llm = driver.start(models.tiny("llama"), speculative_config=speculation)
        return idle_twice(llm, (lambda: None) if is_v1 else device.stale_draft_tables)

    result = trial(scenario, "1", {"VLLM_USE_V2_MODEL_RUNNER": str(int(not is_v1))})
    first, second = result.value
    (violation,) = result.violations
    assert bool(first) == is_v1 and "drafter" in violation["message"]
    assert violation["severity"] == "hazard"
    assert int(violation["actual"].split()[-1]) in (first or second)


@pytest.mark.parametrize("steps", [0, 14], ids=["never", "stale"])
def test_a_check_that_does_not_run_counts_nothing_and_is_an_internal_error(steps, env):
    def scenario():
        llm = driver.start(models.tiny("llama"))
        device.dead_check(after=steps)
        return run(llm, jobs)

    jobs = [Job("victim", prompt(1, 5), steps + 4)]
    result = trial(scenario, "contain", env, internal_errors=1)
    assert (result.value, result.violations) == (answers(jobs), [])
    gaps = {gap["invariant"]: gap["reason"] for gap in result.report["not_covered"]}
    for rule in ("device.slots", "device.finite"):
        assert result.report["checks"].get(rule, 0) == steps
        assert "internal error" in gaps[rule]


def test_a_receipt_that_comes_after_its_output_still_counts_and_names_the_fault(env):
    def scenario():
        llm, asked = driver.start(models.tiny("llama")), set()

        @faults.patch("infersan.instrument.kernels.step_check_layout:Page.proves")
        def _(proves, page, args, kwargs):
            is_again = (launch := (id(page), args[0])) in asked
            asked.add(launch)
            return is_again and proves(*args, **kwargs)

        device.wrong_slot()
        run(llm, JOBS)

    # The overwritten block's turn may come before the receipt does.
    result = trial(scenario, "1", {**env, "INFERSAN_SKIP": "kv.content"})
    assert [violation["invariant"] for violation in result.violations] == ["device.slots"]
    assert result.report["checks"]["device.finite"] >= len(JOBS) * (SHORT - 2)


@pytest.mark.skipif(VLLM < (0, 35), reason="it has no ShardQ")
def test_indices_that_are_shared_among_ranks_are_sound_and_the_decodes_still_checked():
    def scenario():
        device.indexer(sharded=True)
        device.dangling_index()
        sharing = {"sparse_mla_shard_q_min_tokens": 64}
        llm = driver.start(models.tiny("llama"), tensor_parallel_size=2, attention_config=sharing)
        # One prompt joins while the victim decodes soundly, and one in the step of its fault.
        late = [Job("early", prompt(1, 80), 1, wait=2), Job("late", prompt(2, 80), 1, wait=3)]
        run(llm, [JOBS[1], *late])
        llm.llm_engine.engine_core.shutdown()

    (violation,) = trial(scenario, "1").violations
    assert (violation["invariant"], violation["requests"]) == ("device.indices", ["victim"])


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
        scheduler._infersan._actions.scrub([3])
        was_reset = llm.reset_prefix_cache()
        return was_reset, scheduler.kv_cache_manager.block_pool.blocks[3].ref_cnt

    assert trial(scenario, "contain", env).value == (True, 1)


def test_a_resolved_output_is_freed_without_the_cycle_collector():
    def scenario():
        from infersan.instrument.vllm.worker import relay

        class Promise:
            def get_output(self):
                return None

        gc.disable()
        promise = relay.attach(relay.blank_output(Promise(), waits=True), lambda _: [])
        alive = weakref.ref(promise)
        promise.get_output()
        del promise
        return alive() is None

    assert isolated(scenario)
