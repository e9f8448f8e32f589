"""Whatever happens to infersan or its folder, the engine goes on giving right answers."""

import contextlib
import io
import json
import os
import shutil
import time
from importlib import metadata

import pytest

from infersan.cli import main
from infersan.instrument.vllm.worker.steps import WorkerWatch
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import mishaps, worker
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt

JOBS = [Job("neighbour", prompt(11, 90), 8), Job("victim", prompt(12, 100), 8)]
OBSTACLE = mishaps.mounting_obstacle()
mounts = pytest.mark.skipif(bool(OBSTACLE), reason=OBSTACLE)


@pytest.fixture(scope="module")
def right():
    model = models.tiny("llama")
    return isolated(
        lambda: {job.name: oracle.greedy(model, job.prompt, job.tokens) for job in JOBS}
    )


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "traces"


@pytest.fixture
def survive(folder, right):
    """Serves `JOBS` under `contain`. Returns the exit code and JSON of a report, and the log."""

    def scenario(before, after, seconds):
        log = mishaps.capture_log()
        before()
        llm = driver.start(models.tiny("llama"))
        after()
        end = time.monotonic() + seconds
        while True:
            assert {name: each.tokens for name, each in driver.run(llm, JOBS).items()} == right
            if time.monotonic() > end:
                break
        llm.llm_engine.engine_core.shutdown()
        with contextlib.redirect_stdout(io.StringIO()) as text:
            code = main(["report", "--json", str(folder)])
        return code, json.loads(text.getvalue()), log.getvalue()

    def survive(before=lambda: None, after=lambda: None, seconds=0, **env):
        env = {"INFERSAN": "contain", "INFERSAN_DIR": str(folder), **env}
        code, report, log = isolated(scenario, before, after, seconds, env=env)
        assert len(log) < 10_000
        assert "a prompt" not in log + str(report)
        return code, report, log

    return survive


def gaps(report):
    return {gap["invariant"]: gap["reason"] for gap in report["not_covered"]}


@mounts
def test_on_a_full_disk_a_fault_is_still_contained_and_the_trace_is_counted_as_lost(
    survive, folder
):
    def before():
        mishaps.small_disk(folder, "1m")
        mishaps.fill(folder)

    code, report, log = survive(before, worker.stale_position)
    assert (code, report["lost"], report["runs"][0]["live"]) == (2, {"traces": 1}, True)
    assert log.count("No space left on device") == 1
    assert 'recomputed "victim"' in log


@mounts
def test_a_disk_that_fills_after_the_start_costs_nothing(survive, folder):
    def after():
        assert shutil.disk_usage(folder).free > 3 << 20  # half was left to others
        mishaps.fill(folder)
        worker.stale_position()

    code, report, _ = survive(lambda: mishaps.small_disk(folder, "8m"), after)
    assert (code, report["lost"], report["problems"]) == (1, {}, [])


@mounts
def test_with_a_read_only_folder_the_log_tells_of_a_fault_and_of_the_missing_trace(survive, folder):
    code, report, log = survive(
        lambda: mishaps.small_disk(folder, "64m", "ro"), worker.stale_position
    )
    assert code == 3
    assert "log says if it could keep no trace" in report["verdict"]
    assert log.count("Read-only file system") == 1
    assert 'recomputed "victim"' in log


def test_truncating_the_live_trace_harms_nothing(survive, folder):
    def after():
        for path in folder.glob("*/*.infersan"):
            os.truncate(path, 0)
        worker.stale_position()

    code, report, _ = survive(after=after, seconds=0.5)
    assert (code, report["violations"][0]["action"]) == (1, "recomputed")
    assert "truncated" in gaps(report)["trace"]


def test_a_violation_outlives_the_deletion_of_the_folder(survive, folder):
    code, report, log = survive(worker.stale_position, lambda: shutil.rmtree(folder))
    assert (code, report["violations"][0]["action"]) == (1, "recomputed")
    assert "deleted" in gaps(report)["trace"]
    assert log.count("was deleted") == 1


@pytest.mark.parametrize(
    ("target", "lost"),
    [
        ("instrument.vllm.worker.device.expectations:Expectations.follow", "device.slots"),
        ("invariants.shadow.ledger:Ledger.commit", "kv.written"),
    ],
    ids=["hook", "checker"],
)
def test_a_part_that_raises_is_reported_as_not_covered(survive, target, lost):
    sabotage = mishaps.sabotage if "instrument" in target else mishaps.sabotage_checker
    code, report, _ = survive(lambda: sabotage(f"infersan.{target}"))
    assert code == 3
    assert "internal error" in gaps(report)[lost]


def test_a_trace_that_cannot_keep_findings_does_not_cost_the_containment(survive):
    def before():
        mishaps.sabotage_checker("infersan.trace.writer:Writer.keep")

    code, report, log = survive(before, worker.stale_position)
    assert (code, report["violations_seen"], report["internal_errors"]) == (1, 1, 1)
    assert 'recomputed "victim"' in log


def test_checks_that_stop_with_the_pools_hook_are_not_taken_for_a_stall(survive):
    def after():
        mishaps.sabotage("infersan.instrument.vllm.scheduler.pool:PoolWatch._freed")

    _, report, _ = survive(after=after, seconds=3, INFERSAN_STALL_SECONDS="2")
    assert (report["violations"], report["internal_errors"]) == ([], 1)
    assert "step.progress" in gaps(report)


@pytest.mark.parametrize(
    ("method", "lost"),
    [("update_from_output", "kv.written"), ("preprocess_add_request", "kv.identity")],
)
def test_a_renamed_method_is_reported_as_not_covered(survive, method, lost):
    code, report, log = survive(lambda: mishaps.rename(method))
    assert code == 3
    assert lost in report["runs"][0]["missed"]
    assert "not covered" in log


def test_a_report_whose_way_back_was_renamed_is_dropped(survive):
    def before():
        mishaps.rename("num_nans_in_logits")
        answer = WorkerWatch._answer  # a report on every step, as a recurrent model has
        WorkerWatch._answer = lambda self, output: self._reporting() and answer(self, output)

    assert "internal error" in gaps(survive(before)[1])["step.inputs"]


def test_an_unknown_release_is_named_and_checked_all_the_same(survive):
    def before():
        version = metadata.version
        metadata.version = lambda name: "0.99.0" if name == "vllm" else version(name)
        worker.stale_position()

    code, report, log = survive(before)
    assert code == 1
    assert gaps(report) == {"engine": "vllm 0.99.0 is outside the tested releases, 0.30 to 0.36"}
    assert log.count("0.99.0") == 1
    assert "vllm 0.99.0 is outside" in report["verdict"]
