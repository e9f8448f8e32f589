"""Reads the V2 model runner, whose tables, prompts and positions live on the device.

The host sees them only on their way there, so this keeps a copy of each write that was applied.
"""

import functools
import weakref
import zlib
from array import array
from collections.abc import Callable
from operator import add, sub
from typing import Any

import numpy as np

from infersan.events import Growth, Prepared, Slot
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.links import WorkerLink
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.positions import Positions
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.instrument.vllm.worker.sampling import SENT, Columns
from infersan.patches import Call, unbound

_SAMPLER_COLUMNS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p")},
    **{name: name for name in ("frequency_penalty", "presence_penalty", "repetition_penalty")},
    "seed": "seeds",
    "number of allowed tokens": "num_allowed_token_ids",
    "number of logit biases": "num_logit_bias",
    "number of bad words": "num_bad_words",
}
# Of the runner that was last made or given a step: a process runs one model at a time.
_running: Callable[[], "V2Reader | None"] = lambda: None  # noqa: E731


def on_dispatch(call: Call) -> Call:
    """Wraps the function that settles a step's path and padding, data-parallel peers included."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        reader = _running()
        if reader and reader.is_ordered_eager and reader.rank.kind in ("live", "replay"):
            # Data-parallel ranks vote on both. Once they have agreed on micro-batches, each picks
            # its graph alone, and those that replay one pad to another size.
            kwargs["need_eager"] = True
            if kwargs.get("allow_ubatching") and reader.runner.dp_size > 1:
                kwargs["allow_ubatching"] = False
        decision = call(*args, **kwargs)
        if reader and reader.guard.on:
            try:
                reader.ran(decision[0].cg_mode, args[1], args[2], decision[0])
            except Exception as error:
                reader.guard.trip(error)
        return decision

    return dispatch


class V2Reader(RunnerReader):
    def __init__(self, runner: Any, rank: WorkerLink, guard: Guard) -> None:
        global _running
        super().__init__(runner, rank, guard)
        self._reference = _running = weakref.ref(self)
        self.batches: Any = None  # of the device's checks, which need no hook of their own here
        self._block_tables: Callable[[], Any] = lambda: None
        table.V2_BATCH.patch(runner, self._on_batch)

    def _on_batch(self, call: Call) -> Call:
        guard, (cls, alive) = self.guard, unbound(call, "prepare_attn")

        def on_batch(input_batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self.checking and guard.on:
                self.checking = False
                try:
                    self._prepared(input_batch)
                except Exception as error:
                    guard.trip(error)
            prepared = cls.prepare_attn(alive(), input_batch, *args, **kwargs)
            if self.batches:
                self.batches.seen = input_batch, prepared
            return prepared

        return on_batch

    def metadata_builder(self) -> tuple[Row, Any]:
        return table.V2_METADATA, self.runner.model_state

    def prompt_of(self, new: Any) -> Any:
        return new.prefill_token_ids

    def before_step(self) -> None:
        global _running
        runner, _running = self.runner, self._reference
        tables = runner.block_tables
        if tables is self._block_tables():
            return
        self._block_tables = weakref.ref(tables)
        slots = runner.max_num_reqs
        self._changed: set[int] = set()
        self._tables = [np.zeros(each.gpu.shape, np.int32) for each in tables.block_tables]
        self._lengths = tables.num_blocks.np
        self._kernel_blocks = compat.kernel_blocks(tables)
        self._prompts = [0] * slots
        self._positions = Positions(slots)
        self._edges: list[int] = []
        self._counts: list[int] = []
        self._grown: dict[int, list[Growth]] = {}
        self._is_adaptive = getattr(runner, "adaptive_verification", None) is not None

        columns = {"adapter": runner.lora_state.lora_ids}
        for name, attribute in _SAMPLER_COLUMNS.items() if runner.sampler else ():
            if hasattr(column := compat.logits_state(runner.sampler, attribute), "np"):
                columns[name] = column.np
                if name in SENT:
                    columns[SENT[name]] = self._shadow(column)
        self._columns = Columns(columns)
        self._seeded = runner.sampler and compat.logits_state(runner.sampler, "seeds_set")

        for group, each in enumerate(tables.block_tables):
            self._follow(each, functools.partial(self._wrote_table, group))
        self._follow(runner.req_states.all_token_ids, self._wrote_prompt)
        self._follow(runner.req_states.num_computed_tokens, self._wrote_position)

    def _shadow(self, column: Any) -> Any:
        """A copy of a host column as it was when it was last sent to the device."""
        staged, sent = column.np, column.np.copy()
        table.V2_COLUMN.patch(column, self.guard.before(lambda *_, **__: np.copyto(sent, staged)))
        return sent

    def _follow(self, tensor: Any, wrote: Callable[[int, int, Any], None]) -> None:
        """A staged tensor clears its writes right after launching the kernel that applies them."""
        staged = weakref.proxy(tensor)

        def apply() -> None:
            for write in compat.staged_writes(staged) if staged._staged_write_indices else ():
                wrote(*write)

        table.V2_WRITES.patch(tensor, self.guard.before(apply))

    def _wrote_table(self, group: int, slot: int, offset: int, values: Any) -> None:
        end = offset + len(values)
        self._tables[group][slot, offset:end] = values
        if offset and self._lengths[group, slot] == end:
            self._grown.setdefault(slot, []).append((group, offset, values.tolist()))
        else:
            self._changed.add(slot)

    def _wrote_prompt(self, slot: int, offset: int, values: Any) -> None:
        self._prompts[slot] = zlib.crc32(values, self._prompts[slot] if offset else 0)
        self._changed.add(slot)

    def _wrote_position(self, slot: int, _: int, values: Any) -> None:
        self._positions.set(slot, values[0])
        self._changed.add(slot)

    def _prepared(self, batch: Any) -> None:
        """In lists, since each of NumPy's operations takes microseconds on cold caches."""
        slots, host = batch.idx_mapping_np.tolist(), batch.num_computed_tokens_np.tolist()
        rows = len(slots)
        if self._is_adaptive:  # the device decides on the edges
            self._counts, self.trimmed_to = batch.num_scheduled_tokens.tolist(), batch.num_tokens
        elif (edges := batch.query_start_loc_np.tolist()[: rows + 1]) != self._edges:
            self._edges, self._counts = edges, [*map(sub, edges[1:], edges)]
        counts, changed, grown = self._counts, self._columns.changed(slots), self._grown
        starts = self._positions.advance(slots, counts, batch.num_draft_tokens_per_req, host)
        lengths = batch.seq_lens_cpu_upper_bound.tolist()[:rows]
        if starts != host:
            lengths = [*map(add, lengths, map(sub, starts, host))]
        if self._changed:
            changed += self._changed
            self._changed = set()
        self._grown = {}
        extents = batch.req_ids, starts, counts, lengths, slots
        contents = self.contents(batch.req_ids, slots, changed)
        self.prepared(Prepared(*extents, contents, self._kernel_blocks, False, grown))

    def read(self, slot: int) -> Slot:
        state = self._columns.at(slot)
        state["prompt"] = self._prompts[slot]
        if "seed" in state:
            state["seed"] = int(state["seed"]) % 2**64 if self._seeded[slot] else None
        lengths = self._lengths[:, slot].tolist()
        tables = (each[slot, :n] for each, n in zip(self._tables, lengths, strict=True))
        return Slot([array("i", each.tobytes()) for each in tables], state)
