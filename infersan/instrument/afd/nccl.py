"""Measures what `P2pNcclAFDConnector` hands to NCCL, which does not compare the two sizes.

The communicator is called from inside an opaque operator, so compilation does not hide it.
"""

from typing import Any

from infersan.instrument.afd.connection import RULES, Connection, when_initialised
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.recorder import Recorder
from infersan.patches import Patch

CONNECTOR = "P2pNcclAFDConnector"
_MODULE = "afd_plugin.connectors.gpu.p2p"


def install(recorder: Recorder) -> None:
    guard = Guard(recorder, f"the hook on {CONNECTOR}", RULES)
    worlds: list[Any] = []

    def created(group: Any, *_: Any, group_name: str = "", **__: Any) -> None:
        if group_name == "afd":  # of all ranks; the connector does not keep it
            worlds[:] = [group]

    def follow(connector: Any) -> None:
        connection = Connection(recorder, guard, connector, worlds.pop())
        watch = _watch_sends if connection.is_attention else _watch_receives
        watch(guard, connection, connector)

    Row(_MODULE, "init_afd_process_group", RULES).on_import(recorder, guard.after(created))
    when_initialised(recorder, f"{_MODULE}:{CONNECTOR}", guard, follow)


def _watch_sends(guard: Guard, connection: Connection, connector: Any) -> None:
    from vllm.forward_context import get_forward_context

    ranks = connector.mapping.subgroup_ranks

    def measure(tensor: Any, dst: int, *_: Any, **__: Any) -> None:
        # The operator is not told its stage, so it is looked up where the model finds it.
        context = get_forward_context()
        stage = getattr(context, "ubatch_idx", None)
        if stage is None:
            stage = context.additional_kwargs["afd_metadata"].stage_idx
        connection.sent(ranks[dst], stage, tensor)

    Patch(connector.a2e_pynccl, "send", guard.before(measure))


def _watch_receives(guard: Guard, connection: Connection, connector: Any) -> None:
    ranks, stage = connector.mapping.subgroup_ranks, 0

    def note_stage(ubatch_idx: int = 0, **_: Any) -> None:
        nonlocal stage
        stage = ubatch_idx

    def measure(tensor: Any, src: int, *_: Any, **__: Any) -> None:
        connection.sliced(ranks[src], stage, tensor.shape[0])

    Patch(connector, "recv_attn_output", guard.before(note_stage))
    Patch(connector.a2e_pynccl, "recv", guard.before(measure))
