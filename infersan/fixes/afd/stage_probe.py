"""Sends a short stage through the body of afd-plugin's real operator, with no device or peer."""

import importlib.util
import inspect
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

SEND = "afd_camp2p_send_attn_output"
_PUBLISHED, _HELD, _WIDTH = 3, 2, 4
_BLANK = {int: 0, str: ""}


def is_installed() -> bool:
    return importlib.util.find_spec("afd_plugin") is not None


def connector_module() -> Any:
    # In later versions this name is a package, and the connector is in one of its modules.
    connector = importlib.import_module("afd_plugin.connectors.npu.camp2p").CAMP2pAFDConnector
    return sys.modules[connector.__module__]


def pads() -> bool:
    """Whether a sender that holds fewer rows than were published puts the published rows out."""
    import torch
    from vllm.forward_context import override_forward_context

    module = connector_module()
    connector = SimpleNamespace(
        afd_config=SimpleNamespace(role="attention"), attn_size=2, ffn_size=1
    )
    payload = module.AFDControlPayload(
        dp_metadata_list={stage: module.AFDDPMetadata([_PUBLISHED] * 2) for stage in range(2)},
        is_graph_capturing=False,
        is_warmup=False,
    )
    module.CAMP2pAFDControlPlane(connector).update_state_from_dp_metadata(payload)
    context = SimpleNamespace(
        ubatch_idx=1, additional_kwargs={"afd_metadata": SimpleNamespace(connector=connector)}
    )
    on_wire: list[int] = []
    call: dict[str, Any] = {}

    def kernel(tensor: Any, *_: Any) -> list[None]:
        on_wire.append(tensor.shape[0])
        return [None] * 5

    def register(*, op_name: str, op_func: Any, **options: Any) -> None:
        if op_name == SEND:
            parameters = inspect.signature(op_func).parameters
            call.update({name: _BLANK.get(each.annotation) for name, each in parameters.items()})
            options |= {"target_lib": library, "dispatch_key": "CPU"}
            real_register(op_name=op_name, op_func=op_func, **options)

    class Torch:
        ops = SimpleNamespace(afd_ascend=SimpleNamespace(a2e=kernel))

        def __getattr__(self, name: str) -> Any:
            return getattr(torch, name)

    real_register = module.direct_register_custom_op
    stand_ins: dict[str, Any] = {"direct_register_custom_op": register, "torch": Torch()}
    with (
        # A process can register the operator under its real name only once.
        torch.library._scoped_library("infersan_probe", "FRAGMENT") as library,
        mock.patch.multiple(module, _CAMP2P_CUSTOM_OPS_REGISTERED=False, **stand_ins),
        override_forward_context(context),
    ):
        module._register_camp2p_custom_ops()
        call.update(hidden_states=torch.ones(_HELD, _WIDTH, device="cpu"), batch_size=_HELD)
        call.update(hidden_size=_WIDTH, ffn_size=1, attn_size=2, world_rank=2)
        getattr(torch.ops.infersan_probe, SEND)(**call)
    return on_wire == [_PUBLISHED]
