"""`model.reference` in servers, with vLLM's features, and where it must hold back."""

import os
import shutil
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from infersan.reference.verdict import MIN_TOKENS
from lab import models
from lab.engines import driver, parallel
from lab.engines.disaggregated import eventually
from lab.engines.parallel import PP, TP, first
from lab.models import adapters
from lab.scenarios.audits import ANSWER, crowd, served
from lab.trial import trial
from lab.watch import watching
from tests.engine.test_reference import ON, gaps
from tests.slow.test_replay import NGRAM

RULE = "model.reference"


def reference_process(engine):
    """Other engines on this machine may have one too."""
    for each in psutil.process_iter(["cmdline", "environ"]):
        is_own = (each.info["environ"] or {}).get("INFERSAN_DIR") == str(engine.trace)
        if is_own and (each.info["cmdline"] or [""])[-1] == "infersan.reference":
            return each
    return None


@pytest.mark.parametrize("args", [[], [TP], [PP]], ids=["alone", "tp", "pp"])
def test_a_server_with_a_wrong_weight_stops_its_rollout(args, tmp_path):
    env = {**ON, "INFERSAN": "contain", "LAB_FAULT": "lab.faults.model:misread_weight"}
    with parallel.engine(tmp_path, *args, env=env) as engine, watching(engine.trace) as watch:
        assert watch.health() == (200, "ok")
        for job in crowd():
            engine.complete(job.name, job.prompt, ANSWER)
        violation = first(engine.report, RULE, 180)
        assert "departs is layers.1.mlp.down_proj" in violation["details"][0]
        assert eventually(lambda: watch.health() == (503, "damaged"))


def test_its_process_yields_to_the_server_and_ends_with_it(tmp_path):
    with parallel.engine(tmp_path, env={**ON, "INFERSAN": "1"}) as engine:
        engine.complete("one", models.prompt(1, 50), 40)
        process = eventually(lambda: reference_process(engine), 60)
        assert eventually(lambda: os.sched_getscheduler(process.pid) == os.SCHED_IDLE)
        assert eventually(
            lambda: Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"
        )
        assert process.environ()["CUDA_VISIBLE_DEVICES"] == ""
        process.suspend()
        psutil.Process(process.ppid()).kill()  # its checker
        assert eventually(lambda: not process.is_running() or process.status() == "zombie", 20)


@pytest.mark.parametrize(
    "options",
    [
        # Only the lab has transformers code for "linear".
        *({"kind": kind} for kind in models.KINDS if kind != "linear"),
        {"dtype": "bfloat16"},
        {"kind": "moe", "dtype": "bfloat16"},
        pytest.param({"speculative_config": driver.ngram(3)}, marks=NGRAM),
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}},
    ],
    ids=lambda options: "-".join(f"{value}"[:12] for value in options.values()),
)
def test_healthy_models_agree(options):
    def scenario():
        rest = {name: value for name, value in options.items() if name != "kind"}
        llm = driver.start(models.tiny(options.get("kind", "llama")), **rest)
        served(llm, crowd(count=2, tokens=MIN_TOKENS))

    run = trial(scenario, "1", ON)
    assert (run.violations, gaps(run)) == ([], [])
    # A pass gathers requests for a few seconds, so a slow machine may have only the first in it.
    assert run.report["checks"][RULE] >= MIN_TOKENS


def test_a_request_is_scored_with_its_own_adapter(tmp_path):
    model = models.tiny("llama")
    path = adapters.write(model, tmp_path, 1)

    def scenario():
        from vllm.lora.request import LoRARequest

        llm = driver.start(model, enable_lora=True, max_lora_rank=adapters.RANK)
        served(llm, crowd(count=2, tokens=MIN_TOKENS, lora=LoRARequest("adapter", 1, path)))

    run = trial(scenario, "1", ON)
    assert (run.violations, gaps(run)) == ([], [])
    assert run.report["checks"][RULE] >= MIN_TOKENS


def test_a_checkpoint_that_is_overwritten_after_the_load_is_not_covered(tmp_path):
    model = shutil.copytree(models.tiny("llama"), tmp_path / "model")

    def scenario():
        llm = driver.start(str(model))
        served(llm, [])
        newer = {name: its * 2 for name, its in load_file(model / "model.safetensors").items()}
        save_file(newer, model / "new", {"format": "pt"})
        (model / "new").replace(model / "model.safetensors")
        served(llm, crowd())

    run = trial(scenario, "1", ON)
    assert run.violations == []
    assert gaps(run) == ["the checkpoint's files have changed since the server loaded them"]


@pytest.mark.parametrize(
    ("options", "folder", "reason"),
    [({"load_format": "dummy"}, "auto", "made up"), ({}, "/no/such/checkpoint", "/no/such")],
    ids=["dummy", "missing"],
)
def test_a_checkpoint_that_cannot_be_compared_is_a_gap(options, folder, reason):
    def scenario():
        served(driver.start(models.tiny("llama"), **options), crowd(count=2))

    run = trial(scenario, "1", ON | {"INFERSAN_REFERENCE": folder})
    assert run.violations == [] and reason in gaps(run)[0]
    assert run.report["runs"][0]["fully_checked"] == (folder == "auto")
