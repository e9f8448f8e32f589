"""Real `vllm serve` on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lab.engines.driver import DEFAULTS
from lab.engines.processes import end_group, free_port

VLLM = sys.executable, "-m", "vllm.entrypoints.cli.main"


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    process: subprocess.Popen[bytes]
    log: Path


class ServerFailed(RuntimeError):
    """The server did not become healthy; the message ends with its log."""


@contextlib.contextmanager
def serve(
    model: str, *cli_args: str, env: Mapping[str, str] | None = None, timeout: float = 400
) -> Iterator[Server]:
    """Serves `model` with the driver's defaults, which `cli_args` override. The log is kept."""
    with tempfile.NamedTemporaryFile(prefix="lab-serve-", suffix=".log", delete=False) as log:
        pass
    with launch(model, *cli_args, env=env or {}, log=Path(log.name)) as server:
        wait_until_healthy(server, timeout)
        yield server


@contextlib.contextmanager
def launch(model: str, *cli_args: str, env: Mapping[str, str], log: Path) -> Iterator[Server]:
    """Like `serve`, but does not wait for the server to be healthy."""
    port = free_port()
    command = [*VLLM, "serve", model, "--host=127.0.0.1", f"--port={port}", *flags(), *cli_args]
    # Left alone, `vllm serve` spawns, and each of its processes imports vLLM anew.
    variables = {**os.environ, "VLLM_WORKER_MULTIPROC_METHOD": "fork", **env}
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(f"http://127.0.0.1:{port}", process, log)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()
        end_group(process.pid)


def flags() -> Iterator[str]:
    for name, value in DEFAULTS.items():
        yield f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        if not isinstance(value, bool):
            yield str(value)


def wait_until_healthy(server: Server, timeout: float) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + timeout
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"{server.url}/health", timeout=2):
            return
        time.sleep(0.2)
    code = server.process.returncode
    problem = f"was not healthy after {timeout} s" if code is None else f"exited with {code}"
    tail = server.log.read_text(errors="replace")[-8000:]
    raise ServerFailed(f"vllm serve {problem}; {server.log} ends:\n{tail}")
