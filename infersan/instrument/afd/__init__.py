"""Follows the stages that afd-plugin sends from attention ranks to FFN ranks."""

from typing import Any

from infersan.instrument.afd import camp2p, nccl
from infersan.instrument.afd.connection import RULES
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.recorder import Recorder

# For `infersan.StageWire`, whose callers have no recorder to pass.
recorder_in_use: Recorder | None = None


def install(recorder: Recorder) -> None:
    """Imports nothing: the hooks go on when the host imports a connector."""
    global recorder_in_use
    recorder_in_use = recorder
    camp2p.install(recorder)
    nccl.install(recorder)

    def created(connector: Any, *_: Any, **__: Any) -> None:
        if not {camp2p.CONNECTOR, nccl.CONNECTOR} & {c.__name__ for c in type(connector).__mro__}:
            name = type(connector).__name__
            recorder.not_covered(RULES, f"the transfers of afd-plugin's {name} are not followed")

    factory = Row("afd_plugin.connectors.factory:AFDConnectorFactory", "create_connector", RULES)
    factory.on_import(recorder, Guard(recorder, "the hook on afd-plugin", RULES).after(created))
