"""A `vllm serve` of several ranks, with the faults of `lab.faults.collectives` installed."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from infersan.trace.reader import read
from lab import models
from lab.engines import forked
from lab.engines.disaggregated import Side, eventually
from lab.engines.server import wait_until_healthy
from lab.faults.link import STRUCK
from lab.models import oracle
from lab.scenarios.defects import prompt

TP = "--tensor-parallel-size=2"
PP = "--pipeline-parallel-size=2"
# More API servers would be spawned, and import vLLM anew. Run it on a host of `lab.engines.hosts`.
DP = "--data-parallel-size=2", "--api-server-count=1"
EP = "--enable-expert-parallel"


@dataclass(frozen=True)
class Engine(Side):
    model: str

    def right(self, tokens: list[int], n: int) -> list[int]:
        return oracle.greedy(self.model, tokens, n)

    def wrong_answers(self, seed: int = 0, count: int = 4) -> list[str]:
        """Sends overlapping requests of different lengths, and names those answered wrongly."""

        def is_wrong(i: int) -> bool:
            tokens, n = prompt(seed, 40) + prompt(seed + i + 1, 1 + 23 * i), 3 + i
            return self.complete(f"healthy-{seed}-{i}", tokens, n).tokens != self.right(tokens, n)

        self.right([1], 1)  # loading a model is not safe in several threads
        with ThreadPoolExecutor(count) as pool:
            wrong = list(pool.map(is_wrong, range(count)))
        return [f"healthy-{seed}-{i}" for i in range(count) if wrong[i]]

    def provoke(self, name: str, rule: str, timeout: float = 60) -> dict[str, Any]:
        """Sends a victim that may never be answered, and returns the rule's first violation."""
        with self.sent(name, prompt(99, 100), 8):
            return first(self.report, rule, timeout)

    def delay(self, name: str, violation: Mapping[str, Any]) -> float:
        """Seconds from the fault that struck the named request to the violation."""
        times = {found.id: found.time for run in read(self.trace) for found in run.violations}
        return (times[violation["id"]] - self.struck_at(name)) / 1e9

    @property
    def trace(self) -> Path:
        return self.folder / "trace"

    def struck_at(self, name: str) -> int | None:
        """When a fault struck the named request, in nanoseconds since the epoch."""
        log = self.server.log.read_text(errors="replace")
        found = re.search(rf"{STRUCK} \w+ cmpl-{name}-0\S* at (\d+)", log)
        return int(found[1]) if found else None

    def stop(self, timeout: float = 60) -> int | None:
        """Shuts down as an operator would, and returns the exit status."""
        self.server.process.terminate()
        self.server.process.join(timeout)
        return self.server.process.returncode

    def kill(self) -> None:
        """A hung engine would take its time over SIGTERM, and a stopped rank never sees it."""
        if self.server.process.poll() is not None:
            return
        leader = psutil.Process(self.server.process.pid)
        for process in [*leader.children(recursive=True), leader]:
            with contextlib.suppress(psutil.NoSuchProcess):
                # Python's resource tracker is left to unlink vLLM's shared memory.
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()


@contextlib.contextmanager
def engine(
    folder: Path,
    *args: str,
    kind: str = "llama",
    model: str = "",
    env: Mapping[str, str],
    wait: bool = True,
) -> Iterator[Engine]:
    """The log and the trace are kept under `folder`. `model` is a folder, in place of `kind`."""
    model = model or models.tiny(kind)
    folder.mkdir(parents=True, exist_ok=True)
    variables = {
        "INFERSAN_DIR": str(folder / "trace"),
        "LAB_FAULT": "lab.faults.collectives:install",
        **env,
    }
    with forked.launch(model, *args, env=variables, log=folder / "server.log") as server:
        started = Engine(server, folder, model)
        try:
            if wait:
                wait_until_healthy(server, 400)
            yield started
        finally:
            started.kill()


def first(report: Callable[[], dict[str, Any]], rule: str, timeout: float = 60) -> dict[str, Any]:
    """Waits for a violation of the rule. infersan swallows its own errors; here they fail."""

    def look() -> list[dict[str, Any]]:
        time.sleep(0.1)  # reading traces takes a core from the ranks
        return [found for found in report()["violations"] if found["invariant"] == rule]

    found, final = eventually(look, timeout), report()
    assert found, f"no {rule} in {timeout} s, but {final['violations']}"
    assert final["internal_errors"] == 0, final
    return found[0]
