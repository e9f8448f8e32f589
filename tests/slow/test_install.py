"""infersan as users install it, away from the checkout. Needs a package index."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import tomllib

from lab import models
from lab.cache import CHECKOUT
from lab.isolate import isolated
from tests.unit.damage import FIXTURES

VERSIONS = (
    "import json; from importlib import metadata; "
    "print(json.dumps(sorted([d.name, d.version, str(d._path)] for d in metadata.distributions())))"
)
SERVE = """
import sys
import infersan
from lab.engines import driver
from lab.models import oracle
from lab.faults import worker
from lab.scenarios.defects import prompt

if __name__ == "__main__":
    assert infersan.__file__.startswith(sys.prefix), infersan.__file__
    right = oracle.greedy(sys.argv[1], prompt(8, 100), 8)
    llm = driver.start(sys.argv[1])
    worker.stale_position()
    assert driver.run(llm, [driver.Job("victim", prompt(8, 100), 8)])["victim"].tokens == right
"""
# What an engine's process and `infersan watch` use of the dependencies.
RECORD = """
import importlib, logging, pkgutil, sys
from pathlib import Path
import infersan
from infersan import settings
from infersan.dashboards.metrics import sidecar
from infersan.instrument import hooks
from infersan.instrument.recorder import Recorder
from infersan.trace.follower import Follower
from prometheus_client import generate_latest

for module in pkgutil.walk_packages(infersan.__path__, "infersan."):
    try:
        importlib.import_module(module.name.removesuffix(".__main__"))
    except ModuleNotFoundError as error:
        assert error.name in ("torch", "triton", "vllm", "sglang", "opentelemetry", "pytest"), error
given = settings.read({"INFERSAN": "1", "INFERSAN_DIR": "own"})
recorder = Recorder(given, "run", {}, logging.getLogger())
assert recorder.open("worker").sync()
hooks.Row("colorsys", "rgb_to_hsv").on_import(recorder, hooks.around(lambda *_: "hooked"))
assert importlib.import_module("colorsys").rgb_to_hsv() == "hooked"
served = sidecar.Sidecar("127.0.0.1", 0, Follower(Path("own")))
assert b"infersan_processes 1.0" in generate_latest(served.registry)
"""


def run(*command, cwd=None, code=0, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "INFERSAN"))}
    env = inherited | {"PYTHONNOUSERSITE": "1", **variables}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == code, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The package as it would be committed now."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(CHECKOUT / "infersan", folder / "infersan")
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(CHECKOUT / name, folder)
    who = "-c", "user.name=lab", "-c", "user.email=lab@localhost"
    for words in ("init", "-q"), ("add", "."), (*who, "commit", "-qm", "Snapshot"):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, repository)
    (built,) = folder.glob("infersan-*-py3-none-any.whl")
    return built


def beside_the_engine(folder):
    """An environment with this vLLM, its pinned dependencies and the lab, and no checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    shutil.copytree(CHECKOUT / "lab", site / "lab")
    lab = metadata.distribution("infersan_lab")._path
    shutil.copytree(lab, site / lab.name)
    layers = (metadata.distribution(name).locate_file("") for name in ("vllm", "torch"))
    (site / "engine.pth").write_text("".join(f"{layer}\n" for layer in layers))
    return folder / "bin"


def read_with_every_command(infersan, traces, rule, cwd):
    report = json.loads(run(infersan, "report", "--json", traces, cwd=cwd, code=1))
    assert [each["invariant"] for each in report["violations"]] == [rule]
    assert (report["internal_errors"], report["problems"]) == (0, [])
    assert "1 violation" in run(infersan, "view", traces, cwd=cwd)
    assert "Wrote" in run(infersan, "export", traces, "-o", "trace.json", cwd=cwd)
    assert report["runs"][0]["id"] in run(infersan, "list", traces, cwd=cwd)
    assert run(infersan, "assets", "assets", cwd=cwd).count("wrote") == 3
    assert len(run(infersan, "runbook", rule, cwd=cwd)) > 200
    return report


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_beside_an_engine_it_changes_no_version_and_catches_a_fault(source, request, tmp_path):
    tools = beside_the_engine(tmp_path / "env")
    python, model = tools / "python", isolated(models.tiny, "llama")
    before = json.loads(run(python, "-c", VERSIONS, cwd=tmp_path))
    assert "infersan" not in [name for name, *_ in before]
    if source == "wheel":
        package = f"{request.getfixturevalue('wheel')}[otel]"
    else:
        package = f"git+file://{request.getfixturevalue('repository')}"
    run(python, "-m", "pip", "install", package, cwd=tmp_path)
    after = json.loads(run(python, "-c", VERSIONS, cwd=tmp_path))
    assert [each for each in after if each[0] != "infersan"] == before

    (tmp_path / "serve.py").write_text(SERVE)
    run(python, "serve.py", model, cwd=tmp_path, INFERSAN="contain", INFERSAN_DIR="traces")
    report = read_with_every_command(tools / "infersan", "traces", "step.inputs", tmp_path)
    assert report["violations"][0]["action"] == "recomputed"


@pytest.mark.parametrize("age", ["newest", "oldest"])
def test_without_torch_the_reading_commands_work(age, wheel, tmp_path):
    """`oldest` has each dependency at its declared lower bound, and Python 3.10 if there is one."""
    uv = Path(metadata.distribution("uv").locate_file("")).parents[2] / "bin" / "uv"
    python, pins = sys.executable, []
    if age == "oldest":
        found = subprocess.run([uv, "python", "find", "3.10"], capture_output=True, text=True)
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
        python = found.stdout.strip() or python
        pins = [re.sub(">=", "==", each) for each in project["dependencies"]]
    tools = tmp_path / "env" / "bin"
    run(python, "-m", "venv", "--without-pip", tools.parent)
    run(uv, "pip", "install", "-q", "--python", tools / "python", wheel, *pins)
    installed = json.loads(run(tools / "python", "-c", VERSIONS, cwd=tmp_path))
    assert not {"torch", "vllm"} & {name for name, *_ in installed}

    (tmp_path / "traces").mkdir()
    run("tar", "xf", FIXTURES / "nixl.tar.xz", "-C", tmp_path / "traces")
    read_with_every_command(tools / "infersan", "traces", "transfer.order", tmp_path)
    run(tools / "python", "-c", RECORD, cwd=tmp_path)
