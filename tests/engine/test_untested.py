"""On a release that infersan has never seen, it acts only where a self-test shows that it may.

The defects that are put back are those that infersan had when vLLM 0.36 came out.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import infersan
from infersan.instrument import releases
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import scheduler
from lab.faults.source import rewrite
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial

pytestmark = pytest.mark.skipif(VLLM != (0, 36), reason="the defects are those of 0.36")

OLDER = (0, 30), (0, 35)
# The file, the function, and a change of its text.
EDITED_OUTPUTS = (
    "scheduler.failures",
    "Failures._withhold",
    ("_drop_logprobs(batch, place)\n", "batch.outputs.append(batch.outputs.pop(place))\n"),
)
UNREAD_CHECKPOINTS = (
    "scheduler.steps",
    "_checkpoints",
    ("mamba_prefill_checkpoints", "no_such_field"),
)
GONE_FROM_NIXL = (
    "transfer.nixl",
    "",
    ("or worker.enable_permute_local_kv\n", "or worker.src_xfer_handles_by_block_size\n"),
)
GONE_FROM_GROUPS = "worker.graph_shadow", "", ("compat.layer_specs(group)", "[group.kv_cache_spec]")
NAMES = "first", "victim", "neighbour", "last"
JOBS = [Job(name, prompt(seed, 30), 8) for seed, name in enumerate(NAMES)]


def crossed(defect):
    def scenario():
        releases.TESTED["vllm"] = OLDER
        if defect:
            module, function, change = defect
            rewrite(f"infersan.instrument.vllm.{module}:{function}", change)
        llm = driver.start(models.tiny("llama"))
        scheduler.crossed_outputs()
        return driver.run(llm, JOBS)

    return trial(scenario, "contain")


def test_an_untested_release_that_passes_the_self_test_is_contained():
    run = crossed(None)
    assert [v["action"] for v in run.violations] == ["failed"]
    assert run.value["victim"].finish_reason == "error"
    assert [gap["invariant"] for gap in run.report["not_covered"]] == ["engine"]
    assert run.report["runs"][0]["fully_checked"]


@pytest.mark.parametrize(
    ("defect", "why"),
    [(EDITED_OUTPUTS, "logprobs that are not its own"), (UNREAD_CHECKPOINTS, "a false alarm")],
)
def test_one_that_fails_it_is_only_reported_on(defect, why):
    run = crossed(defect)
    assert {v["action"] for v in run.violations} == {"reported"}
    assert {result.finish_reason for result in run.value.values()} == {"length"}
    right = isolated(oracle.greedy, models.tiny("llama"), JOBS[-1].prompt, 8)
    assert run.value["last"].tokens == right
    [gap] = [gap for gap in run.report["not_covered"] if gap["invariant"] == "contain"]
    assert gap["missed"] and why in gap["reason"]
    assert not run.report["runs"][0]["fully_checked"]


def test_the_doctor_names_each_defect(tmp_path):
    package = tmp_path / "infersan"
    shutil.copytree(Path(infersan.__file__).parent, package)
    for module, _, change in EDITED_OUTPUTS, UNREAD_CHECKPOINTS, GONE_FROM_NIXL, GONE_FROM_GROUPS:
        edit(package / "instrument" / "vllm" / f"{module.replace('.', '/')}.py", *change)
    edit(package / "instrument" / "releases.py", str(releases.TESTED["vllm"]), str(OLDER))

    command = [sys.executable, "-m", "infersan", "doctor", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["engine"]["supported"]) == (1, False)
    missing = [read["name"] for read in report["hooks"]["missing_reads"]]
    assert missing == ["worker.src_xfer_handles_by_block_size"]
    failures = {o["what"]: o["failure"] for o in report["selftest"]["outcomes"] if o["failure"]}
    assert "false alarm" in failures.pop("healthy traffic with recurrent state")
    assert "logprobs" in failures.pop("withholding a finished output")
    assert "kv_cache_spec" in failures.pop("reading the cache groups")
    assert not failures


def edit(path, old, new):
    source = path.read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
