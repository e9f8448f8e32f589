"""Builds a replay's chunk as SGLang's scheduler would, but in slots that nobody allocates."""

from array import array
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams

from infersan.instrument.sglang import options
from infersan.instrument.sglang.replay.orders import Chunk, Subject
from infersan.instrument.sglang.replay.room import Room

_NAME = "\0infersan replay"  # no client's request has this id


def build(scheduler: Any, chunk: Chunk, subject: Subject, room: Room, row: int) -> Any:
    """`row` is a free one of the slot table, and is written."""
    pool, config = scheduler.req_to_token_pool, scheduler.model_config
    start, end = chunk.start, chunk.end

    def tensor(values: list[int], dtype: Any = torch.int64) -> Any:
        return torch.tensor(values, dtype=dtype).to(pool.device)

    tokens = array("q", subject.tokens[: chunk.replay.end])
    req = Req(_NAME, "", tokens, SamplingParams(max_new_tokens=1), lora_id=subject.adapter)
    req.full_untruncated_fill_ids, req.prefix_len, req.extend_end = tokens, start, end
    req.kv.req_pool_idx = row
    req.kv.set_row_len(end)
    allocator, tree = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
    batch = ScheduleBatch.init_new([req], pool, allocator, tree, config, scheduler.spec_algorithm)
    pool.req_to_token[row, :end] = room.slots[:end].to(pool.req_to_token.dtype)
    batch.input_ids, batch.out_cache_loc = tensor(subject.tokens[start:end]), room.slots[start:end]
    batch.req_pool_indices, batch.req_pool_indices_cpu = tensor([row]), torch.tensor([row])
    batch.seq_lens, batch.seq_lens_cpu, batch.seq_lens_sum = tensor([end]), torch.tensor([end]), end
    batch.orig_seq_lens = tensor([end if chunk.is_decode else len(tokens)], torch.int32)
    batch.multimodal_inputs = [None]
    batch.sampling_info = SamplingBatchInfo(vocab_size=config.vocab_size, device=pool.device)
    batch.forward_mode = ForwardMode.DECODE if chunk.is_decode else ForwardMode.EXTEND
    if not chunk.is_decode:
        batch.prefix_lens, batch.extend_lens = [start], [end - start]
        batch.extend_num_tokens, batch.extend_logprob_start_lens = end - start, [chunk.rows.start]
        if served := subject.tokens[start + chunk.rows.start + 1 : end + 1]:
            batch.return_logprob, batch.extend_input_logprob_token_ids = True, torch.tensor(served)
            batch.top_logprobs_nums, batch.token_ids_logprobs = [0], [None]
    if room.state is not None:
        mapping = pool.req_index_to_mamba_index_mapping
        mapping[row : row + 1] = room.state.to(mapping.dtype)
        batch.mamba_clear_indices = None if start else room.state
        # Said outright, since a graph's buffers hold what the last step was to save.
        tracks = "decode_tracking" if chunk.is_decode else "extra_buffer"
        if options.read(f"exec.mamba.enable_mamba_{tracks}"):
            batch.mamba_track_mask, batch.mamba_track_indices = tensor([0], torch.bool), tensor([0])
            if not chunk.is_decode:
                batch.mamba_prefill_track_mask_cpu, batch.mamba_track_seqlens_cpu = [False], [-1]
                batch.mamba_track_seqlens = tensor([-1])
    runner = scheduler.tp_worker.model_runner
    return ForwardBatch.init_new(batch, runner, return_hidden_states_before_norm=False)
