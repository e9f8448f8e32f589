"""Follows the stages that afd-plugin sends from attention ranks to FFN ranks."""

from typing import Any

from infersan.instrument.afd import camp2p, nccl
from infersan.instrument.afd.connection import RULES
from infersan.instrument.hooks import wrap_on_import
from infersan.instrument.recorder import Recorder

# For `infersan.StageWire`, whose callers have no monitor to pass.
monitor_in_use: Recorder | None = None


def install(monitor: Recorder) -> None:
    """Imports nothing: the hooks go on when the host imports a connector."""
    global monitor_in_use
    monitor_in_use = monitor
    camp2p.install(monitor)
    nccl.install(monitor)

    def create(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        connector = wrapped(*args, **kwargs)
        if not {camp2p.CONNECTOR, nccl.CONNECTOR} & {c.__name__ for c in type(connector).__mro__}:
            name = type(connector).__name__
            monitor.not_covered(RULES, f"the transfers of afd-plugin's {name} are not followed")
        return connector

    factory = "afd_plugin.connectors.factory"
    wrap_on_import(monitor, factory, "AFDConnectorFactory.create_connector", create, RULES)
