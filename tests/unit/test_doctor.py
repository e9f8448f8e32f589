"""The engine here is a stub that misbehaves. `tests/engine/test_doctor.py` has the real one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from infersan.cli import main
from infersan.doctor import child
from tests.unit.machines import INTERLEAVED, install_smi

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("INFERSAN", "VLLM", "CUDA", "NCCL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("INFERSAN_DIR", str(tmp_path / "traces"))
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    install_smi(tmp_path, monkeypatch)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def package(name, version, files):
        site = tmp_path / name
        info = f"{name}-{version}.dist-info"
        for path, text in {"{}/METADATA": f"Name: {name}\nVersion: {version}\n", **files}.items():
            file = site / path.format(info)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        monkeypatch.syspath_prepend(site)

    return package


@pytest.fixture
def examined(monkeypatch, install):
    """The records of an engine that was examined to the end, beside an installed plugin."""
    records = []
    points = "[vllm.general_plugins]\ninfersan = infersan.plugin:register\n"
    install("infersan", "0", {"{}/entry_points.txt": points})
    monkeypatch.setattr(child, "examine", lambda *_: child.Examination("0.35.0", records, "", []))
    return records


@pytest.fixture
def doctor(capfd):
    def run(*arguments):
        code = main(["doctor", "--json", *map(str, arguments)])
        return code, json.loads(capfd.readouterr().out)

    return run


def said(section, level):
    items = [item for item in section["items"] if item["level"] == level]
    return "\n".join(line for item in items for line in (item["message"], *item["details"]))


def test_with_no_engine_and_no_gpu_nothing_is_checked(doctor):
    code, report = doctor()
    assert code == 3
    assert "vLLM is not installed" in said(report["engine"], "note")
    assert "nvidia-smi is not on PATH" in said(report["topology"], "note")


def test_a_paste_on_standard_input_gets_its_pairs_and_an_order():
    done = subprocess.run(
        [sys.executable, "-m", "infersan", "doctor", "--topology", "-", "--tp", "2", "--dp", "2"],
        input=INTERLEAVED,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "7"},  # this host's, not the pasted one's
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(
        r"SYS, across NUMA nodes: 4 pairs\s+0 with 1,3; 1 with 2; 2 with 3", done.stdout
    )
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,3,0,2\n" in done.stdout
    assert "ACSCtl" in done.stdout


def test_an_nvlink_host_needs_no_new_order_and_no_advice(tmp_path, doctor):
    (tmp_path / "paste").write_text(re.sub("SYS|PIX", "NV4", INTERLEAVED))
    code, report = doctor("--topology", tmp_path / "paste", "--tp", 2, "--pp", 2)
    assert code == 0
    assert "among 0-3" in said(report["topology"], "note")
    assert "0,1,2,3, is as close as any found" in said(report["placement"], "ok")
    assert report["nccl"]["items"] == []


def test_a_live_order_stays_within_the_visible_gpus(gpus, doctor, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,0")
    monkeypatch.setenv("NCCL_P2P_LEVEL", "0")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    code, report = doctor("--tp", 2)
    assert (code, report["topology"]["source"]) == (0, "live")
    assert (report["placement"]["present"], report["placement"]["proposed"]) == ([1, 2], [0, 2])
    assert re.findall(r"NCCL_\w+", said(report["nccl"], "warning")) == ["NCCL_P2P_LEVEL"]


def test_an_order_that_was_asked_for_and_not_given_exits_3(examined, doctor):
    assert (doctor()[0], doctor("--tp", 2)[0]) == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--topology", "no\x1b[2Jfile"], r"no\x1b[2Jfile: No such file"),
        (["--topology", "."], "Is a directory"),
        (["--topology", __file__], "holds no matrix"),
        (["--tp", "4", "--dp", "2"], "8 ranks, more than the GPUs available (4)"),
    ],
)
def test_unusable_input_exits_2(gpus, capfd, arguments, cause):
    assert main(["doctor", *arguments]) == 2
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(("flag", "code", "level"), [("1", 1, "problem"), ("0", 0, "warning")])
def test_a_wrong_variable_is_named_on_or_off(gpus, doctor, monkeypatch, flag, code, level):
    monkeypatch.setenv("INFERSAN", flag)
    monkeypatch.setenv("INFERSAN_DEEP", "lots")
    status, report = doctor()
    assert status == code
    assert "INFERSAN_DEEP: 'lots' is not valid" in said(report["settings"], level)


def test_the_environment_stays_text_in_the_terminal(capfd, monkeypatch, tmp_path):
    (tmp_path / "a\x1b[2J").touch()
    monkeypatch.setenv("INFERSAN_DIR", str(tmp_path / "a\x1b[2J" / "traces"))
    main(["doctor"])
    output = capfd.readouterr().out
    assert r"a\x1b[2J is no writable folder" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("allowed", "loads"), [("lab,infersan", True), ("lab, infersan", False), ("", False)]
)
def test_vllm_plugins_must_name_infersan(examined, doctor, monkeypatch, allowed, loads):
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    code, report = doctor()
    assert (code, report["plugin"]["loads"]) == (0 if loads else 1, loads)


def test_a_defect_is_a_warning_until_its_fix_is_on(examined, doctor, monkeypatch):
    examined.append({"kind": "defect", "fix": "lora-reload", "present": True, "reason": ""})
    code, report = doctor()
    assert code == 0
    assert "lora-reload: present" in said(report["defects"], "warning")
    assert "INFERSAN_FIXES=lora-reload" in said(report["defects"], "note")
    monkeypatch.setenv("INFERSAN", "1")
    monkeypatch.setenv("INFERSAN_FIXES", "auto")
    assert [item["level"] for item in doctor()[1]["defects"]["items"]] == ["ok"]


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("raise ImportError('no libcuda')", "ended with status 1"),
        ("import os; os.kill(os.getpid(), 9)", "died of signal 9"),
        ("import time; time.sleep(60)", "was stopped after 4 s"),
    ],
)
def test_an_engine_that_cannot_be_imported_is_reported(install, doctor, source, ending):
    install("vllm", "0.35.0", {"vllm/__init__.py": f"print('noise', flush=True)\n{source}"})
    report = doctor("--timeout", 4 if "sleep" in source else 60)[1]
    told = said(report["engine"], "unknown")
    assert re.search(f"{ending}.* while importing vllm", told)
    assert ("no libcuda" if "libcuda" in source else "noise") in told


def test_a_target_is_found_or_missing_or_unknown(install, doctor):
    files = {
        "vllm/__init__.py": "print('noise')",
        "vllm/v1/core/block_pool.py": "class BlockPool:\n    def free_blocks(self): ...",
        "vllm/v1/engine/core.py": "import absent_dependency",
    }
    install("vllm", "0.99.0rc1", files)
    code, report = doctor()
    found = {hook["target"]: hook["found"] for hook in report["hooks"]["targets"]}
    assert (code, report["engine"]["supported"]) == (1, False)
    assert "no entry point" in said(report["plugin"], "problem")
    assert found["vllm.v1.core.block_pool.BlockPool.free_blocks"] is True
    assert found["vllm.v1.core.block_pool.BlockPool.get_new_blocks"] is False
    assert found["vllm.v1.core.sched.scheduler.Scheduler.__init__"] is False
    assert found["vllm.v1.engine.core.EngineCore.collective_rpc"] is None
    assert "preemption-cache: the probe failed" in said(report["defects"], "unknown")


def test_a_refusal_is_a_problem_only_with_its_fix_on(examined, doctor, monkeypatch):
    verdict = {"setting": "micro-batching", "action": "refuse", "message": "It splits."}
    examined.append({"kind": "invariance", "on": True, "verdicts": [verdict], "reason": ""})
    code, report = doctor("--", "model", "--enable-dbo")
    assert code == 0 and "INFERSAN_FIXES=batch-invariance" in said(report["invariance"], "warning")
    monkeypatch.setenv("INFERSAN", "1")
    monkeypatch.setenv("INFERSAN_FIXES", "auto")
    code, report = doctor("--", "model", "--enable-dbo")
    assert code == 1 and "refuses to start" in said(report["invariance"], "problem")
