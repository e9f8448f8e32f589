"""What infersan adds to real `vllm serve` on a GPU, beside a second stock server as a control.

scripts/gpu --benchmark serve:0.6b
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from functools import partial
from pathlib import Path

from benchmarks import traffic
from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab.engines.processes import free_port

LOADS = [*traffic.LOADS][:3]
SIDES = {"off": "0", "control": "0", "report": "1", "contain": "contain"}


def start(shape: str, side: str, port: int, runs: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", traffic.model(shape)]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--served-model-name=m", "--disable-uvicorn-access-log"]
    for name, value in traffic.options(shape).items():
        given = json.dumps(value) if isinstance(value, dict) else value
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={given}"))
    variables = {"INFERSAN": SIDES[side], "VLLM_CACHE_ROOT": f"{runs}-{side}-cache"}
    with open(f"{runs}-{side}.log", "w") as log:
        return subprocess.Popen(
            command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )


def await_health(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health"),
        ):
            return
        time.sleep(1)
    raise RuntimeError(f"a server exited with {server.returncode}; see its log")


def body(prompt: list[int], answer: int) -> dict:
    sampling = {"max_tokens": answer, "ignore_eos": True, "temperature": 0.7}
    return {"model": "m", "prompt": prompt, **sampling}


def main() -> int:
    options = traffic.arguments(__doc__)
    runs, ports = Path(os.environ["INFERSAN_DIR"]), {side: free_port() for side in SIDES}

    def turn(concurrency: int, side: str) -> float:
        url = f"http://127.0.0.1:{ports[side]}/v1/completions"
        return traffic.post(url, concurrency, body, "usage")

    with traffic.starting() as alone, contextlib.ExitStack() as stack:
        servers = {side: start(options.shape, side, port, runs) for side, port in ports.items()}
        for server in servers.values():
            stack.callback(end, server)
        for side, server in servers.items():
            await_health(server, ports[side])
            for concurrency in LOADS:
                turn(concurrency, side)
        alone()
        for concurrency in LOADS:
            result = traffic.compare([*SIDES], partial(turn, concurrency), options.seconds)
            print(f"serve:{options.shape}, {concurrency} at a time: {result}", flush=True)
    report = summarize(read(runs))
    print({key: report[key] for key in ("steps", "violations_seen", "errors", "not_covered")})
    return int(bool(report["violations"] or not all(r["fully_checked"] for r in report["runs"])))


def end(server: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


if __name__ == "__main__":
    sys.exit(main())
