"""A user's project for the pytest plugin: its tests run in a pytest of their own, on stand-ins.

`python -m tests.unit.pytest_project` is a server, which calls the method that each line names.
"""

import contextlib
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple
from xml.etree import ElementTree

import tomllib

ROOT = Path(__file__).parents[2]
HEAD = "import os, pytest\nfrom tests.unit.pytest_project import Engine, served\n"


class Engine:
    """Attaches as an engine does, so the environment decides the mode and the folder."""

    def __init__(self):
        from infersan import plugin
        from tests.unit.server import Server

        plugin.attach()
        self.recorder = plugin._attached["torch"].open("engine core")
        self.server = Server(self.recorder)

    def serve(self):
        self.server.serve(20)

    def wait(self):
        assert self.recorder.sync()

    def corrupt(self):
        self.server.free_a_block_in_use()

    def announce(self, rule, severity, requests=(), times=1):
        """As another process of the run would, for what made-up steps cannot cause."""
        from infersan.checker.monitor import Monitor
        from infersan.events import Finding

        recorder, info = self.recorder, {"role": "worker", "pid": 0}
        monitor = Monitor(recorder.settings, recorder.run, info, recorder.log)
        finding = Finding(rule, [], "it is made up", expected="", actual="", severity=severity)
        for _ in range(times):
            monitor.announce(monitor.violation(os.urandom(4).hex(), 0, 1, finding, [*requests]))
        monitor.close()


@contextlib.contextmanager
def served(**variables):
    """Yields a function that has an engine in a child process call a method."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as child:

        def call(method):
            print(method, file=child.stdin, flush=True)
            assert child.stdout.readline() == "done\n"

        yield call


class Outcome(NamedTuple):
    code: int
    output: str
    cases: dict[str, list[tuple[str, str]]]  # by test, from JUnit: each failure, error or skip

    @property
    def verdicts(self):
        return {name: [kind for kind, _ in its] for name, its in self.cases.items()}

    def text(self, name):
        return "\n".join(text for _, text in self.cases[name])


def _declare(site):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (plugin,) = project["entry-points"]["pytest11"].items()
    (info := site / "infersan-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: infersan\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[pytest11]\n{' = '.join(plugin)}\n")


def run(folder, tests, *options, ini="", conftest="", path=(), **variables):
    """The plugin is found by the entry point that pyproject.toml declares."""
    folder.mkdir(exist_ok=True)
    (folder / "test_it.py").write_text(HEAD + dedent(tests))
    (folder / "conftest.py").write_text(HEAD + dedent(conftest))
    (folder / "pytest.ini").write_text(f"[pytest]\n{ini}")
    if not entry_points(group="pytest11", name="infersan"):  # the tools' environment has none
        _declare(folder / "site")
    env = {k: v for k, v in os.environ.items() if not k.startswith(("INFERSAN", "PYTEST"))}
    env["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, folder / "site", *path]))
    env |= {"INFERSAN_DIR": str(folder / "traces"), **variables}
    (junit := folder / "junit.xml").unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "--strict-markers", f"--junitxml={junit}", *options]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    cases = {}
    for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
        cases.setdefault(case.get("name"), []).extend((each.tag, each.text) for each in case)
    return Outcome(done.returncode, done.stdout + done.stderr, cases)


def fail_only_the_faulty_test(folder, fixture, rule, **variables):
    """`fixture` defines `ask(name, seed)` on a real engine, whose fault strikes "victim"."""
    tests = """
        def test_before(ask): ask("before", 1)
        def test_fault(ask): ask("victim", 2)
        def test_after(ask): ask("after", 3)
    """
    variables |= {"INFERSAN": "strict", "INFERSAN_REFERENCE": "off"}
    done = run(folder, tests, "--infersan", conftest=fixture, **variables)
    verdicts = {"test_before": [], "test_fault": ["failure"], "test_after": []}
    assert (done.code, done.verdicts) == (1, verdicts), done.output
    text = done.text("test_fault")
    assert text.startswith(f"{rule}: ") and "victim" in text and "by itself" not in text, text
    assert "during 3 of 3 tests" in done.output


if __name__ == "__main__":
    engine = Engine()
    engine.wait()  # as an engine does at start-up
    for line in sys.stdin:
        getattr(engine, line.strip())()
        print("done", flush=True)
