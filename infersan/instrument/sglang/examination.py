"""Looks at the installed SGLang for `infersan doctor`."""

from collections.abc import Iterator, Sequence

from infersan.instrument import examining
from infersan.instrument.sglang import table

# What the hooks mean by these names for a variable.
_CLASSES = {
    "scheduler": "sglang.srt.managers.scheduler:Scheduler",
    "req": "sglang.srt.managers.schedule_batch:Req",
}
# Of Python and prometheus_client.
_FOREIGN = "co_argcount", "co_varnames", "restricted_registry"


def examine(serve: Sequence[str] = ()) -> Iterator[examining.Record]:
    yield from examining.examine("sglang", table)
    yield from examining.look_up_reads("sglang", _CLASSES, _FOREIGN)
