"""The releases of each engine that the hooks are tested on."""

import re

from infersan.monitor.process import Monitor

TESTED = {"vllm": ((0, 30), (0, 36)), "sglang": ((1, 0), (1, 0))}


def is_tested(engine: str, version: str) -> bool:
    oldest, newest = TESTED[engine]
    return oldest <= tuple(map(int, re.findall("[0-9]+", version)[:2])) <= newest


def span(engine: str) -> str:
    return " to ".join("{}.{}".format(*each) for each in dict.fromkeys(TESTED[engine]))


def note_if_untested(monitor: Monitor, engine: str, version: str) -> None:
    """The hooks go on all the same: each says so itself if it finds nothing to attach to."""
    if engine in TESTED and not is_tested(engine, version):
        reason = f"{engine} {version} is outside the tested releases, {span(engine)}"
        monitor.not_covered(["engine"], reason)
