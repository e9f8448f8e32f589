"""The example of a rule in another package, installed away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

from lab import models
from lab.cache import CHECKOUT

RULE = "scheduler.thrashing"
# The pool has eight blocks. Each urgent request outgrows its four, and takes the victim's.
SERVE = """
import sys
from lab.engines.driver import Job, run, start
from lab.models import prompt

if __name__ == "__main__":
    llm = start(sys.argv[1], scheduling_policy="priority", enable_prefix_caching=False,
                num_gpu_blocks_override=9, max_model_len=256)
    for name, times in (("lucky", 2), ("victim", 4)):
        urgent = [Job(f"{name}-{n}", prompt(n, 127), 4, wait=7) for n in range(times)]
        run(llm, [Job(name, prompt(9, 97), 31, priority=9), *urgent])
"""


def test_an_installed_rule_fires_on_a_real_engine_beside_one_that_cannot_load(tmp_path):
    site = tmp_path / "site"
    env = os.environ | {
        "PYTHONPATH": str(site),
        "INFERSAN": "1",
        "INFERSAN_DIR": str(tmp_path / "traces"),
    }

    def python(*arguments, code=0):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == code, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done.stdout + done.stderr

    copy = shutil.copytree(CHECKOUT / "examples" / "thrashing-rule", tmp_path / "copy")
    python("-m", "pip", "install", "-q", "--no-deps", "--target", site, copy)
    shutil.rmtree(copy)
    (declared,) = site.glob("*.dist-info/entry_points.txt")
    declared.write_text(f"{declared.read_text()}\nacme.absent = no_such_module:Rule\n")

    (tmp_path / "serve.py").write_text(SERVE)
    log = python("serve.py", models.tiny("llama"))
    assert "acme.absent: no_such_module:Rule could not be loaded: ModuleNotFoundError" in log

    report = json.loads(python("-m", "infersan", "report", "--json", code=1))
    found = [(each["invariant"], each["requests"]) for each in report["violations"]]
    assert found == [(RULE, ["victim"])]
    assert report["checks"][RULE] and report["checks"]["kv.written"]
    assert report["runs"][0]["missed"] == ["acme.absent"]
    assert report["internal_errors"] == 0
    assert "--max-num-seqs" in python("-m", "infersan", "runbook", RULE)
