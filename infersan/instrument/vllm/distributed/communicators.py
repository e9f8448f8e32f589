"""Records the calls of vLLM's device communicators, most of which torch never sees."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from infersan.events.collectives import ON_HOST
from infersan.instrument.torch.groups import Groups, Signatures
from infersan.instrument.vllm import table
from infersan.patches import Call, Wrapper, unbound

_PLAIN = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "custom_all_gather": "all_gather",
    "custom_reduce_scatter": "reduce_scatter",
    "gather": "gather",
    "broadcast": "broadcast",
    "all_to_all_single": "all_to_all",
}
_EXPERTS = {
    "dispatch": "dispatch",
    "dispatch_router_logits": "dispatch",
    "combine": "combine",
    "combine_into_output": "combine",
}
OnDeclared = Callable[[str, int, int], None]  # what, its rows, and the rows that were declared


def attach(groups: Groups, coordinator: Any, on_declared: OnDeclared) -> None:
    """On the communicator, which is below anything that could skip or change a call."""
    if coordinator.world_size < 2:
        return
    groups.name(coordinator.device_group, coordinator.unique_name)
    groups.name(coordinator.cpu_group, coordinator.unique_name + ON_HOST)
    communicator = coordinator.device_communicator
    lane = communicator and groups.lane(coordinator.device_group)
    if not lane:
        return
    # Without shared memory a CPU's calls go straight to torch, where they are seen anyway.
    is_torch = getattr(communicator, "dist_module", None) is torch.distributed
    hooks: dict[str, Wrapper] = {
        name: partial(_recording, name, op, lane.record, groups.trip)
        for name, op in (_EXPERTS if is_torch else _PLAIN | _EXPERTS).items()
    }
    for name in ("all_gatherv", "reduce_scatterv", "reduce_scatterv_into_output"):
        uneven = _Uneven(name, coordinator, lane.record, on_declared)
        hooks[name] = partial(_observed, uneven.record, groups)
    if getattr(communicator, "supports_tensor_dict", False):
        names = ["send_tensor_dict", "recv_tensor_dict"]
    else:
        names = [] if is_torch else ["send", "recv"]
    for name in names:
        hooks[name] = partial(_observed, _pair_recorder(groups, coordinator, name), groups)
    table.COMMUNICATOR.patch(communicator, **hooks)


def _recording(name: str, op: str, record: Call, trip: Call, call: Call) -> Call:
    """In one frame: a call more is a fifth of this hook's cost."""
    signatures, is_compiling = Signatures(op), torch.compiler.is_dynamo_compiling
    cls, alive = unbound(call, name)

    def collective(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():  # on a CPU no opaque operator hides this from the compiler
            try:
                tensor = args[0] if args else next(iter(kwargs.values()))
                record(signatures[tensor.shape, tensor.dtype])
            except Exception as error:
                trip(error)
        if kwargs or len(args) != 1:
            return getattr(cls, name)(alive(), *args, **kwargs)
        return getattr(cls, name)(alive(), args[0])

    return collective


def _observed(record: Call, groups: Groups, call: Call) -> Call:
    def collective(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            groups.note(record, args, kwargs)
        return call(*args, **kwargs)

    return collective


class _Uneven:
    """A collective to which each rank brings its own number of rows, and a list of everyone's."""

    def __init__(self, name: str, coordinator: Any, record: Any, on_declared: OnDeclared) -> None:
        self._gathers = name == "all_gatherv"
        self._op = "all_gatherv" if self._gathers else "reduce_scatterv"
        self._skipped = name.endswith("into_output")
        self._what = f"{self._op} of {coordinator.unique_name}"
        self._rank = coordinator.rank_in_group
        self._signatures = Signatures(self._op)
        self._record, self._on_declared = record, on_declared

    def record(self, input_: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("dim", "sizes"), args[self._skipped :], strict=False)) | kwargs
        sizes, dim = given.get("sizes"), given.get("dim", 0 if self._gathers else -1)
        tensors = input_ if isinstance(input_, list | tuple) else [input_]
        shape, extra = list(tensors[0].shape), 0
        if sizes is not None:
            sizes = [int(size) for size in sizes]
            declared = sizes[self._rank] if self._gathers else sum(sizes)
            rows = next((t.shape[dim] for t in tensors if t.shape[dim] != declared), declared)
            self._on_declared(self._what, rows, declared)
            shape[dim], extra = sum(sizes), zlib.crc32(repr(sizes).encode())
        self._record(self._signatures[tuple(shape), tensors[0].dtype, extra])


def _pair_recorder(groups: Groups, coordinator: Any, name: str) -> Any:
    sends, size = name.startswith("send"), coordinator.world_size
    signatures = Signatures("send" if sends else "recv")
    default = (coordinator.rank_in_group + (1 if sends else -1)) % size
    position = {"send": 1, "recv": 2, "send_tensor_dict": 1, "recv_tensor_dict": 0}[name]
    process_group = coordinator.device_group

    def record(*args: Any, **kwargs: Any) -> None:
        peer = args[position] if len(args) > position else kwargs.get("dst" if sends else "src")
        if lane := groups.pair(process_group, default if peer is None else peer, sends=sends):
            is_tensor = args and isinstance(args[0], torch.Tensor)
            lane.record(signatures[(args[0].shape, args[0].dtype) if is_tensor else ()])

    return record
