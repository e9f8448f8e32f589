"""What the readers of the two model runners have in common."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from infersan.events import Prepared, Ran, RequestId, Slot
from infersan.events.graphs import Routed
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.links import WorkerLink
from infersan.instrument.vllm.worker import paths
from infersan.patches import Call, unbound


class RunnerReader(ABC):
    """Reads host values only: looking at a device tensor would stall the step."""

    def __init__(self, runner: Any, rank: WorkerLink, guard: Guard) -> None:
        self.runner = weakref.proxy(runner)
        self.itself = weakref.ref(runner)
        self.rank = rank
        self.guard = guard
        self.checking = False  # a live step is being prepared and has not been seen yet
        self.batch: Prepared | None = None  # of the live step, until its metadata is built
        self.live: Prepared | None = None  # the same, until the step ends
        self.metadata: Any = None  # the last that was built, once `keep_metadata` is called
        self.path = ""
        self.is_ordered_eager = False  # each reader has vLLM's dispatch obey this
        self.trimmed_to = 0  # the live step's tokens, where its rows' counts are only bounds
        # While a dummy batch runs, it is given, by layer, the state slots that a graph reads.
        self.on_dummy_replay: Callable[[Any], None] | None = None
        self.shadows: int | None = None  # for the next report; see `RankReport`
        # By slot: the request that the checker was last shown in it, unless it has changed since.
        # Ids are hashed, since a client can make them long.
        self._shown: dict[int, int] = {}
        self._rows: tuple[list[RequestId], list[int]] | None = None  # if all of them were shown
        self._readmitted: set[int] = set()
        self._follows_metadata = self._keeps_metadata = False
        self._names: dict[Any, str] = {}  # of paths, by graph mode
        self._mode = self._padded = None  # of the last run
        self._key = ""
        self._ran: Ran | None = None  # it goes with the batch
        self._width = 1 + runner.vllm_config.num_speculative_tokens  # of a decoding row
        self._is_invariant = os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0")
        self._listeners: list[Callable[[Any, Prepared], None]] = []

    def on_metadata(self, listener: Callable[[Any, Prepared], None]) -> None:
        """It gets the metadata that a live step's layers are given, by layer name."""
        self._listeners.append(listener)
        self._follow_metadata()

    def _follow_metadata(self) -> None:
        if not self._follows_metadata:
            row, owner = self.metadata_builder()
            row.patch(owner, partial(self._on_build, row.methods))
            self._follows_metadata = True

    def _on_build(self, name: str, call: Call) -> Call:
        cls, alive = unbound(call, name)

        def on_build(*args: Any, **kwargs: Any) -> Any:
            built = getattr(cls, name)(alive(), *args, **kwargs)
            batch, self.batch = self.batch, None
            by_layer = built[0] if isinstance(built, tuple) else built
            # A later micro-batch may be all padding, and then begins at another row.
            if self._keeps_metadata and not kwargs.get("ubatch_idx"):
                self.metadata = by_layer
            # The V1 runner builds a list for micro-batches, and the V2 runner one at a time.
            if batch is not None and type(by_layer) is not list and "ubatch_idx" not in kwargs:
                for listener in self._listeners:
                    listener(by_layer, batch)
            return built

        return on_build

    def keep_metadata(self) -> None:
        self._keeps_metadata = True
        self._follow_metadata()

    def readmitted(self, request: RequestId) -> None:
        self._readmitted.add(hash(request))
        self._rows = None

    def contents(
        self, requests: list[RequestId], slots: list[int], changed: list[int]
    ) -> dict[int, Slot]:
        """Of the slots that the checker has not seen as they are now."""
        if not changed and (requests, slots) == self._rows:
            return {}
        shown, again, self._readmitted = self._shown, self._readmitted, set()
        for slot in changed:
            shown.pop(slot, None)
        rows = zip(slots, map(hash, requests), strict=True)
        new = {slot: its for slot, its in rows if shown.get(slot) != its or its in again}
        shown.update(new)
        self._rows = [*requests], slots
        return {slot: self.read(slot) for slot in new}

    @abstractmethod
    def read(self, slot: int) -> Slot: ...

    def prepared(self, batch: Prepared) -> None:
        if self._keeps_metadata:
            self.live = batch
        if self._is_invariant:
            rows = zip(batch.requests, batch.starts, batch.counts, strict=True)
            decoding = [request for request, start, count in rows if start and count <= self._width]
            self.rank.send(Routed(self.path, decoding))
        self.batch = batch if self._listeners else None
        batch.ran, self._ran = self._ran, None
        self.rank.send(batch)

    @abstractmethod
    def metadata_builder(self) -> tuple[Row, Any]:
        """The method that builds a batch's attention metadata, and its owner."""

    @abstractmethod
    def before_step(self) -> None:
        """Called ahead of each live step, when the runner's buffers all exist."""

    @abstractmethod
    def prompt_of(self, new: Any) -> Any:
        """The tokens of a `NewRequestData` that this runner takes as its prompt."""

    def ran(self, graph_mode: Any, rows: int, tokens: int, padded: Any) -> None:
        """`padded` is the descriptor of the batch that the model really gets."""
        if padded is not self._padded or graph_mode is not self._mode:
            if (path := self._names.get(graph_mode)) is None:
                path = self._names[graph_mode] = paths.name(self.runner, graph_mode)
            self._key = "" if path in ("eager", "compiled") else paths.key_of(padded)
            self.path, self._mode, self._padded = path, graph_mode, padded
        path, key, why = self.path, self._key, ""
        if path != "full" and self.rank.kind == "live":
            config = self.runner.vllm_config
            why = paths.reason(config, path, rows, tokens, ordered=self.is_ordered_eager)
        sizes = rows, tokens, padded.num_reqs or rows, padded.num_tokens
        ran = Ran(self.rank.kind, path, *sizes, key, why)
        if self.checking and self._ran is None:
            self._ran = ran
        else:
            self.rank.send(ran)
