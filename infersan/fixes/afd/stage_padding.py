"""Pads each stage that afd-plugin's CAMP2p connector sends to the stride that its kernel cuts.

An FFN rank divides a stage's total by the number of its senders, whatever each of them sent. Every
attention rank derives the stride from counts that it already has, so the fix waits for nobody.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.afd import stage_probe, stride
from infersan.fixes.patching import Hook

FIX = Fix(
    name="stage-padding",
    defect="afd-plugin's CAMP2p receiver cuts equal shares of a stage whose senders' rows differ",
    cost="A shorter stage is copied once a layer, and is sent and computed at the longest's size",
    engines=("vllm", "torch"),
    cures=(("stage.sizes", "a stage sliced at other rows than were sent"),),
)
_ROWS = ("hidden_states", "expert_ids", "expert_scales")

# The current step's stride by stage; empty where senders do not share a receiver.
_strides: dict[int, int] = {}
_failures: list[Exception] = []


def present() -> bool:
    try:
        return stage_probe.is_installed() and not stage_probe.pads()
    finally:
        _strides.clear()


def hooks() -> list[Hook]:
    module = stage_probe.connector_module()
    if module._CAMP2P_CUSTOM_OPS_REGISTERED:
        # Equal counts without the padding would corrupt steps just the same.
        raise RuntimeError("the connector's operators are registered already")
    plane = module.CAMP2pAFDControlPlane
    return [
        Hook(module, "direct_register_custom_op", before=_pad_inside_operator),
        Hook(plane, "update_state_from_dp_metadata", before=_publish_strides),
        Hook(plane, "send_dp_metadata_list", before=_publish_strides),
    ]


def _publish_strides(plane: Any, payload: Any) -> None:
    _strides.clear()
    if _failures:
        raise _failures[0]  # from a hook, where it switches the fix off and is reported
    connector = plane.connector
    if connector.afd_config.role != "attention" or connector.attn_size <= connector.ffn_size:
        return
    true = {
        stage: metadata.num_tokens_across_dp_cpu.flatten().tolist()
        for stage, metadata in payload.dp_metadata_list.items()
    }
    counts = {stage: stride.equalise(rows) for stage, rows in true.items()}
    if counts != true:
        interventions.count(FIX)
    # New objects: the runner's own metadata goes on describing the true lengths.
    stages = payload.dp_metadata_list
    payload.dp_metadata_list = {stage: type(stages[stage])(rows) for stage, rows in counts.items()}
    _strides.update({stage: rows[0] for stage, rows in counts.items()})


def _pad_inside_operator(*, op_name: str, op_func: Callable[..., Any], **_: Any) -> Any:
    """Around the operator, the compiler would freeze the padding of the step that it traced."""
    if op_name != stage_probe.SEND:
        return None
    names = list(inspect.signature(op_func).parameters)

    @functools.wraps(op_func)
    def send(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False), **kwargs)
        try:
            padded = _padded(call)
        except Exception as error:
            _failures.append(error)
            padded = {}
        result = op_func(**call | padded)
        # The receive reads as many rows as the unpadded tensor has, which drops the padding.
        return call["hidden_states"] if padded else result

    return {"op_func": send}


def _padded(call: dict[str, Any]) -> dict[str, Any]:
    from vllm.forward_context import get_forward_context

    rows = _strides.get(int(getattr(get_forward_context(), "ubatch_idx", 0)), 0)
    if rows <= call["hidden_states"].shape[0]:
        return {}
    tensors = {name: stride.pad(call[name], rows) for name in _ROWS if call.get(name) is not None}
    return {**tensors, "batch_size": rows}
