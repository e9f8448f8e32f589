"""SGLang's real `launch_server`, entered in a fork, so that many servers pay for one import."""

import contextlib
import http.client
import json
import multiprocessing
import os
import runpy
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import isolate, models
from lab.engines.processes import detach, free_port
from lab.models import oracle
from lab.waiting import eventually

POOL = 2048  # tokens
TP = "--tp-size=2"
# For the `mixed` model, which has a sliding-window pool. SGLang's transformers backend attends to
# one position more than the checkpoint's window.
WINDOW = f'--json-model-override-args={{"sliding_window": {models.WINDOW - 1}}}'
FLAGS = f"--max-total-tokens={POOL}", "--context-length=512", "--skip-server-warmup"
# A server that has this flag lets `Server.call` use its administrative routes.
_KEY = secrets.token_hex(16)
ADMIN = f"--admin-api-key={_KEY}"
# Otherwise /health sends a request of its own through the scheduler.
_ENV = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
_ON_CPU = "SGLANG_USE_CPU_ENGINE" in os.environ  # as under scripts/engine
# Triton's and torch's kernels need neither FlashInfer nor FlashAttention.
_GPU_FLAGS = (
    *("--attention-backend=triton", "--sampling-backend=pytorch", "--disable-flashinfer-autotune"),
    *("--dtype=bfloat16", "--mem-fraction-static=0.97", "--max-running-requests=16"),
    *("--cuda-graph-max-bs-decode=8", "--cuda-graph-max-bs-prefill=64"),
)
_GPU_ENV = {
    "SGLANG_IS_FLASHINFER_AVAILABLE": "0",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
}


class ServerFailed(RuntimeError):
    """The server did not become healthy; the message ends with its log."""


@dataclass(frozen=True)
class Reply:
    status: int
    tokens: list[int]
    cached: int  # prompt tokens found in the prefix cache
    error: str | None  # also that of a request aborted under status 200
    retractions: int = 0


@dataclass(frozen=True)
class Server:
    url: str
    process: multiprocessing.Process
    folder: Path
    model: str

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    @property
    def trace(self) -> Path:
        return self.folder / "trace"

    def report(self) -> dict[str, Any]:
        """As `infersan report --json` prints it."""
        return summarize(read(self.trace))

    def right(self, tokens: Sequence[int], n: int) -> list[int]:
        return oracle.greedy(self.model, tokens, n)

    def generate(self, name: str, tokens: Sequence[int], n: int, **fields: Any) -> Reply:
        with self.sent(name, tokens, n, **fields) as connection:
            return reply(connection)

    def together(
        self, prompts: Mapping[str, Sequence[int]], n: int, **fields: Any
    ) -> dict[str, Reply]:
        """Sends every named prompt before it waits for any."""
        with contextlib.ExitStack() as stack:
            sent = {
                name: stack.enter_context(self.sent(name, tokens, n, **fields))
                for name, tokens in prompts.items()
            }
            return {name: reply(connection) for name, connection in sent.items()}

    @contextlib.contextmanager
    def sent(
        self, name: str, tokens: Sequence[int], n: int, timeout: float = 90, **fields: Any
    ) -> Iterator[http.client.HTTPConnection]:
        """Posts a greedy request without waiting; `reply` reads the answer."""
        sampling = {"max_new_tokens": n, "temperature": 0, "ignore_eos": True}
        body = {
            "rid": name,
            "input_ids": list(tokens),
            **fields,
            "sampling_params": sampling | fields.get("sampling_params", {}),
        }
        with self._request("POST", "/generate", body, timeout) as connection:
            yield connection

    def abort(self, name: str) -> None:
        """SGLang also aborts every request whose id starts with this one's."""
        self.call("/abort_request", {"rid": name})

    def call(self, path: str, body: Any = None, timeout: float = 30) -> tuple[int, str]:
        """The status and text of a POST, or of a GET if there is no body."""
        with self._request("GET" if body is None else "POST", path, body, timeout) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def first(self, rule: str, timeout: float = 60) -> dict[str, Any]:
        """Waits for a violation of the rule. infersan swallows its own errors; here they fail."""

        def look() -> list[dict[str, Any]]:
            return [found for found in self.report()["violations"] if found["invariant"] == rule]

        found, final = eventually(look, timeout), self.report()
        assert found, f"no {rule} in {timeout} s, but {final['violations']}; see {self.log}"
        assert final["internal_errors"] == 0, self.log
        return found[0]

    def kill_checker(self) -> None:
        """That of the first rank. Returns once its successor has begun."""

        def checkers() -> list[int]:
            (run,) = read(self.trace, patience=0)
            firsts = (p for p in run.processes if p.info["role"] == "engine core")
            return [int(p.info["checker"]) for p in firsts]

        pid = checkers()[-1]
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: checkers()[-1] != pid), self.log

    def wait_until_healthy(self, timeout: float = 300) -> None:
        def settled() -> bool:
            with contextlib.suppress(OSError):
                return self.process.exitcode is not None or self.call("/health")[0] == 200
            return False

        if eventually(settled, timeout) and self.process.exitcode is None:
            return
        code = self.process.exitcode
        problem = f"was not healthy after {timeout} s" if code is None else f"exited with {code}"
        tail = self.log.read_text(errors="replace")[-8000:]
        raise ServerFailed(f"SGLang {problem}; {self.log} ends:\n{tail}")

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: Any, timeout: float
    ) -> Iterator[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=timeout)
        with contextlib.closing(connection):
            text = None if body is None else json.dumps(body)
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_KEY}"}
            connection.request(method, path, text, headers)
            yield connection


@contextlib.contextmanager
def serve(
    folder: Path,
    *flags: str,
    kind: str = "llama",
    model: str = "",
    env: Mapping[str, str] | None = None,
    wait: bool = True,
) -> Iterator[Server]:
    """Serves a tiny model. `flags` override `FLAGS`; the log and trace are kept under `folder`."""
    if _ON_CPU:
        isolate.preload()
        isolate.require_no_plugins()
    model, port = model or models.tiny(kind), free_port()
    folder.mkdir(parents=True, exist_ok=True)
    arguments = [f"--model-path={model}", "--host=127.0.0.1", f"--port={port}", *FLAGS, *flags]
    variables = {
        **_ENV,
        # Each pass imports torch anew. The tests of `model.reference` turn it on.
        "INFERSAN_REFERENCE": os.environ.get("INFERSAN_REFERENCE", "off"),
        "INFERSAN_DIR": str(folder / "trace"),
        "LAB_STORE": str(folder.resolve() / f"store-{port}"),
        **(env or {}),
    }
    log = folder / "server.log"
    log.touch()
    process = multiprocessing.get_context("fork").Process(
        target=_launch, args=(arguments, variables, log)
    )
    process.start()
    try:
        server = Server(f"http://127.0.0.1:{port}", process, folder, model)
        if wait:
            server.wait_until_healthy()
        yield server
    finally:
        # SGLang takes seconds over SIGTERM, and a stopped rank never sees it.
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def reply(connection: http.client.HTTPConnection) -> Reply:
    response = connection.getresponse()
    text = response.read().decode()
    if response.status != 200:
        return Reply(response.status, [], 0, text)
    body = json.loads(text)
    about = body["meta_info"]
    ending = about["finish_reason"]
    error = (ending.get("message") or "aborted") if ending["type"] == "abort" else None
    cached, retractions = about.get("cached_tokens", 0), about.get("num_retractions", 0)
    return Reply(200, body.get("output_ids", []), cached, error, retractions)


def _launch(arguments: list[str], env: Mapping[str, str], log: Path) -> None:
    detach(log)
    os.environ.update(env)
    if not _ON_CPU:  # its imports initialise CUDA, after which no fork works
        command = [sys.executable, "-m", "sglang.launch_server", *_GPU_FLAGS, *arguments]
        faults = f"lab.sglang.plugin:without_cutlass,{env.get('LAB_FAULT', '')}"
        os.execve(sys.executable, command, _GPU_ENV | dict(os.environ) | {"LAB_FAULT": faults})
    # SGLang insists on spawning, and each of its processes would import it anew.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.argv[1:] = arguments
    del sys.modules["sglang.launch_server"]  # runpy warns of a module that is imported already
    runpy.run_module("sglang.launch_server", run_name="__main__")
