"""Says which path a step took and why, and does the same for a drafter and an encoder."""

import functools
import weakref
from typing import Any

from infersan.events import RanAside
from infersan.instrument.vllm import compat, table
from infersan.patches import Call, around

_encoder_watchers: "weakref.WeakSet[SidePaths]" = weakref.WeakSet()


def name(runner: Any, graph_mode: Any) -> str:
    path = str(graph_mode.name).lower()
    if path == "none":
        return "compiled" if runner.compilation_config.mode else "eager"
    manager = getattr(runner, "cudagraph_manager", None)
    is_breakable = getattr(
        manager, "use_breakable_cg", "Breakable" in type(getattr(runner, "model", None)).__name__
    )
    return "breakable" if path == "piecewise" and is_breakable else path


@functools.lru_cache(maxsize=4096)
def key_of(descriptor: Any) -> str:
    """The descriptor by which the engine finds a graph, less what is at its default."""
    fields = (
        "num_tokens",
        "num_reqs",
        "uniform",
        "uniform_token_count",
        "max_query_len",
        "num_active_loras",
    )
    values = {field: getattr(descriptor, field, None) for field in fields}
    return " ".join(f"{f.removeprefix('num_')}={int(v)}" for f, v in values.items() if v)


def reason(config: Any, path: str, rows: int, tokens: int, *, ordered: bool) -> str:
    """Why a step did not replay a full graph. Empty if the engine has no graphs."""
    compilation = config.compilation_config
    mode = compilation.cudagraph_mode
    if mode is None or mode.name == "NONE":
        return ""
    if ordered:
        return "a fallback after a violation"
    if not mode.has_full_cudagraphs() and path in ("piecewise", "breakable"):
        return "there are no full graphs"
    if tokens > (compilation.max_cudagraph_capture_size or 0):
        return "larger than the largest graph"
    if tokens != rows * (1 + config.num_speculative_tokens):
        return "not a uniform decode"
    if config.parallel_config.data_parallel_size > 1:
        return "a prefill among the rows, or a data-parallel peer's batch"
    return "a prefill among the rows, or no graph for this batch"


class SidePaths:
    """Tells a graph from no graph by the replays that really happened meanwhile."""

    def __init__(self, runner: Any, rank: Any, graphs: Any) -> None:
        self._rank, self._graphs = rank, graphs
        drafter = compat.drafter_of(runner)
        if getattr(drafter, "model", None):
            table.DRAFTER.patch(drafter, around(self.run, "drafter"))
        _encoder_watchers.add(self)

    def run(self, role: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        before = self._graphs.replays
        result = call(*args, **kwargs)
        replays = self._graphs.replays - before
        if self._rank.kind != "capture":
            self._graphs.guard(self._rank.send, RanAside(role, replays))
        return result


def on_encoder(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    watcher = next(iter(_encoder_watchers), None)
    return watcher.run("encoder", call, *args, **kwargs) if watcher else call(*args, **kwargs)
