"""A run that was not fully checked never passes for a clean one, and a healthy one always does."""

import contextlib
import gc
import importlib
import io
import json
import re
import time
import tracemalloc

import pytest

import infersan
from infersan.cli import main
from infersan.ids import shorten
from infersan.trace.reader import read
from lab import models
from lab.connectors import store
from lab.engines import driver, parallel
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import mishaps, scheduler
from lab.isolate import ChildExited, isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial
from lab.waiting import eventually
from tests.unit.traces import record_run

FIRST = prompt(1, 70)
LOOKALIKE = [token if i % 32 == 0 else token % 200 + 1 for i, token in enumerate(FIRST)]
JOBS = [Job("first", FIRST, 3), Job("victim", LOOKALIKE, 8, wait=2)]


@pytest.fixture
def report(tmp_path):
    def report(*flags):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            code = main(["report", "--json", str(tmp_path), *flags])
        return code, json.loads(text.getvalue())

    return report


@pytest.fixture
def serve(tmp_path):
    """Runs `jobs` on an offline engine, and returns the results and infersan's log."""

    def scenario(before, after, last, jobs, options):
        log = mishaps.capture_log()
        before()
        llm = driver.start(models.tiny("llama"), **options)
        after(llm.llm_engine.engine_core.engine_core)
        results = driver.run(llm, jobs)
        last(llm)
        llm.llm_engine.engine_core.shutdown()
        return results, log.getvalue()

    def serve(
        mode, before=lambda: None, after=lambda core: None, last=id, jobs=JOBS, env=(), **options
    ):
        env = {"INFERSAN": mode, "INFERSAN_DIR": str(tmp_path), **dict(env)}
        return isolated(scenario, before, after, last, jobs, options, env=env)

    return serve


def test_a_collision_that_a_broken_rule_misses_is_no_clean_run(serve, report):
    def both():
        scheduler.colliding_hashes()
        mishaps.broken_identity()

    wrong, _ = serve("1", both)
    code, found = report()
    right = isolated(oracle.greedy, models.tiny("llama"), LOOKALIKE, 8)
    assert (wrong["victim"].cached_tokens, wrong["victim"].tokens == right) == (64, False)
    assert (code, found["violations"]) == (3, [])
    assert "internal error switched off kv.identity" in found["verdict"]
    with pytest.raises(ChildExited, match="1"):
        serve("strict", both)


def bypass_scheduler(core):
    del core.scheduler.schedule, core.scheduler.update_from_output


def bypass_logits(core):
    runner = core.model_executor.driver_worker.worker.model_runner
    vars(runner.get_model()).pop("compute_logits", None)
    vars(getattr(runner, "model_state", runner)).pop("compute_sample_logits", None)


def bypass_worker(core):
    del core.model_executor.driver_worker.worker.execute_model
    del core.model_executor.driver_worker.worker.sample_tokens


@pytest.mark.parametrize(
    ("bypass", "rule"),
    [
        (bypass_scheduler, "kv.written"),
        (bypass_logits, "device.finite"),
        (bypass_worker, "step.inputs"),
    ],
)
def test_a_hook_that_is_never_reached_is_not_hidden_by_another_run(
    serve, report, tmp_path, bypass, rule
):
    serve("1", after=bypass)
    record_run(tmp_path, run="healthy")
    code, found = report()
    assert (code, found["internal_errors"]) == (3, 0)
    assert [rule in run["missed"] for run in found["runs"]] == [True, False]


def test_strict_stops_for_a_rule_that_makes_no_check(serve):
    with pytest.raises(ChildExited, match="1"):
        serve("strict", after=bypass_logits)


def test_a_connector_whose_factory_was_renamed_is_missed_only_if_there_is_one(serve, report):
    def rename():
        importlib.import_module("vllm.distributed.kv_transfer.kv_connector.factory")
        mishaps.rename("create_connector")

    serve("strict", rename)
    assert report()[0] == 0
    serve("1", rename, kv_transfer_config=store.config())
    code, found = report()
    assert (code, "transfer.order" in found["runs"][1]["missed"]) == (3, True)
    assert "the worker's connector" in str(found["not_covered"])


def test_a_rule_that_is_skipped_is_a_gap_and_no_failure(serve, report):
    serve("strict", after=bypass_logits, env={"INFERSAN_SKIP": "device.finite,sampler.choice"})
    code, found = report()
    assert code == 0
    assert "Coverage has 2 gaps." in found["verdict"]


def test_a_run_of_one_step_is_clean_and_does_not_vouch_for_a_later_server(serve, report, runner):
    serve("strict", jobs=[Job("only", prompt(1, 5), 1)], env=runner.env)
    assert report()[0] == 0
    assert report("--since", str(time.time()))[0] == 3


@pytest.mark.parametrize("drafts", [False, True])
def test_the_start_up_line_names_exactly_the_rules_that_make_checks(serve, report, drafts):
    tokens = prompt(1, 8) * 12
    jobs = [Job("first", tokens, 8), Job("again", tokens, 4, wait=3)]
    options = {"speculative_config": driver.ngram(2), "async_scheduling": False} if drafts else {}
    env = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if drafts and VLLM < (0, 31) else {}
    _, log = serve("strict", last=infersan.check, jobs=jobs, env=env, **options)
    named = re.search("checking (.*); trace", log)[1].split(", ")
    code, found = report()
    assert sorted(named) == [rule for rule, checks in found["checks"].items() if checks]
    assert (code, "spec.rollback" in named) == (0, drafts)


def test_the_count_of_escaped_tokens_is_stated_only_once_it_is_known(serve, report):
    _, log = serve("1", scheduler.colliding_hashes)
    escaped = report()[1]["violations"][0]["tokens_escaped"]
    assert escaped == 8
    assert log.count("is not known yet") == log.count("final count") == 1
    assert f": {escaped} suspect tokens were sent" in log


def test_long_ids_are_not_kept_and_leave_room_for_the_diagnosis():
    names = [f"{'x' * 200_000}-{i}" for i in range(12)]

    def scenario():
        scheduler.colliding_hashes()
        llm = driver.start(models.tiny("llama"))
        driver.run(llm, JOBS[:1])
        tracemalloc.start()
        driver.run(llm, [Job(name, prompt(10 + i, 40), 1) for i, name in enumerate(names)])
        driver.run(llm, [Job("short", prompt(9, 5), 3)])
        infersan.check(llm)  # an open audit holds its request
        gc.collect()
        sizes = [each.size for each in tracemalloc.take_snapshot().traces if each.size > 200_000]
        tracemalloc.stop()
        driver.run(llm, [Job(f"victim{names[0]}", LOOKALIKE, 2)])
        return len(sizes)

    run = trial(scenario, "1")
    assert run.value == 0
    admitted = {record.request for record in run.records if hasattr(record, "known")}
    assert admitted >= {*map(shorten, names)} and len({*map(shorten, names)}) == len(names)
    assert run.violations[-1]["requests"] == [shorten(f"victim{names[0]}")]
    assert max(len(found["message"]) for found in run.violations) < 300


def test_ranks_leave_small_and_ended_traces_after_sigterm(tmp_path, report):
    with parallel.engine(tmp_path, parallel.TP, env={"INFERSAN": "strict"}) as engine:
        assert engine.wrong_answers() == []
        engine.stop()
        assert eventually(lambda: not report()[1]["runs"][0]["live"], 30)
    (run,) = read(engine.trace)
    assert [(p.ended > 0, p.path.stat().st_size < 4 << 20) for p in run.processes] == [
        (True, True)
    ] * 4, engine.server.log.read_text()[-3000:]
    assert report()[0] == 0
    assert list(run.records()) and not run.problems
    assert "INFERSAN=strict" not in engine.server.log.read_text()


def test_a_strict_server_exits_with_an_error_once_a_rule_is_off(tmp_path, report):
    env = {"INFERSAN": "strict", "LAB_FAULT": "lab.faults.mishaps:broken_identity"}
    with parallel.engine(tmp_path, env=env) as engine:
        assert engine.complete("first", prompt(1, 100), 2).status == 200
        assert engine.complete("hit", prompt(1, 100), 2).status != 200
        engine.server.process.join(90)
        assert engine.server.process.returncode == 1
    assert report()[0] == 3
