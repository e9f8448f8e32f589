"""Reads the V1 model runner (through 0.33), whose persistent batch lives on the host."""

import zlib
from array import array
from functools import partial
from typing import Any

import numpy as np

from infersan.events import Prepared, Slot
from infersan.instrument.hooks import Guard, Row
from infersan.instrument.links import WorkerLink
from infersan.instrument.vllm import compat, table
from infersan.instrument.vllm.worker.runner import RunnerReader
from infersan.instrument.vllm.worker.sampling import Columns
from infersan.patches import Call, around


class V1Reader(RunnerReader):
    def __init__(self, runner: Any, rank: WorkerLink, guard: Guard) -> None:
        super().__init__(runner, rank, guard)
        self._batch: Any = None
        speculation = runner.speculative_config
        self._trims_drafts = bool(speculation and speculation.use_ngram_gpu())
        # The runner calls this once its inputs are built, and for dummy runs.
        table.V1_BATCH.patch(
            runner, _determine_batch_execution_and_padding=around(self._on_decision)
        )

    def _on_decision(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_ordered_eager and self.rank.kind == "live":
            kwargs["force_eager"] = True
        decision = call(*args, **kwargs)
        self.guard(partial(self._decided, decision, *args, **kwargs))
        return decision

    def metadata_builder(self) -> tuple[Row, Any]:
        return table.V1_METADATA, self.itself()

    def prompt_of(self, new: Any) -> Any:
        return new.prompt_token_ids

    def before_step(self) -> None:
        batch = self.runner.input_batch
        if batch is self._batch:
            return
        self._batch = batch
        self._tables = batch.block_table.block_tables
        self._kernel_blocks = [compat.kernel_block(each) for each in self._tables]
        self._seen = [np.zeros_like(each.block_table.np) for each in self._tables]
        self._masked = False
        self._lengths = [np.zeros_like(each.num_blocks_per_row) for each in self._tables]
        self._columns = Columns(
            {
                "adapter": batch.request_lora_mapping,
                "temperature": batch.temperature_cpu,
                "top_p": batch.top_p_cpu,
                "top_k": batch.top_k_cpu,
                "frequency_penalty": batch.frequency_penalties_cpu,
                "presence_penalty": batch.presence_penalties_cpu,
                "repetition_penalty": batch.repetition_penalties_cpu,
            }
        )

    def _decided(self, decision: Any, num_tokens: int, num_reqs: int, *_: Any, **__: Any) -> None:
        self.ran(decision[0], num_reqs, num_tokens, decision[1])
        if not self.checking:
            return
        self.checking = False
        runner, batch = self.runner, self._batch
        rows = batch.num_reqs
        slots = list(range(rows))
        self.prepared(
            Prepared(
                requests=batch.req_ids,
                starts=batch.num_computed_tokens_cpu[:rows].tolist(),
                counts=np.diff(runner.query_start_loc.np[: rows + 1]).tolist(),
                lengths=runner.optimistic_seq_lens_cpu[:rows].tolist(),
                slots=slots,
                changed=self.contents(batch.req_ids, slots, self._changed(slots)),
                kernel_blocks=self._kernel_blocks,
                trims_drafts=self._trims_drafts,
            )
        )

    def _changed(self, slots: list[int]) -> list[int]:
        changed, rows = self._columns.changed(slots), len(slots)
        # The runner copies these tables whole on each step, so comparing them adds little.
        for each, seen, lengths in zip(self._tables, self._seen, self._lengths, strict=True):
            used = np.s_[:rows, : each.num_blocks_per_row[:rows].max()]
            now = each.block_table.np[used]
            # A new block may be the one that the row's last request had in that place.
            has_grown = each.num_blocks_per_row[:rows] != lengths[:rows]
            differing = np.flatnonzero((now != seen[used]).any(1) | has_grown)
            if differing.size:
                seen[used], lengths[:rows] = now, each.num_blocks_per_row[:rows]
                changed += differing.tolist()
        masked = bool(self._batch.has_allowed_token_ids)
        if masked != self._masked:  # from now on every row's mask is applied, or none is
            self._masked = masked
            changed += slots
        return changed

    def read(self, row: int) -> Slot:
        batch = self._batch
        state = self._columns.at(row)
        generator = batch.generators.get(row)
        state["seed"] = generator.initial_seed() if generator is not None else None
        state["number of bad words"] = len(batch.bad_words_token_ids.get(row, ()))
        if self._masked:
            banned = batch.allowed_token_ids_mask_cpu_tensor[row].numpy()
            state["allowed tokens"] = np.flatnonzero(~banned).tolist() if banned.any() else []
        prompt = batch.num_prompt_tokens[row]
        if batch.num_computed_tokens_cpu[row] < prompt:
            state["prompt"] = zlib.crc32(batch.token_ids_cpu[row, :prompt])
        tables = [t.block_table.np[row, : t.num_blocks_per_row[row]] for t in self._tables]
        return Slot([array("i", each.tobytes()) for each in tables], state)
