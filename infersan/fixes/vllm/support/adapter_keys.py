"""Decides under which key each LoRA request caches, from the weights that it will run with.

Workers hold weights by adapter id. They read a request's folder when told to load in place, and
whenever the id is not resident, which the engine core does not see. So an id's weights are known
only while every request for it names a folder with the version that was last loaded. At other
times its requests get keys of their own, and share nothing.
"""

import contextlib
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from infersan.fixes.vllm.support.adapter_files import AdapterFiles

_KEY = "_infersan_adapter_key"
_PRIVATE = "private:"


@dataclass
class _Loaded:
    version: str
    known: bool = True


def key(request: Any) -> str | None:
    return getattr(request, _KEY, None)


class AdapterKeys:
    """The adapters of one engine core. `requests` is its scheduler's live table. `on_change` is
    called when the requests of an adapter's name can no longer hit what that name has cached."""

    def __init__(self, requests: Mapping[str, Any], on_change: Callable[[], object]) -> None:
        self._requests, self._on_change = requests, on_change
        self._versions: dict[str, str | None] = {}  # by name; None while its weights are unknown
        self._files = AdapterFiles()
        self._loaded: dict[int, _Loaded] = {}

    def admit(self, request: Any, executor: Any) -> None:
        self._settle(request.lora_request, executor)
        self._assign(request)

    def look_up(self, request: Any) -> None:
        """The files may have changed while `request` was queued or preempted."""
        self._compare(request.lora_request)
        self._assign(request)

    def will_load(self, lora: Any, executor: Any) -> None:
        # Time stamps can be too coarse to show a change, and loads are rare.
        self._files.version(lora.lora_path, reread=True)
        if not lora.load_inplace:
            self._settle(lora, executor)

    def replaced(self, lora: Any) -> None:
        """The workers hold what is in `lora`'s folder, or hold nothing and will read it."""
        version = self._files.version(lora.lora_path)
        self._set(lora, _Loaded(version or uuid.uuid4().hex, self._agreed(lora)))

    def removed(self, lora_id: int) -> None:
        if lora_id in self._loaded:
            self._loaded[lora_id].known = False

    def _compare(self, lora: Any) -> None:
        loaded = self._loaded.get(lora.lora_int_id)
        if loaded is None:
            self.replaced(lora)
        # A folder that has been deleted cannot change what the workers hold.
        elif loaded.known and self._files.version(lora.lora_path) not in (None, loaded.version):
            self._set(lora, _Loaded(loaded.version, known=False))

    def _settle(self, lora: Any, executor: Any) -> None:
        """Makes the id's weights known again where it can. Calls the workers, so between steps."""
        self._compare(lora)
        loaded, version = self._loaded[lora.lora_int_id], self._files.version(lora.lora_path)
        if lora.load_inplace and version is None:
            self._set(lora, _Loaded(loaded.version, known=False))
        if self._loaded[lora.lora_int_id].known or not self._agreed(lora):
            return
        if lora.lora_int_id not in executor.list_loras():
            self.replaced(lora)
        elif lora.load_inplace or version == loaded.version:
            # Either this load is about to happen anyway, or it restores what was last asked for.
            # If it fails the weights stay unknown, and the engine meets the error by itself.
            with contextlib.suppress(Exception):
                executor.add_lora(msgspec.structs.replace(lora, load_inplace=True))
                self.replaced(lora)

    def _agreed(self, lora: Any) -> bool:
        """Whether no live request could make a worker load other weights under this id."""
        folders = {request.lora_request.lora_path for request in self._users(lora)}
        folders.add(lora.lora_path)
        return len({self._files.version(folder) or folder for folder in folders}) == 1

    def _set(self, lora: Any, loaded: _Loaded) -> None:
        if self._loaded.get(lora.lora_int_id) != loaded:
            self._loaded[lora.lora_int_id] = loaded
            for request in self._users(lora):
                self._assign(request)

    def _users(self, lora: Any) -> list[Any]:
        return [
            request
            for request in self._requests.values()
            if request.lora_request and request.lora_request.lora_int_id == lora.lora_int_id
        ]

    def _assign(self, request: Any) -> None:
        loaded = self._loaded[request.lora_request.lora_int_id]
        # A request that has begun goes on from KV of the earlier weights: its later blocks belong
        # to neither version. Once preempted, it must not find them again either.
        new = loaded.version
        if request.num_computed_tokens or not loaded.known:
            prefix = f"{_PRIVATE}{request.num_preemptions}:"
            old = key(request) or ""
            new = old if old.startswith(prefix) else prefix + uuid.uuid4().hex
        if new != key(request):
            self._note(request.lora_request.lora_name, loaded.version if loaded.known else None)
            setattr(request, _KEY, new)
            # This also drops hashes that a front end computed. Published blocks keep theirs.
            request.block_hashes.clear()
            request.update_block_hashes()

    def _note(self, name: str, version: str | None) -> None:
        before, self._versions[name] = self._versions.get(name), version
        if before not in (None, version):
            self._on_change()
