"""The trace viewer: one HTML file that holds its data, its script and its style."""

import base64
import contextlib
import hashlib
import json
import zlib
from collections.abc import Sequence
from importlib import resources

from infersan.dashboards.viewer.absences import absences
from infersan.dashboards.viewer.columns import Store
from infersan.dashboards.viewer.gather import Gathered
from infersan.dashboards.viewer.overview import overview
from infersan.dashboards.viewer.timeline import pack_run
from infersan.errors import UsageError
from infersan.trace.reader import Run

MAX_BYTES = 1 << 30  # of trace files
# They share one scope, and only the last does anything on loading.
_SCRIPTS = (
    *("dom", "times", "data", "queries", "blame", "tables", "violations", "details", "histories"),
    *("ids", "moments", "search", "responses", "charts", "audits", "coverage", "lanes", "paint"),
    *("timeline", "memory", "app"),
)


def render(runs: Sequence[Run]) -> bytes:
    """Raises UsageError, before any ring is read, if the traces are too large."""
    _check_size(runs)
    store = Store()
    gathered = [Gathered(run) for run in runs]
    packed = [pack_run(run, data, store) for run, data in zip(runs, gathered, strict=True)]
    # After the rings: damage to one is found only by reading it.
    summary = overview(runs, absences(runs, gathered))
    index = json.dumps(summary | {"timelines": packed}, separators=(",", ":"))
    script = '"use strict";\n' + "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    style = _asset("style.css")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # Whatever came from a trace is in base64, so no text in it can end an element.
    page = _asset("page.html").format(
        policy=policy,
        style=style,
        script=script,
        index=_encode(index.encode()),
        columns=_encode(store.data),
    )
    return page.encode()


def _check_size(runs: Sequence[Run]) -> None:
    size = 0
    for process in (process for run in runs for process in run.processes):
        with contextlib.suppress(OSError):  # the reader reports a file that has gone
            size += process.path.stat().st_size
    if size > MAX_BYTES:
        raise UsageError(
            f"these traces take {size >> 20:,} MiB, and the viewer's limit is "
            f"{MAX_BYTES >> 20:,} MiB: name the folders of fewer runs, or fewer files"
        )


def _asset(name: str) -> str:
    return (resources.files(__name__) / "page" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _encode(data: bytes | bytearray) -> str:
    return base64.b64encode(zlib.compress(data, 4)).decode()
