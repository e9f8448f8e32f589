"""Real servers that lose their folder, share one, are killed, or have a worker with no hooks."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from infersan.trace.reader import read
from lab import models
from lab.engines import driver, parallel
from lab.engines.disaggregated import eventually
from lab.faults import mishaps, patch
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial
from lab.watch import scrape, watching
from tests.unit.traces import record_run

FAULTY = {"INFERSAN": "contain", "LAB_FAULT": "lab.faults.worker:stale_position"}
VIOLATIONS = "violations_total{step.inputs,corruption}"
OBSTACLE = mishaps.mounting_obstacle()


def heals(engine):
    return engine.complete("victim", prompt(8, 100), 8).tokens == engine.right(prompt(8, 100), 8)


def test_with_its_folder_deleted_a_server_stays_healthy_and_goes_on_counting(tmp_path):
    with (
        parallel.engine(tmp_path, parallel.TP, env=FAULTY) as engine,
        watching(engine.trace) as watch,
    ):
        assert (watch.health(), scrape(engine.server.url)[VIOLATIONS]) == ((200, "ok"), 0)
        shutil.rmtree(engine.trace)
        assert engine.wrong_answers() == []
        assert watch.health() == (200, "ok")
        assert heals(engine)
        assert [scrape(each.url)[VIOLATIONS] for each in (engine.server, watch)] == [1, 1]
        assert watch.health() == (200, "ok")
        assert engine.stop() == 0
        assert eventually(lambda: watch.health() == (503, "down"), 30)
    report = engine.report()
    assert [each["action"] for each in report["violations"]] == ["recomputed"]
    assert [gap["invariant"] for gap in report["not_covered"]] == ["trace"]
    assert (report["internal_errors"], report["problems"]) == (0, [])


@pytest.mark.skipif(bool(OBSTACLE), reason=OBSTACLE)
@pytest.mark.parametrize("disk", ["full", "read-only"])
def test_a_server_that_can_keep_no_trace_says_so_in_its_metrics(disk, tmp_path):
    def scenario():
        mishaps.small_disk(tmp_path / "trace", "1m", "rw" if disk == "full" else "ro")
        if disk == "full":
            mishaps.fill(tmp_path / "trace")
        with (
            parallel.engine(tmp_path, parallel.TP, env=FAULTY) as engine,
            watching(engine.trace) as watch,
        ):
            assert engine.wrong_answers() == []
            assert heals(engine)
            return scrape(engine.server.url), watch.health()[1], engine.server.log.read_text()

    series, health, log = isolated(scenario, timeout=600)
    assert series["processes"] == 0
    lost = series["records_dropped_total{traces}"]
    checkers = 4  # of the API server, the engine core and two workers
    assert (lost, health) == ((checkers, "ok") if disk == "full" else (0, "down"))
    assert log.count("no trace can be kept") == checkers
    assert "after an internal" not in log


def test_servers_share_a_small_folder_and_one_is_killed_in_mid_write(tmp_path):
    shared, budget = tmp_path / "shared", 1_000_000
    env = FAULTY | {"INFERSAN_DIR": str(shared), "INFERSAN_MAX_DISK": str(budget)}
    with parallel.engine(tmp_path / "first", env=env) as first:
        (oldest,) = read(shared)  # and without a violation: the first to go, were it not live
        for number in range(20):
            with record_run(shared, run=f"ended-{number}").open("ab") as file:
                file.truncate(100_000)
        with parallel.engine(tmp_path / "second", env=env) as second:
            live = [run.id for run in read(shared) if run.live]
            assert (len(live), live[0]) == (2, oldest.id)
            assert sum(path.stat().st_size for path in shared.rglob("*.infersan")) <= budget
            assert heals(first)
            assert [scrape(each.server.url)[VIOLATIONS] for each in (first, second)] == [1, 0]

            def steps():
                return read(shared / oldest.id)[0].counters["steps"]

            before = steps()
            with ThreadPoolExecutor(4) as pool:
                asked = [pool.submit(first.complete, f"long-{n}", [n + 1], 500) for n in range(4)]
                assert eventually(lambda: steps() > before + 40, 120)
                first.kill()
            assert all(each.exception() for each in asked)
            assert second.wrong_answers() == []
    (killed,) = read(shared / oldest.id)
    assert (killed.live, len(killed.violations)) == (False, 1)
    last = max(record.step for record in killed.records() if hasattr(record, "path"))
    assert last >= killed.counters["steps"] - 2
    assert killed.problems == []


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize("unhooked", [None, 0, 1])
def test_a_worker_with_no_hooks_is_missed_and_serves_all_the_same(split, unhooked, runner):
    model, job = models.tiny("llama"), driver.Job("only", prompt(8, 100), 8)

    def scenario():
        @patch("infersan.instrument.vllm.worker.steps:WorkerWatch.__init__")
        def _(attach, _watch, args, kwargs):
            if args[1].rank != unhooked:
                attach(*args, **kwargs)

        return driver.run(driver.start(model, **{split: 2}), [job])["only"].tokens

    run = trial(scenario, "contain", {"VLLM_WORKER_MULTIPROC_METHOD": "fork", **runner.env})
    assert run.value == isolated(oracle.greedy, model, job.prompt, job.tokens)
    assert run.violations == []
    missed = [gap["reason"] for gap in run.report["not_covered"] if "answered" in gap["reason"]]
    assert missed == ([] if unhooked is None else ["the hooks of only 1 of 2 workers answered"])
