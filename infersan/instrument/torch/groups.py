"""Records the calls of torch's process groups.

The hooks are on `ProcessGroup`'s methods. Those are below every name by which a program may have
imported a collective, and torch.compile never traces them.
"""

import itertools
import os
import re
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from infersan import errors
from infersan.events import calls
from infersan.events.calls import Signature
from infersan.events.collectives import Group
from infersan.instrument.collectives import collectives
from infersan.instrument.collectives.marks import Marks
from infersan.instrument.collectives.store import agree
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import fingerprints, graphs, patch_distributed
from infersan.instrument.torch.runs import default_store
from infersan.invariants.collective.sequence import is_lockstep
from infersan.patches import Call, Patch, around
from infersan.trace.journal import Lane

_MOST_SIGNATURES = 4096
_MOST_PAIRS = 48
_WHERE = "the hook on process groups"
_worlds = itertools.count()
_hooked = False
current: "Groups | None" = None
_lanes: dict[int, Lane | None] = {}  # by the id of a process group


class Signatures(dict[Any, Signature]):
    """Of one operation, by shape, dtype and extra."""

    def __init__(self, op: str) -> None:
        super().__init__()
        self._op = op

    def __missing__(self, key: Any) -> Signature:
        if len(self) >= _MOST_SIGNATURES:
            self.clear()
        self[key] = signature = calls.signature(self._op, *key)
        return signature


class Groups:
    """The default process group of this process, and those made from it."""

    def __init__(self, recorder: Recorder, *, compares_results: bool) -> None:
        global current
        self.watch = watch = collectives.of(recorder)
        store, rank = default_store(), dist.get_rank()
        self.world = watch.enter(store, f"torch-{next(_worlds)}", rank, dist.get_world_size())
        self.deep = recorder.settings.deep if compares_results else 0.0
        if self.deep and self.world.is_file:
            self.deep = 0.0
            recorder.not_covered(["collective.agreement"], "its data must not go into a FileStore")
        self._names: dict[int, str] = {}
        self._pairs: dict[tuple[int, int | None, bool], Lane] = {}
        self._knows_device = False
        self.marks: Marks | None = None
        _lanes.clear()
        current = self
        _hook(self.deep > 0)
        graphs.follow(watch)

    def follow_device(self, device: torch.device, *, in_graphs: bool = True) -> None:
        """For an engine that names its groups. Call before the first lane is opened."""
        give_up = partial(self.watch.recorder.not_covered, ["collective.stall"])
        if device.type == "cuda" and torch.version.cuda:
            try:
                self.marks = Marks(device.index, give_up, in_graphs=in_graphs)
            except Exception as error:  # the calls are still to be recorded
                give_up(f"how far the GPU has come: {errors.describe(error)}")
                return
            self.watch.backlog = self.marks.read
            graphs.follow(self.watch, self.marks.branch)
        elif device.type != "cpu":
            give_up("how far a device other than CUDA's has come")

    def name(self, process_group: Any, name: str) -> None:
        self._names[id(process_group)] = name
        self._remember(process_group)

    def lane(self, process_group: Any) -> Lane | None:
        """None for a group of one, and for one that torch's registry does not know."""
        key = id(process_group)
        if key not in _lanes:
            group = self._group(process_group)
            _lanes[key] = self._open(group, _is_nccl(process_group)) if group else None
            self._remember(process_group)
            self._note_device()
        return _lanes[key]

    def pair(self, process_group: Any, peer: int | None, *, sends: bool) -> Lane | None:
        key = id(process_group), peer, sends
        if key not in self._pairs and len(self._pairs) >= _MOST_PAIRS:
            reason = f"sends and receives, past a rank's first {_MOST_PAIRS} directions and peers"
            self.watch.recorder.not_covered(["collective.stall"], reason)
        elif key not in self._pairs and (group := self._group(process_group)):
            ends = (*(() if peer is None else (group.members[peer],)), self.world.rank)
            pair = Group(group.name, ends[:: 1 if sends else -1], "pair")
            self._pairs[key] = self._marked(pair, _is_nccl(process_group))
            self._remember(process_group)
        return self._pairs.get(key)

    def close(self) -> None:
        _disown()
        self.watch.leave(self.world)

    def trip(self, error: Exception) -> None:
        _disown()
        self.watch.retire(_WHERE, error)

    def note(self, record: Call, args: Any, kwargs: Any) -> None:
        """Has `record` write down a transport's call, given the call's arguments."""
        try:
            record(*args, **kwargs)
        except Exception as error:
            self.trip(error)

    def _open(self, group: Group, is_queued: bool) -> Lane:
        return self._marked(group, is_queued, lockstep=is_lockstep(group))

    def _marked(self, group: Group, is_queued: bool, *, lockstep: bool = False) -> Lane:
        """`is_queued`: its calls return before the device has run them."""
        lane = self.world.lane(group, lockstep=lockstep)
        if self.marks and is_queued and not lane.mark:
            self.marks.follow(lane)
        return lane

    def _group(self, process_group: Any) -> Group | None:
        members = dist.distributed_c10d._world.pg_group_ranks.get(process_group, ())
        if len(members) < 2:
            return None
        is_default = process_group is dist.group.WORLD
        name = "the default group" if is_default else f"group {process_group.group_name}"
        return Group(
            self._names.get(id(process_group), name), tuple(sorted(members, key=members.get))
        )

    def _remember(self, process_group: Any) -> None:
        """Until it goes: holding it would keep its connections open."""
        weakref.finalize(process_group, self._forget, id(process_group)).atexit = False

    def _forget(self, key: int) -> None:
        _lanes.pop(key, None)
        self._names.pop(key, None)
        self._pairs = {pair: lane for pair, lane in self._pairs.items() if pair[0] != key}

    def _note_device(self) -> None:
        if not self._knows_device and torch.cuda.is_initialized():
            self._knows_device = True
            self.watch.on_device(str(torch.cuda.get_device_properties().uuid))


def follow_program(recorder: Recorder) -> None:
    if dist.get_world_size() > 1 and dist.get_backend() != "fake":
        # A launcher starts each rank by itself, and they should share a run.
        if not recorder.is_open:
            recorder.run = agree(default_store(), "run", recorder.run)
        Groups(recorder, compares_results=True).watch.may_miss_calls = _has_compiled


def _is_nccl(process_group: Any) -> bool:
    return "nccl" in dist.get_backend(process_group)


def _first(position: int) -> Callable[[Any], Any]:
    return lambda args: (args[position][0].shape, args[position][0].dtype, len(args[position]) - 1)


def _only(position: int) -> Callable[[Any], Any]:
    return lambda args: (args[position].shape, args[position].dtype)


def _rooted(position: int) -> Callable[[Any], Any]:
    return lambda args: (args[position][0].shape, args[position][0].dtype, args[-1].rootRank)


def _whole(position: int) -> Callable[[Any], Any]:
    """Of a list with a part for each rank. The parts may differ in size, but not between ranks."""

    def key(args: Any) -> Any:
        parts = args[position][0]
        if all(part.shape == parts[0].shape for part in parts):
            return parts[0].shape, parts[0].dtype
        return (sum(part.numel() for part in parts),), parts[0].dtype

    return key


_METHODS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "allreduce_coalesced": ("all_reduce", _first(0)),
    "broadcast": ("broadcast", _rooted(0)),
    "reduce": ("reduce", _rooted(0)),
    "gather": ("gather", _rooted(1)),
    "gather_single": ("gather", lambda args: (args[1].shape, args[1].dtype, args[-1].rootRank)),
    "scatter": ("scatter", _rooted(0)),
    "allgather": ("all_gather", _whole(0)),
    "reduce_scatter": ("reduce_scatter", _whole(1)),
    "alltoall": ("all_to_all", _first(1)),
    "barrier": ("barrier", lambda _: ()),
    # torch 2.13 renames these, and keeps both names.
    **dict.fromkeys(("_allgather_base", "all_gather_single"), ("all_gather", _only(1))),
    **dict.fromkeys(
        ("_reduce_scatter_base", "reduce_scatter_single"), ("reduce_scatter", _only(1))
    ),
    **dict.fromkeys(("alltoall_base", "all_to_all_single"), ("all_to_all", _only(1))),
    **dict.fromkeys(
        ("allgather_coalesced", "allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
        ("all_gather", _first(1)),
    ),
    **dict.fromkeys(
        ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
        ("reduce_scatter", _first(1)),
    ),
}


_PAIRS = "send", "recv", "recv_anysource"


def unknown_operations(cls: type) -> list[str]:
    """An operation returns a `Work`, by the signature that pybind11 puts in its docstring."""
    known = {*_METHODS, *_PAIRS, "allreduce", "_end_coalescing"}
    docs = {name: getattr(cls, name).__doc__ for name in vars(cls) if name not in known}
    return [name for name, doc in docs.items() if re.search(r"-> \S*\bWork\b", doc or "")]


def _hook(deep: bool) -> None:
    global _hooked
    if _hooked:
        return
    _hooked = True
    cls = dist.ProcessGroup
    unknown = unknown_operations(cls)
    if deep:
        fingerprints.hook_process_groups(lambda: current)
    Patch(cls, "allreduce", _recording_all_reduce)
    for name, (op, key) in _METHODS.items():
        if hasattr(cls, name):
            Patch(cls, name, partial(_recording, op, key))
    for name in _PAIRS:
        Patch(cls, name, partial(_recording_pair, name))
    for name in unknown:
        Patch(cls, name, partial(_noticing, name))
    patch_distributed("destroy_process_group", around(_on_destroy))
    os.register_at_fork(after_in_child=_disown)


def _recording_all_reduce(call: Call) -> Any:
    """By far the most frequent, so it does in line what `_recording` does."""
    signatures = Signatures("all_reduce")

    def allreduce(process_group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if type(tensors) is not list:  # DDP's way to match a call that its C++ code makes
                raise LookupError
            tensor = tensors[0]
            _lanes[id(process_group)].record(signatures[tensor.shape, tensor.dtype])  # type: ignore[union-attr]
        except Exception:  # a group's first call, or one that is not followed
            if type(tensors) is list:
                _record(process_group, signatures, _first(0), (tensors,))
        return call(process_group, tensors, *args, **kwargs)

    return _untraced(allreduce)


def _recording(op: str, key: Call, call: Call) -> Any:
    signatures = Signatures(op)

    def collective(process_group: Any, *args: Any, **kwargs: Any) -> Any:
        _record(process_group, signatures, key, args)
        return call(process_group, *args, **kwargs)

    return _untraced(collective)


def _record(process_group: Any, signatures: Signatures, key: Any, args: Any) -> None:
    if groups := current:
        try:
            if lane := groups.lane(process_group):
                try:
                    signature = signatures[key(args)]
                except (AttributeError, IndexError, TypeError):  # another overload of the method
                    signature = signatures[()]
                lane.record(signature)
        except Exception as error:
            groups.trip(error)


def _recording_pair(name: str, call: Call) -> Any:
    signatures = Signatures(name[:4])

    def point_to_point(process_group: Any, *args: Any, **kwargs: Any) -> Any:
        if (groups := current) and len(args) > 1:
            try:
                peer = None if name == "recv_anysource" else args[1]
                if lane := groups.pair(process_group, peer, sends=name == "send"):
                    lane.record(signatures[args[0][0].shape, args[0][0].dtype])
            except Exception as error:
                groups.trip(error)
        return call(process_group, *args, **kwargs)

    return _untraced(point_to_point)


def _noticing(name: str, call: Call) -> Any:
    def operation(*args: Any, **kwargs: Any) -> Any:
        if groups := current:
            rules = "collective.sequence", "collective.stall"
            groups.watch.recorder.not_covered(rules, f"calls of ProcessGroup.{name}")
        return call(*args, **kwargs)

    return _untraced(operation)


def _untraced(hook: Any) -> Any:
    """After a graph break on a collective, Dynamo would try to compile the hook."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    return hook


def _has_compiled() -> bool:
    """Compiled code calls functional collectives, and a rank may have fallen back on eager."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and getattr(dynamo, "counters", {}).get("frames", {}).get("total"))


def _on_destroy(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    group = args[0] if args else kwargs.get("group")
    if (groups := current) and group in (None, dist.group.WORLD):
        try:
            groups.close()
        except Exception as error:
            groups.trip(error)
    return call(*args, **kwargs)


def _disown() -> None:
    global current
    current = None
    _lanes.clear()
