"""A KV connector that loads a saved prefix layer by layer, while the model runs.

A request's `kv_transfer_params` say `{"save": key}` to keep its whole prompt, or `{"load": key}` to
start from a kept one. On a GPU the copies run on their own stream, and a wait is a stream's wait
for an event. On a CPU the race is decided in advance: a buffer arrives only when it is waited for,
or, with `wins_race`, as the load starts. With `{"patient": True}` a load leaves no race to run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

Tables = tuple[list[int], ...]
waits: list[list[str]] = []  # the names waited for, in each step that loaded


def config(name: str = "NamedLoader", **extra: Any) -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector=name,
        kv_connector_module_path=__name__,
        kv_role="kv_both",
        kv_connector_extra_config=extra,
    )


@dataclass
class Orders(KVConnectorMetadata):
    saves: list[tuple[str, Tables]] = field(default_factory=list)
    loads: list[tuple[str, Tables]] = field(default_factory=list)
    patient: list[str] = field(default_factory=list)


class NamedLoader(KVConnectorBase_V1, SupportsHMA):
    """A wait is for the buffer that it names, and so for those sent before it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._wins_race = self._kv_transfer_config.get_from_extra_config("wins_race", False)
        self._lengths: dict[str, int] = {}
        self._saving: dict[str, Any] = {}
        self._orders = Orders()
        self._saved: dict[str, dict[str, torch.Tensor]] = {}
        self._pending: dict[str, Any] = {}
        self._loads: list[tuple[str, Tables]] = []

    # The scheduler's side

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        return self._lengths.get((request.kv_transfer_params or {}).get("load", ""), 0), False

    def update_state_after_alloc(self, request: Any, blocks: Any, loaded: int) -> None:
        params = request.kv_transfer_params or {}
        if loaded:
            self._orders.loads.append((params["load"], blocks.get_block_ids()))
            if params.get("patient"):
                self._orders.patient.append(request.request_id)
        elif "save" in params:
            self._saving[request.request_id] = request

    def build_connector_meta(self, step: Any) -> Orders:
        for name, request in list(self._saving.items()):
            length = request.num_computed_tokens + step.num_scheduled_tokens.get(name, 0)
            if length == request.num_prompt_tokens:
                key = self._saving.pop(name).kv_transfer_params["save"]
                self._lengths[key] = length
                used = length // self._vllm_config.cache_config.block_size  # none held for drafts
                tables = tuple(table[:used] for table in self._manager.get_block_ids(name))
                self._orders.saves.append((key, tables))
        orders, self._orders = self._orders, Orders()
        return orders

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None

    # The worker's side

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        groups = self._kv_cache_config.kv_cache_groups
        self._groups = {name: g for g, group in enumerate(groups) for name in group.layer_names}
        # Each layer's index keys go ahead of its main buffer.
        order = sorted(self._groups, key=lambda name: (_number(name), "index" not in name))
        self._buffers = {name: kv_caches[name] for name in order}
        self._device = kv_caches[order[0]].device
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._loads = self._get_connector_metadata().loads
        if not self._loads:
            return
        waits.append([])
        copies: dict[str, list[Any]] = {name: [] for name in self._buffers}
        for key, tables in self._loads:
            rows = [self._rows(table) for table in tables]
            for name, saved in self._saved[key].items():
                blocks = rows[self._groups[name]][: len(saved)]
                # Or a block that held the same prefix before would hide a lost race.
                self._buffers[name].index_fill_(0, blocks, 0)
                copies[name].append((blocks, saved))
        self._send(copies)
        if self._wins_race:
            self._arrive(list(copies)[-1])
        for name in copies if self._get_connector_metadata().patient else ():
            self.wait_for_layer_load(name)

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._loads:
            waits[-1].append(layer_name)
            self._arrive(layer_name)

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Everything is saved at the end of the step, since only attention calls this."""

    def wait_for_save(self) -> None:
        self._loads = []
        self._arrive(list(self._buffers)[-1])
        for key, tables in self._get_connector_metadata().saves:
            self._saved[key] = {}
            for name, buffer in self._buffers.items():
                blocks = buffer[self._rows(tables[self._groups[name]])]
                on_host = torch.empty(
                    blocks.shape, dtype=blocks.dtype, pin_memory=self._stream is not None
                )
                self._saved[key][name] = on_host.copy_(blocks, non_blocking=True)

    def _send(self, copies: dict[str, list[Any]]) -> None:
        if self._stream is None:
            self._pending = dict(copies)
            return
        self._held = copies  # the allocator knows nothing of their use on our stream
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for name in copies:
                self._copy(name, copies[name])
                self._pending[name] = self._stream.record_event()

    def _arrive(self, layer_name: str) -> None:
        while layer_name in self._pending:
            name = next(iter(self._pending))
            if self._stream is None:
                self._copy(name, self._pending.pop(name))
            else:
                torch.cuda.current_stream().wait_event(self._pending.pop(name))

    def _copy(self, name: str, copies: list[Any]) -> None:
        for blocks, saved in copies:
            self._buffers[name].index_copy_(0, blocks, saved.to(self._device, non_blocking=True))

    def _rows(self, blocks: list[int]) -> torch.Tensor:
        rows = torch.tensor(blocks, pin_memory=self._stream is not None)
        return rows.to(self._device, non_blocking=True)


class CountingLoader(NamedLoader):
    """As LMCache: each wait takes the next layer from a generator, whatever name it is given."""

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        super().start_load_kv(forward_context, **kwargs)
        last_of_each = {_number(name): name for name in self._buffers}
        self._turns: Iterator[str] = iter(last_of_each.values())

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._loads:
            waits[-1].append(layer_name)
            self._arrive(next(self._turns))


class EagerLoader(NamedLoader):
    """As ExampleConnector: the load is over when `start_load_kv` returns."""

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        super().start_load_kv(forward_context, **kwargs)
        self._arrive(list(self._buffers)[-1])

    def wait_for_layer_load(self, layer_name: str) -> None:
        return


class ThoroughLoader(EagerLoader):
    """It also copies a recurrent state to the last block, where the step goes on from it."""

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        super().start_load_kv(forward_context, **kwargs)
        for key, tables in self._loads:
            for name, saved in self._saved[key].items():
                if "mixer" in name:
                    self._buffers[name][tables[self._groups[name]][-1]] = saved[-1]


def _number(name: str) -> int:
    return next(int(part) for part in name.split(".") if part.isdigit())
