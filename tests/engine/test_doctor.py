import json
import os
import subprocess
from importlib import metadata

from infersan import catalog


def test_doctor_finds_every_hook_and_probes_every_defect(tmp_path):
    on = {"INFERSAN": "1", "INFERSAN_FIXES": "preemption-cache", "INFERSAN_DIR": str(tmp_path)}
    command = ["infersan", "doctor", "--json"]
    done = subprocess.run(command, env=os.environ | on, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    report = json.loads(done.stdout)

    assert report["engine"]["version"] == metadata.version("vllm")
    assert report["engine"]["supported"] and report["plugin"]["loads"]
    assert {hook["found"] for hook in report["hooks"]["targets"]} == {True}
    assert report["hooks"]["missing_reads"] == []
    assert {outcome["failure"] for outcome in report["selftest"]["outcomes"]} == {""}
    fixes = {fix["fix"]: fix for fix in report["defects"]["fixes"]}
    assert list(fixes) == list(catalog.FIXES)
    assert fixes["preemption-cache"]["present"] and fixes["preemption-cache"]["enabled"]
    assert list(tmp_path.iterdir()) == []
