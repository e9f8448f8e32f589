"""Servers side by side, of which a stock or a healthy one says what is right."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.engines import hosts
from lab.gpu.catalog import seconds_left
from lab.sglang import server
from lab.sglang.server import Server

Seen = dict[str, tuple[bool, object]]
Side = tuple[Sequence[str], Mapping[str, str]]  # a server's flags and variables

OFF, CONTAIN = {"INFERSAN": "0"}, {"INFERSAN": "contain"}
REFERENCE = {"INFERSAN_REFERENCE": "auto"}  # its default, which the lab overrides
FAULTS = {
    "LAB_FAULT": "lab.sglang.faults.kv:install,lab.sglang.faults.values:install",
    # SGLang's own count of free slots would end the server at its next idle moment.
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0",
}


@contextlib.contextmanager
def servers(model: str, **sides: Side) -> Iterator[dict[str, Server]]:
    """Started side by side. Only the canary's may fail to start, and is then left out."""
    folder = Path(os.environ["INFERSAN_DIR"]).parent
    with hosts.like_a_pod(), contextlib.ExitStack() as stack:  # a store listens on every address
        started = {
            name: stack.enter_context(
                server.serve(folder / name, *flags, model=model, env=env, wait=False)
            )
            for name, (flags, env) in sides.items()
        }
        for name, each in [*started.items()]:
            try:
                each.wait_until_healthy(min(400, seconds_left()))
            except server.ServerFailed:
                if name != "canary":
                    raise
                del started[name]
        yield started


def findings(report: Mapping[str, Any]) -> list[object]:
    said = (f"{v['invariant']} {v['action']}: {v['message']}" for v in report["violations"][:4])
    return [*said, *report["errors"]]
