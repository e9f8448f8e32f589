"""Runs the workload on forked ranks, and judges the answers by transformers'."""

import functools
import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import infersan
from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import models
from lab.afd import ranks, workload
from lab.afd.setup import Setup
from lab.models import oracle
from lab.trial import interventions

_LIMIT_SECONDS = 180


@dataclass(frozen=True)
class Outcome:
    accounts: list[ranks.Account]
    exit_codes: list[int]
    report: dict[str, Any]  # as `infersan report --json` prints it
    interventions: dict[str, int]  # by fix

    @property
    def answers(self) -> list[list[int]]:
        merged = {i: tokens for account in self.accounts for i, tokens in account.answers.items()}
        return [merged[index] for index in sorted(merged)]

    @property
    def right(self) -> list[bool]:
        return [got == wanted for got, wanted in zip(self.answers, expected(), strict=True)]

    @property
    def violations(self) -> list[dict[str, Any]]:
        return self.report["violations"]


@functools.cache
def expected() -> list[list[int]]:
    model = models.tiny("llama")
    return [oracle.greedy(model, job.prompt, job.new_tokens) for job in workload.requests()]


def run(
    setup: Setup, mode: str = "1", traces: Path | None = None, internal_errors: int = 0
) -> Outcome:
    """Raises if a rank fails, except under `strict`, where that ends the others."""
    module = importlib.import_module(f"lab.afd.{'own' if setup.connector == 'own' else 'plugin'}")
    with tempfile.TemporaryDirectory() as folder:
        traces = traces or Path(folder, "runs")
        traces.mkdir(parents=True, exist_ok=True)
        env = {
            "INFERSAN": mode,
            "INFERSAN_DIR": str(traces),
            "INFERSAN_FIXES": "stage-padding" if setup.fix else "",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        fork = multiprocessing.get_context("fork")
        arguments = setup, network(), module.Connector, folder, env
        processes = [fork.Process(target=_rank, args=(r, *arguments)) for r in range(setup.ranks)]
        codes = _run_all(processes)
        if any(codes) and mode != "strict":
            raise RuntimeError(f"the ranks ended with {codes}")
        accounts = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.out"))]
        runs = read(traces) if any(traces.iterdir()) else []
        report = summarize(runs)
        assert report["internal_errors"] == internal_errors, [run.errors for run in runs]
        return Outcome(accounts, codes, report, interventions(runs))


@functools.cache
def network():
    transformers.utils.logging.disable_progress_bar()
    model = models.tiny("llama")
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def _run_all(processes: list) -> list[int]:
    deadline = time.monotonic() + _LIMIT_SECONDS
    for process in processes:
        process.start()
    try:
        while alive := [process.sentinel for process in processes if process.is_alive()]:
            if any(process.exitcode for process in processes):
                break
            if not wait(alive, deadline - time.monotonic()):
                raise TimeoutError(f"the ranks gave no result in {_LIMIT_SECONDS} s")
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]


def _rank(rank: int, setup: Setup, network, connector_class, folder: str, env: dict) -> None:
    os.environ.update(env)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    infersan.attach()
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/world",
        rank=rank,
        world_size=setup.ranks,
        timeout=timedelta(seconds=_LIMIT_SECONDS),
    )
    connector = connector_class(setup, rank, network.config.hidden_size, folder)
    if rank < setup.ffn:
        ranks.run_ffn(setup, network, connector)
    else:
        account = ranks.run_attention(setup, rank - setup.ffn, network, connector)
        Path(folder, f"{rank}.out").write_bytes(pickle.dumps(account))
    connector.close()
    dist.barrier()
