"""Measures what `CAMP2pAFDConnector` hands to its kernel.

The kernel is called from inside an opaque operator, so a hook around it runs on every transfer of
a compiled model, and sees any padding that the operator's body has added.
"""

import threading
from typing import Any

from infersan.instrument.afd.connection import RULES, Connection, when_initialised
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.patches import Call, Patch, around

CONNECTOR = "CAMP2pAFDConnector"
_MODULE = "afd_plugin.connectors.npu.camp2p"
_PARAMETERS = (
    *("x", "expert_ids", "scales", "batch_size", "hidden_size", "topk"),
    *("expert_rank_size", "attention_rank_size", "rank", "group_ep"),
)


def install(recorder: Recorder) -> None:
    kernel = _Kernel(recorder)
    when_initialised(recorder, f"{_MODULE}:{CONNECTOR}", kernel.guard, kernel.follow)


class _Kernel:
    def __init__(self, recorder: Recorder) -> None:
        self.guard = Guard(recorder, f"the hook on {CONNECTOR}", RULES)
        self._recorder = recorder
        self._is_wrapped = False
        self._inside: set[int] = set()  # threads, of which each stage has one
        # Each stage has a communicator of its own, and the kernel is told only that one's name.
        self._stages: dict[str, tuple[Connection, int]] = {}

    def follow(self, connector: Any) -> None:
        import torch

        connection = Connection(self._recorder, self.guard, connector, connector.afd_pg)
        for stage, name in enumerate(connector.hccl_comm_name_list):
            self._stages[name] = connection, stage
        if not self._is_wrapped:
            Patch(torch.ops.afd_ascend, "a2e", around(self._on_call))
            self._is_wrapped = True

    def _on_call(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Under a torch function mode, such as a default device, torch looks the kernel up by
        # name and calls it again.
        if (thread := threading.get_ident()) in self._inside:
            return call(*args, **kwargs)
        self.guard(self._measure, args, kwargs)
        self._inside.add(thread)
        try:
            return call(*args, **kwargs)
        finally:
            self._inside.discard(thread)

    def _measure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        connection, stage = self._stages[call["group_ep"]]
        rank, receivers = call["rank"], call["expert_rank_size"]
        if rank >= receivers:
            # The kernel takes a sender's size from the tensor, and ignores `batch_size`.
            connection.sent(rank % receivers, stage, call["x"])
            return
        senders = call["attention_rank_size"]
        stride = call["batch_size"] // -(-senders // receivers)
        for sender in range(receivers + rank, receivers + senders, receivers):
            connection.sliced(sender, stage, stride)
