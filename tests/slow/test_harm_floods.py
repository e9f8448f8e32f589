"""A violation on every step, and an error in every part of infersan that a step reaches."""

import contextlib
import gc
import socket
import sys
import threading

import pytest

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import models, standin
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import mishaps, scheduler, worker
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.standin.oracle import answer

STEPS = 12_000
JOBS = [Job("neighbour", prompt(11, 90), 8), Job("victim", prompt(12, 100), 8)]
UNGUARDED = {
    "infersan.settings:read",  # a wrong setting is meant to stop the start-up
    "infersan.instrument.watchdog:Watchdog.stop",  # it only sets a flag
}


def flood():
    """Each step admits a tenant who hits another's cache entries, and a request that does not."""
    log = mishaps.capture_log()
    scheduler.dropped_salt()
    setup = standin.Setup(blocks=512, max_length=64)
    engine = standin.Engine(setup, standin.PhysicalModel(setup))
    due, outcomes, memory = {}, {"right": 0, "wrong": 0, "failed": 0, "bystanders failed": 0}, []
    for step in range(STEPS):
        shared = [*divmod(step, 1000), *[5] * 15]  # hits on one entry would be one violation
        for name, tokens, salt in (
            (f"owner-{step}", shared, None),
            (f"tenant-{step}", shared, f"salt-{step}"),
            (f"bystander-{step}", [step % 1000, 3], None),
        ):
            engine.add(engine.request(name, tokens, 2, salt=salt))
            due[name] = answer(setup, tokens, 2), []
        for output in engine.step():
            right, got = due[output.request_id]
            got += output.new_token_ids
            if output.finished:
                del due[output.request_id]
                if output.finish_reason.name == "ERROR":
                    outcomes[
                        "failed" if "tenant" in output.request_id else "bystanders failed"
                    ] += 1
                else:
                    outcomes["right" if got == right else "wrong"] += 1
        if step in (STEPS // 2, STEPS - 1):
            gc.collect()
            memory.append((sys.getallocatedblocks(), threading.active_count()))
    engine.core.shutdown()
    return outcomes, len(due), memory, log.getvalue()


@pytest.mark.parametrize("mode", ["report", "contain"])
def test_a_violation_on_every_step_costs_bounded_memory_log_and_disk(mode, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/hook"
        env = {"INFERSAN": mode, "INFERSAN_DIR": str(tmp_path), "INFERSAN_ALERT_URL": url}
        outcomes, unfinished, (halfway, end), log = isolated(flood, env=env, timeout=900)
    report = summarize(read(tmp_path))
    seen, kept = report["violations_seen"], len(report["violations"])
    print(mode, outcomes, f"{seen=} {kept=}", halfway, end, report["lost"], f"log={len(log)}")

    assert outcomes["wrong"] == outcomes["bystanders failed"] == report["internal_errors"] == 0
    assert unfinished < 20
    assert (outcomes["failed"] > 0) == (mode == "contain")  # once its budget is spent
    assert seen > STEPS * (0.99 if mode == "report" else 0.3)
    assert report["lost"]["violations"] == seen - kept > 0
    assert end[0] - halfway[0] < STEPS // 10  # objects: a leak would be at least one a violation
    assert end[1] == halfway[1]  # threads
    assert log.count("kv.identity: ") < 200
    assert "held back" in log
    assert "INFERSAN_ALERT_URL" in log
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.infersan")) <= 20 << 20


def serve(target=None):
    """A fault is put in too, so that the response's parts run."""
    log = mishaps.capture_log()
    worker.stale_position()
    if target:
        mishaps.sabotage(target)
    with contextlib.nullcontext() if target else mishaps.outermost_calls() as called:
        llm = driver.start(models.tiny("llama"))
        results = driver.run(llm, JOBS, max_steps=100)
        llm.llm_engine.engine_core.shutdown()
    return called, results, log.getvalue()


def test_no_part_of_infersan_can_raise_into_the_engine(runner, tmp_path):
    model = models.tiny("llama")
    right = isolated(lambda: oracle.greedy(model, JOBS[0].prompt, JOBS[0].tokens))
    env = {"INFERSAN": "contain", "INFERSAN_DIR": str(tmp_path), "INFERSAN_MAX_DISK": "2MB"}
    env |= runner.env
    targets, harmed = isolated(serve, env=env, timeout=600)[0] - UNGUARDED, {}
    assert len(targets) > 20
    for target in sorted(targets):
        try:
            _, results, log = isolated(serve, target, env=env)
        except Exception as error:
            harmed[target] = repr(error)
        else:
            # With its rule switched off, the victim's own fault may go through.
            if results["neighbour"].tokens != right:
                harmed[target] = "wrong tokens"
            elif log.count("after an internal") not in range(1, 12) or "a prompt" in log:
                harmed[target] = f"log: {log[:300]}"
        print(target, harmed.get(target, "ok"), flush=True)
    assert harmed == {}
