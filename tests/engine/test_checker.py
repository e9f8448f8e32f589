"""A checker that is killed or frozen under load costs coverage, and never service."""

import os
import signal
import time

import pytest

from infersan.trace.reader import read
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch, worker
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial

SHARED = prompt(1, 70)
# Some run across the checker's end, and later ones hit what those have cached.
JOBS = [Job(f"job-{n}", SHARED + prompt(n + 2, 20), 8, wait=2) for n in range(4)]
VICTIM = Job("victim", prompt(12, 100), 8)


def checkers():
    [run] = read(os.environ["INFERSAN_DIR"], patience=0)
    return [process.info["checker"] for process in run.processes if process.live]


def serve_through(number, kind, fault):
    """The checker gets the signal at the fourth step, and its successor comes two steps later."""
    llm, steps = driver.start(models.tiny(kind)), []
    [first] = checkers()
    channel = llm.llm_engine.engine_core.engine_core.scheduler._infersan.link.channel

    @patch("vllm.v1.engine.llm_engine:LLMEngine.step")
    def _(step, _, args, kwargs):
        steps.append(None)
        if len(steps) == 4:
            os.kill(first, number)
        while len(steps) == 6 and not (channel.restarts and channel.is_up):
            time.sleep(0.05)
        return step(*args, **kwargs)

    results = driver.run(llm, JOBS)
    if fault:
        fault()
        results |= driver.run(llm, [VICTIM])
    assert first not in checkers()
    return {name: result.tokens for name, result in results.items()}


@pytest.mark.parametrize(
    ("mode", "number", "kind"),
    [
        ("1", signal.SIGKILL, "hybrid"),
        ("contain", signal.SIGSTOP, "mixed"),
        ("strict", signal.SIGKILL, "llama"),
    ],
    ids=["killed", "frozen", "strict"],
)
def test_the_engine_serves_on_and_coverage_returns(mode, number, kind, runner):
    model, jobs = models.tiny(kind), [*JOBS, VICTIM]
    right = isolated(lambda: {j.name: oracle.greedy(model, j.prompt, j.tokens) for j in jobs})
    fault = None if mode == "strict" else worker.stale_position
    env = {**runner.env, "INFERSAN_WAIT_SECONDS": "0.5"}
    run = trial(lambda: serve_through(number, kind, fault), mode, env)

    assert [run.value[job.name] for job in JOBS] == [right[job.name] for job in JOBS]
    [gap] = [gap for gap in run.report["not_covered"] if gap.get("missed")]
    assert gap["invariant"] == "checker" and not run.report["runs"][0]["fully_checked"]
    assert {tuple(v["requests"]) for v in run.violations} == ({("victim",)} if fault else set())
    if mode == "contain":
        assert run.value["victim"] == right["victim"]
