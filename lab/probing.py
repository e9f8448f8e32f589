"""Servers for `infersan probe` to test, and the command itself."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import models
from lab.engines import forked
from lab.engines.server import wait_until_healthy
from lab.engines.versions import runners

_PATCHES = "lab.faults.unnamed:install"


@dataclass(frozen=True)
class Probed:
    url: str
    switch: Path

    @contextlib.contextmanager
    def fault(self, name: str) -> Iterator[None]:
        """One of `lab.faults.unnamed.NAMES` is active meanwhile, and must strike."""
        self.switch.write_text(name)
        try:
            yield
        finally:
            self.switch.write_text("")
        assert self.switch.with_suffix(".fired").read_text() == name


@contextlib.contextmanager
def server(
    folder: Path, *flags: str, model: str | None = None, env: Mapping[str, str] | None = None
) -> Iterator[Probed]:
    """`vllm serve` of the tiny Llama, with infersan off unless `env` says otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    switch = folder / "switch"
    switch.write_text("")
    variables = {"INFERSAN": "0", "INFERSAN_DIR": str(folder / "trace"), "LAB_FAULT": _PATCHES}
    variables |= {"LAB_FAULT_SWITCH": str(switch), **(env or {})}
    if "VLLM_USE_V2_MODEL_RUNNER" not in os.environ:
        variables |= runners()[0].env
    name = model or models.tiny("llama")
    with forked.launch(name, *flags, env=variables, log=folder / "server.log") as started:
        wait_until_healthy(started, 400)
        yield Probed(started.url, switch)


def probe(*arguments: str) -> dict[str, Any]:
    """The JSON of the real command, with the first server's keys at the top level too."""
    command = [sys.executable, "-m", "infersan", "probe", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.stdout, done.stderr
    outcome = json.loads(done.stdout)
    assert outcome["exit_code"] == done.returncode
    return outcome["servers"][0] | outcome
