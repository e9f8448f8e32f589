"""A prefill and a decode SGLang server, joined by real NIXL or Mooncake. The caller routes."""

import contextlib
import http.client
import itertools
import site
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lab.engines import environments
from lab.engines.processes import free_port
from lab.sglang.faults.transfers import OPEN, STRUCK
from lab.sglang.server import Reply, Server, reply, serve

_rooms = itertools.count(1)


@dataclass(frozen=True)
class Pair:
    prefill: Server
    decode: Server
    folder: Path
    port: int  # of the prefill server's bootstrap service
    start_prefill: Callable[[str, int], contextlib.AbstractContextManager[Server]]

    @contextlib.contextmanager
    def with_another_prefill(self) -> Iterator["Pair"]:
        """The same decode server, behind a second prefill server."""
        port = free_port()
        with self.start_prefill("second-prefill", port) as server:
            server.wait_until_healthy()
            yield replace(self, prefill=server, port=port)

    def route(self) -> dict[str, Any]:
        """The fields that a router adds to a request, before it sends it to both servers."""
        room = next(_rooms)
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port, "bootstrap_room": room}

    @contextlib.contextmanager
    def sent(
        self, name: str, tokens: Sequence[int], n: int, **fields: Any
    ) -> Iterator[http.client.HTTPConnection]:
        """Gives the connection to the decode server."""
        route = self.route()
        with (
            self.prefill.sent(name, tokens, n, **route),
            self.decode.sent(name, tokens, n, **route, **fields) as connection,
        ):
            yield connection

    def ask(self, name: str, tokens: Sequence[int], n: int) -> Reply:
        with self.sent(name, tokens, n) as connection:
            return reply(connection)

    def struck(self, fault: str, name: str) -> bool:
        logs = (side.log.read_text(errors="replace") for side in (self.prefill, self.decode))
        return any(f"{STRUCK} {fault} {name}\n" in log for log in logs)

    def open_link(self, name: str) -> None:
        """Lets the named request's transfer through a `held_link` or a `slow_wire`."""
        (self.folder / f"{OPEN}{name}").touch()

    def gaps(self, rule: str) -> list[str]:
        """Why the decode server does not check the rule, or not all of it."""
        gaps = self.decode.report()["not_covered"]
        return [gap["reason"] for gap in gaps if gap["invariant"] == rule]

    def violations(self, name: str = "") -> list[dict[str, Any]]:
        """Of either side, about the named request or any. infersan's own errors fail the test."""
        found = []
        for side in self.prefill, self.decode:
            if side.trace.exists():
                report = side.report()
                assert report["internal_errors"] == 0, side.log
                found += report["violations"]
        return [each for each in found if not name or name in each["requests"]]


@contextlib.contextmanager
def pair(
    folder: Path,
    *flags: str,
    env: Mapping[str, str] | None = None,
    prefill: Sequence[str] = (),
    decode: Sequence[str] = (),
    kind: str = "llama",
    shims: Sequence[str] = (),
    own_env: Mapping[str, Mapping[str, str]] | None = None,
    transport: str = "nixl",
) -> Iterator[Pair]:
    """`flags`, `env` and `shims`, which join `LAB_FAULT`, are for both servers. `own_env` is by a
    server's name, which is also that of the folder under `folder` with its log and trace. Mooncake
    listens on every address, so use it inside `hosts.alone`."""
    if transport == "mooncake":
        site.addsitedir(str(environments.mooncake()))  # which the servers inherit
    faults = (f"lab.sglang.faults.{module}:install" for module in ("transfers", "damage"))
    variables = {
        "LAB_FAULT": ",".join([*faults, *shims]),
        "LAB_LINK": str(folder),
        "LAB_TRANSPORT": transport,
        "MC_FORCE_TCP": "1",
        **(env or {}),
    }

    def start(mode: str, own: Sequence[str], name: str, port: int) -> Any:
        options = f"mode={mode}", f"transfer-backend={transport}", f"bootstrap-port={port}"
        arguments = *(f"--disaggregation-{option}" for option in options), *flags, *own
        its = {**variables, **(own_env or {}).get(name, {})}
        return serve(folder / name, *arguments, kind=kind, env=its, wait=False)

    port, start_prefill = free_port(), partial(start, "prefill", prefill)
    with start_prefill("prefill", port) as first, start("decode", decode, "decode", port) as second:
        for server in first, second:
            server.wait_until_healthy()
        yield Pair(first, second, folder, port, start_prefill)
