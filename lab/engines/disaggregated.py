"""A prefill and a decode `vllm serve`, joined by real NIXL on loopback. The caller routes."""

import contextlib
import http.client
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab import models
from lab.engines import forked
from lab.engines.processes import free_port
from lab.engines.server import Server, wait_until_healthy
from lab.faults.link import OPEN, STRUCK
from lab.scenarios.defects import prompt
from lab.waiting import eventually  # noqa: F401

T = TypeVar("T")
Params = dict[str, Any]

POOL = 64  # blocks; few enough that a test can have them all reused
NIXL: Mapping[str, Any] = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
OFFER: Mapping[str, Any] = {"do_remote_decode": True, "do_remote_prefill": False}
_EXTRA = "kv_connector_extra_config"
_LEASE_SECONDS = 90  # vLLM's 30 can run out on a busy machine, and it then declines the read


@dataclass(frozen=True)
class Options:
    """How one of the two servers is started."""

    env: Mapping[str, str] = field(default_factory=dict)
    args: Sequence[str] = ()
    connector: Mapping[str, Any] = field(default_factory=dict)  # over `NIXL` and the side's role
    model: str | None = None  # a folder, in place of the pair's model


@dataclass(frozen=True)
class Reply:
    status: int
    tokens: list[int]
    params: Params | None  # the kv_transfer_params that came back


@dataclass(frozen=True)
class Side:
    server: Server
    folder: Path

    def complete(self, name: str, tokens: Sequence[int], n: int, **fields: Any) -> Reply:
        with self.sent(name, tokens, n, **fields) as connection:
            return reply(connection)

    @contextlib.contextmanager
    def sent(
        self,
        name: str,
        tokens: Sequence[int],
        n: int,
        timeout: float = 90,
        replica: int | None = None,
        **fields: Any,
    ) -> Iterator[http.client.HTTPConnection]:
        """Posts a greedy completion, to one data-parallel `replica` if that is given. Leaving
        before it has been answered aborts it."""
        body = {
            "request_id": name,
            "prompt": list(tokens),
            "max_tokens": n,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            **fields,
        }
        with contextlib.closing(self._connect(timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            if replica is not None:
                headers["X-data-parallel-rank"] = str(replica)
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            yield connection

    def churn(self, seed: int) -> None:
        """Writes other prompts over every free block, which also empties the prefix cache."""
        for i in range(POOL // 15 + 1):
            self.complete(f"churn-{seed}-{i}", prompt(10**6 + 100 * seed + i, 480), 1)

    def report(self) -> dict[str, Any]:
        """As `infersan report --json` prints it."""
        return summarize(read(self.folder / "trace"))

    def metric(self, name: str) -> float:
        with contextlib.closing(self._connect(30)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{"))

    def struck(self, fault: str, name: str) -> bool:
        """Whether a fault of `lab.faults.transfers` or `link` has struck the named request."""
        return f"{STRUCK} {fault} cmpl-{name}-0" in self.server.log.read_text(errors="replace")

    def open_link(self, name: str) -> None:
        """Lets the named request's transfer through a `held_link`."""
        with (self.folder / OPEN).open("a") as file:
            print(f"cmpl-{name}-0", file=file)

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.server.url.removeprefix("http://"), timeout=timeout)


@dataclass(frozen=True)
class Pair:
    model: str
    producer: Side
    consumer: Side

    def prefill(self, name: str, tokens: Sequence[int], **fields: Any) -> Params:
        paired = {"transfer_id": name}  # from 0.36, a router must give both sides one in push mode
        fields = {"kv_transfer_params": {**OFFER, **paired}, **fields}
        answer = self.producer.complete(name, tokens, 1, **fields)
        if not answer.params:
            raise RuntimeError(f"no blocks were offered: {answer}; see {self.producer.server.log}")
        return {**answer.params, **paired}

    def decode(
        self, name: str, tokens: Sequence[int], params: Params, n: int, **fields: Any
    ) -> Reply:
        return self.consumer.complete(name, tokens, n, kv_transfer_params=params, **fields)

    def ask(self, name: str, tokens: Sequence[int], n: int, **fields: Any) -> Reply:
        return self.decode(name, tokens, self.prefill(name, tokens, **fields), n, **fields)

    def violations(self) -> list[dict[str, Any]]:
        """Of the sides that run infersan. It swallows its own errors; here they fail the test."""
        found = []
        for side in self.producer, self.consumer:
            if (side.folder / "trace").exists():
                report = side.report()
                assert report["internal_errors"] == 0, side.server.log
                found += report["violations"]
        return found

    def watch(self, scenario: Callable[["Pair"], T]) -> tuple[T, list[dict[str, Any]]]:
        """Runs the scenario, and also returns the violations that are new."""
        known = {(found["run"], found["id"]) for found in self.violations()}
        value = scenario(self)
        return value, [new for new in self.violations() if (new["run"], new["id"]) not in known]


@contextlib.contextmanager
def pair(
    folder: Path,
    kind: str = "llama",
    *,
    env: Mapping[str, str] | None = None,
    args: Sequence[str] = (),
    prefill: Options | None = None,
    decode: Options | None = None,
    timeout: float = 400,
    launch: Callable[..., contextlib.AbstractContextManager[Server]] = forked.launch,
) -> Iterator[Pair]:
    """`env` and `args` are for both servers. Their logs and traces are kept under `folder`."""
    model = models.tiny(kind)
    with contextlib.ExitStack() as stack:

        def start(home: Path, role: str, options: Options) -> Side:
            home.mkdir(parents=True)
            connector = {**NIXL, "kv_role": role, **options.connector}
            connector[_EXTRA] = {"kv_lease_duration": _LEASE_SECONDS, **connector.get(_EXTRA, {})}
            variables = {
                "INFERSAN_DIR": str(home / "trace"),
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
                "LAB_FAULT": "lab.faults.transfers:install",
                "LAB_LINK": str(home),
                **(env or {}),
                **options.env,
            }
            server = launch(
                options.model or model,
                f"--kv-transfer-config={json.dumps(connector)}",
                f"--num-gpu-blocks-override={POOL}",
                *args,
                *options.args,
                env=variables,
                log=home / "server.log",
            )
            return Side(stack.enter_context(server), home)

        producer = start(folder / "prefill", "kv_producer", prefill or Options())
        consumer = start(folder / "decode", "kv_consumer", decode or Options())
        for side in producer, consumer:
            wait_until_healthy(side.server, timeout)
        yield Pair(model, producer, consumer)


def reply(connection: http.client.HTTPConnection) -> Reply:
    response = connection.getresponse()
    if response.status != 200:
        return Reply(response.status, [], None)
    body = json.load(response)
    return Reply(200, body["choices"][0]["token_ids"], body.get("kv_transfer_params"))
