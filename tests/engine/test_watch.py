"""vLLM's own /metrics, and the sidecar beside a real server."""

import signal

import psutil

from infersan.trace.reader import read
from lab.engines import parallel
from lab.engines.disaggregated import eventually
from lab.scenarios.defects import prompt
from lab.watch import get, scrape, watching


def test_metrics_cover_every_process_and_health_means_progress(tmp_path):
    env = {"INFERSAN": "contain", "INFERSAN_STALL_SECONDS": "3", "INFERSAN_DEEP": "1"}
    with (
        parallel.engine(tmp_path, parallel.TP, env=env) as engine,
        watching(engine.trace) as watch,
    ):
        url = engine.server.url
        before = scrape(url)
        assert before["processes"] == 4
        assert before["steps_total"] == before["violations_total{kv.written,corruption}"] == 0
        assert 'id="kv.written"' in get(f"{url}/infersan/runbook")[1]

        engine.complete("victim-partial_sum", prompt(1, 100), 4)
        after = scrape(url)
        assert after["violations_total{collective.agreement,corruption}"] == 1
        assert after["containments_total{recomputed}"] == 1
        assert after["paths_total{eager}"] == 2 * after["steps_total"] > 0
        assert "last_step_age_seconds{0}" in after
        assert "victim" not in get(f"{url}/metrics")[1]
        assert scrape(watch.url)["steps_total"] == after["steps_total"]
        assert watch.health() == (200, "ok")

        (run,) = read(engine.trace)
        (core,) = (p for p in run.processes if p.info["role"] == "engine core")
        psutil.Process(core.info["pid"]).send_signal(signal.SIGSTOP)
        assert eventually(lambda: watch.health() == (503, "frozen"), 30)
        watch.wait_for("frozen")
        assert (get(f"{url}/health")[0], scrape(url)["stalled"]) == (200, 1)
        psutil.Process(core.info["pid"]).send_signal(signal.SIGCONT)
        assert eventually(lambda: watch.health() == (200, "ok"), 30)

        with engine.sent("victim-skipped", prompt(2, 100), 8):
            assert eventually(lambda: watch.health() == (503, "stalled"), 30)
            assert get(f"{url}/health")[0] == 200
            parallel.first(engine.report, "collective.stall")
        engine.kill()
        assert eventually(lambda: watch.health() == (503, "down"), 30)
        _, output = watch.stop()
    assert output.count("collective.agreement: ") == output.count("no sign of life") == 1
    assert "collective.stall: " in output
