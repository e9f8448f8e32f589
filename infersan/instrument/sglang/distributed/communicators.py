"""Records the calls of the transports under SGLang's coordinators, which torch never sees.

A coordinator hands each call to one of these or to torch, so none is counted twice.
"""

import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from infersan.instrument.sglang import table
from infersan.instrument.torch.groups import Groups, Signatures
from infersan.patches import Call

# By the coordinator's attribute.
_TRANSPORTS = {
    "pynccl_comm": table.NCCL,
    "ca_comm": table.CUSTOM,
    "qr_comm": table.QUICK,
    "pymscclpp_comm": table.MSCCLPP,
    "torch_symm_mem_comm": table.SYMMETRIC,
    "pcie_ipc_comm": table.PCIE,
}
# A transport's method: its operation, and the place of its input.
_METHODS = {
    **{f"{kind}all_reduce": ("all_reduce", 0) for kind in ("", "outplace_", "custom_", "quick_")},
    "pcie_ipc_all_reduce": ("all_reduce", 0),
    "all_to_all_single": ("all_to_all", 1),
    "all_gather": ("all_gather", 1),
    "all_gather_reg": ("all_gather", 0),
    "all_gather_unreg": ("all_gather", 0),
    "reduce_scatter": ("reduce_scatter", 0),
}
_SHARED_MEMORY = {
    "shm_allreduce": ("all_reduce", 0),
    "shm_allgather": ("all_gather", 0),
    "shm_allgather_into_tensor": ("all_gather", 1),
    "shm_reduce_scatter_tensor": ("reduce_scatter", 1),
}
Note = Callable[..., None]  # is given the call's arguments


def attach(groups: Groups, coordinator: Any) -> None:
    if not (lane := groups.lane(coordinator.device_group)):
        return
    nccl = _nccl_notes(groups, coordinator.device_group, lane.record)
    for attribute, row in _TRANSPORTS.items():
        transport = getattr(coordinator, attribute, None)
        for name in row.methods.split():
            own = nccl.get(name) if row is table.NCCL else None
            note = own or _plain(lane.record, *_METHODS[name])
            row.patch(transport, **{name: partial(_before, groups, transport, note)})
    all_reduce = _plain(lane.record, "all_reduce", 0)
    table.FLASHINFER.patch(coordinator, partial(_before, groups, coordinator, all_reduce))
    table.FUSED.patch(coordinator, partial(_if_taken, groups, all_reduce))


def attach_shared_memory(groups: Groups, coordinator: Any) -> None:
    """A CPU's kernels take no group: they were set up for the tensor-parallel one."""
    if not (lane := groups.lane(coordinator.device_group)):
        return

    def recording(note: Note, call: Call) -> Call:
        def collective(*args: Any, **kwargs: Any) -> Any:
            if args and type(args[0]) is torch.Tensor:  # the compiler tries it on fake ones
                groups.note(note, args, kwargs)
            return call(*args, **kwargs)

        return collective

    for name, (op, place) in _SHARED_MEMORY.items():
        if packet := getattr(torch.ops.sgl_kernel, name, None):
            # Within the operator, which the compiler must go on knowing. Its code calls `default`.
            for entry in (packet.default, packet):
                table.CPU_KERNEL.patch(entry, partial(recording, _plain(lane.record, op, place)))


def _plain(record: Any, op: str, place: int) -> Note:
    signatures = Signatures(op)

    def note(*args: Any, **kwargs: Any) -> None:
        tensor = args[place] if len(args) > place else [*args, *kwargs.values()][place]
        record(signatures[tensor.shape, tensor.dtype])

    return note


def _nccl_notes(groups: Groups, process_group: Any, record: Any) -> dict[str, Note]:
    """With pynccl's own parameters."""
    names = "all_gather", "all_gatherv", "reduce_scatter", "reduce_scatterv", "broadcast"
    signatures = {op: Signatures(op) for op in (*names, "send", "recv")}

    def sized(op: str, tensor: Any, whole: Any, sizes: Any) -> None:
        if sizes is None:
            record(signatures[op][tensor.shape, tensor.dtype])
        else:
            digest = zlib.crc32(repr([int(size) for size in sizes]).encode())
            record(signatures[f"{op}v"][whole.shape, whole.dtype, digest])

    def all_gather(output_tensor: Any, input_tensor: Any, sizes: Any = None) -> None:
        sized("all_gather", input_tensor, output_tensor, sizes)

    def reduce_scatter(
        output_tensor: Any, input_tensor: Any, op: Any = None, sizes: Any = None
    ) -> None:
        sized("reduce_scatter", input_tensor, input_tensor, sizes)

    def broadcast(tensor: Any, src: int) -> None:
        record(signatures["broadcast"][tensor.shape, tensor.dtype, src])

    def send(tensor: Any, dst: int) -> None:
        if lane := groups.pair(process_group, dst, sends=True):
            lane.record(signatures["send"][tensor.shape, tensor.dtype])

    def recv(tensor: Any, src: int) -> None:
        if lane := groups.pair(process_group, src, sends=False):
            lane.record(signatures["recv"][tensor.shape, tensor.dtype])

    return {note.__name__: note for note in (all_gather, reduce_scatter, broadcast, send, recv)}


def _before(groups: Groups, transport: Any, note: Note, call: Call) -> Call:
    """A transport that is `disabled` returns at once, and sends nothing."""
    alive, is_compiling = weakref.ref(transport), torch.compiler.is_dynamo_compiling

    def collective(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not getattr(alive(), "disabled", False):
            groups.note(note, args, kwargs)
        return call(*args, **kwargs)

    return collective


def _if_taken(groups: Groups, note: Note, call: Call) -> Call:
    """A fused kernel may decline with None, and a plain all-reduce follows. It is only queued, so
    its record is in time even if it hangs."""

    def collective(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if result is not None and not torch.compiler.is_compiling():
            groups.note(note, args, kwargs)
        return result

    return collective
