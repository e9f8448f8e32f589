"""Catches the device tensors that each model runner gives its model."""

import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from msgspec import Struct

from infersan.events import RequestId
from infersan.instrument.hooks import Guard
from infersan.instrument.kernels.step_check_layout import Inputs
from infersan.instrument.vllm import table
from infersan.instrument.vllm.worker.runner import RunnerReader


class Batch(Struct, gc=False):
    inputs: Inputs
    requests: list[RequestId]
    edges: Any  # the host's, int32
    logit_edges: Any  # where each row's logits begin; None if it has one each
    on_host: bool  # whether the host knows how the tokens are shared among the rows


class V2Batches:
    """The reader of the runner sets `seen` for a live batch."""

    def __init__(self, runner: Any, guard: Guard) -> None:
        self._layers: list[tuple[int, str]] = []
        self._reader: RunnerReader | None = None
        self._adaptive = getattr(runner, "adaptive_verification", None) is not None
        self.seen: Any = None  # the last batch; the watch clears it
        table.V2_TENSORS.patch(runner, prepare_dummy_attn=guard.after(self._dummy))

    def follow_reads(self, reader: RunnerReader, layers: list[tuple[int, str]]) -> None:
        """`layers` are cache groups, each with a layer whose metadata tells what attention reads.
        Where that is empty, what the runner gave the metadata's builder stands for it."""
        self._reader, self._layers = reader, layers
        reader.keep_metadata()

    def _dummy(self, prepared: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        self.seen = input_batch, prepared

    def read(self) -> Batch:
        batch, (tables, slots) = self.seen
        inputs = Inputs(
            batch.positions,
            batch.seq_lens,
            batch.query_start_loc,
            slots,
            batch.num_reqs,
            batch.num_tokens,
            batch.num_reqs_after_padding,
            batch.num_tokens_after_padding,
        )
        if reader := self._reader:
            inputs.ids, inputs.reads = batch.input_ids, (reads := [])
            for group, layer in self._layers:
                if layer:
                    built = reader.metadata[layer]
                    reads.append((built.block_table, built.seq_lens))
                else:
                    reads.append((tables[group], batch.seq_lens))
        on_host = not self._adaptive or batch.num_draft_tokens_per_req is None
        return Batch(
            inputs, batch.req_ids, batch.query_start_loc_np, batch.cu_num_logits_np, on_host
        )

    def tables(self) -> Sequence[Any]:
        """By cache group."""
        return self.seen[1][0]  # type: ignore[no-any-return]

    def leads_with_decode(self) -> bool:
        return not self.seen[0].is_prefilling_np[0]


class V1Batches:
    def __init__(self, runner: Any, guard: Guard) -> None:
        self._runner = weakref.proxy(runner)
        self.seen: Any = None
        self._drafts: Any = None
        inputs, slots = guard.after(self._prepared), guard.after(self._mapped)
        table.V1_TENSORS.patch(runner, _prepare_inputs=inputs, _get_slot_mappings=slots)

    def _prepared(self, prepared: Any, *_: Any, **__: Any) -> None:
        self._drafts = prepared

    def _mapped(self, slots: Any, *_: Any, **sizes: Any) -> None:
        self.seen = sizes, slots

    def read(self) -> Batch:
        runner, (sizes, (slots, _)) = self._runner, self.seen
        batch, edges = runner.input_batch, runner.query_start_loc
        rows = batch.num_reqs
        inputs = Inputs(
            runner.positions,
            runner.seq_lens,
            edges.gpu,
            slots or {},
            rows,
            sizes["num_tokens_unpadded"],
            sizes["num_reqs_padded"],
            sizes["num_tokens_padded"],
        )
        logit_edges = None
        if speculation := self._drafts and self._drafts[1]:
            logit_edges = [0, *accumulate(n + 1 for n in speculation.num_draft_tokens)]
        return Batch(inputs, batch.req_ids, edges.np[: rows + 1], logit_edges, True)

    def tables(self) -> Sequence[Any]:
        """None: this runner gives a dummy batch tables only where it builds metadata."""
        return ()

    def leads_with_decode(self) -> bool:
        runner, speculation = self._runner, self._drafts[1]
        batch, drafts = runner.input_batch, speculation.num_draft_tokens[0] if speculation else 0
        past_prompt = batch.num_computed_tokens_cpu[0] >= batch.num_prompt_tokens[0]
        return bool(past_prompt and runner.query_start_loc.np[1] == 1 + drafts)
