"""Measures what `P2pNcclAFDConnector` hands to NCCL, which does not compare the two sizes.

The communicator is called from inside an opaque operator, so compilation does not hide it.
"""

from typing import Any

from infersan.instrument.afd.connection import RULES, Connection
from infersan.instrument.hooks import Guard, original, wrap_on_import
from infersan.instrument.recorder import Recorder

CONNECTOR = "P2pNcclAFDConnector"
_MODULE = "afd_plugin.connectors.gpu.p2p"


def install(monitor: Recorder) -> None:
    guard = Guard(monitor, f"the hook on {CONNECTOR}", RULES)
    worlds: list[Any] = []

    def create_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        group = wrapped(*args, **kwargs)
        if kwargs.get("group_name") == "afd":  # of all ranks; the connector does not keep it
            worlds[:] = [group]
        return group

    def follow(connector: Any) -> None:
        connection = Connection(monitor, guard, connector, worlds.pop())
        watch = _watch_sends if connection.is_attention else _watch_receives
        watch(guard, connection, connector)

    def initialise(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> Any:
        was_initialised = connector.is_initialized
        result = wrapped(*args, **kwargs)
        if not was_initialised:
            guard(follow, connector)
        return result

    wrap_on_import(monitor, _MODULE, "init_afd_process_group", create_group, RULES)
    wrap_on_import(monitor, _MODULE, f"{CONNECTOR}.init_afd_connector", initialise, RULES)


def _watch_sends(guard: Guard, connection: Connection, connector: Any) -> None:
    from vllm.forward_context import get_forward_context

    ranks, send = connector.mapping.subgroup_ranks, original(connector.a2e_pynccl, "send")

    def measure(tensor: Any, peer: int) -> None:
        # The operator is not told its stage, so it is looked up where the model finds it.
        context = get_forward_context()
        stage = getattr(context, "ubatch_idx", None)
        if stage is None:
            stage = context.additional_kwargs["afd_metadata"].stage_idx
        connection.sent(ranks[peer], stage, tensor)

    def hook(tensor: Any, dst: int, *args: Any, **kwargs: Any) -> Any:
        guard(measure, tensor, dst)
        return send(tensor, dst, *args, **kwargs)

    connector.a2e_pynccl.send = hook


def _watch_receives(guard: Guard, connection: Connection, connector: Any) -> None:
    ranks, receive = connector.mapping.subgroup_ranks, original(connector.a2e_pynccl, "recv")
    receive_stage, stage = original(connector, "recv_attn_output"), 0

    def measure(tensor: Any, peer: int) -> None:
        connection.sliced(ranks[peer], stage, tensor.shape[0])

    def stage_hook(ubatch_idx: int = 0, **kwargs: Any) -> Any:
        nonlocal stage
        stage = ubatch_idx
        return receive_stage(ubatch_idx, **kwargs)

    def hook(tensor: Any, src: int, *args: Any, **kwargs: Any) -> Any:
        guard(measure, tensor, src)
        return receive(tensor, src, *args, **kwargs)

    connector.recv_attn_output = stage_hook
    connector.a2e_pynccl.recv = hook
