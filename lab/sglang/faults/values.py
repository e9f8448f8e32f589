"""Faults in what SGLang's model is fed, in what is sampled, and in the bytes at rest.

As in `kv`, each strikes, once, a request whose id holds "victim" and the fault's name, on every
rank or on `LAB_FAULT_RANK`. All strike in a decode step or a verification, unless they say so.
`flipped_kv` changes position 3, which should be a hit: a slot that has no sum yet is not checked.
"""

import os
from typing import Any

import torch

from lab.faults import patch
from lab.sglang.faults.kv import _victim

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_SAMPLING = "sglang.srt.sampling"
_batch: list[Any] = [None]


def _strikes(fault: str) -> int | None:
    """The victim's row."""
    batch = _batch[0]
    is_due = batch and (batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify())
    found = _victim(batch.reqs, fault) if is_due else None
    return found[0] if found else None


def _names(fault: str) -> bool:
    """For a fault that lasts as long as its victim runs."""
    return any("victim" in each.rid and fault in each.rid for each in _batch[0].reqs)


def install() -> None:
    @patch("sglang.srt.managers.scheduler:Scheduler.run_batch")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        _batch[0] = args[0]
        return call(*args, **kwargs)

    _inputs()
    _choices()
    _at_rest()
    _text()


def _inputs() -> None:
    @patch("sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        made, (batch, runner) = call(*args, **kwargs), args[:2]
        if runner.is_draft_worker:
            return made
        if (row := _strikes("foreign_input")) is not None:
            made.input_ids = made.input_ids.clone()
            made.input_ids[row * (len(made.input_ids) // len(batch.reqs))] ^= 1
        if made.forward_mode.is_extend() and (found := _victim(batch.reqs, "foreign_prompt")):
            made.input_ids = made.input_ids.clone()
            made.input_ids[sum(batch.extend_lens[: found[0] + 1]) - 1] ^= 1
        if len(batch.reqs) > 1 and (row := _strikes("foreign_table")) is not None:
            made.req_pool_indices = made.req_pool_indices.clone()
            made.req_pool_indices[row] = made.req_pool_indices[row - 1]
        return made


def _choices() -> None:
    @patch(f"{_RUNNER}.forward")
    def _(call: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        for fault, value in ("dead_model", 0), ("nan_logits", torch.nan):
            if not runner.is_draft_worker and (row := _strikes(fault)) is not None:
                output.logits_output.next_token_logits.unflatten(0, (args[0].batch_size, -1))[
                    row
                ] = value
        return output

    @patch("sglang.srt.layers.sampler:Sampler.forward")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        output, info = args[:2]
        least = output.next_token_logits.argmin(-1)
        if _batch[0] and _names("lost_top_p"):
            info.top_ps = torch.ones_like(info.top_ps)
        tokens = call(*args, **kwargs)
        if (row := _strikes("foreign_sample")) is not None:
            tokens[row] = least[row]
        return tokens

    @patch(f"{_SAMPLING}.penalties:PenaltyRows.commit")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return None if _names("lost_penalty") else call(*args, **kwargs)

    @patch(f"{_SAMPLING}.sampling_pipeline:VerifyStep.commit")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        accept = call(*args, **kwargs)
        if (row := _strikes("foreign_sample")) is not None:
            line = accept.accept_index[row, accept.accept_lens[row] - 1]
            accept.tokens[line] = kwargs["logits_output"].next_token_logits[line].argmin()
        return accept


def _at_rest() -> None:
    @patch(f"{_RUNNER}.forward")
    def _(call: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        if not runner.is_draft_worker and _strikes("flipped_weight") is not None:
            weights = runner.model.named_parameters()
            *_, weight = (its for name, its in weights if "layers" in name and its.ndim == 2)
            weight.data.view(torch.uint8)[3, 5] ^= 16
        if not runner.is_draft_worker and (row := _strikes("flipped_kv")) is not None:
            pool, table = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
            slot = table[_batch[0].reqs[row].kv.req_pool_idx, 3]
            getattr(pool, "full_kv_pool", pool).v_buffer[-1][slot].view(torch.uint8)[0, 1] ^= 16
        return call(*args, **kwargs)


def _text() -> None:
    @patch("sglang.srt.managers.detokenizer_manager:DetokenizerManager.handle_batch_token_id_out")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Each of the victim's deltas loses its first character."""
        output = call(*args, **kwargs)
        for row, name in enumerate(output.rids):
            if "victim" in name and "sliced_text" in name:
                output.output_strs[row] = output.output_strs[row][1:]
        return output


def unloaded_weight() -> None:
    """The loader skips a norm of the second layer. It needs no victim."""

    @patch("sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return (each for each in call(*args, **kwargs) if "layers.1.input_layernorm" not in each[0])


def whole_pages() -> None:
    """Attention reads to the end of a row's last page and masks by weight, as tiled kernels may.
    `nan_kv` then leaves a NaN behind the victim's last token, and `LAB_NAN_IN_REPLAYS` in each
    slot that a replay writes."""

    @patch(f"{_RUNNER}._forward_raw")
    def _(call: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        output, batch, size = call(*args, **kwargs), args[0], runner.page_size
        values, table = runner.token_to_kv_pool.v_buffer[-1], runner.req_to_token_pool.req_to_token
        firsts = (table[batch.req_pool_indices, batch.seq_lens - 1] // size * size).tolist()
        if "replay" in batch.rids[0]:
            if os.environ.get("LAB_NAN_IN_REPLAYS"):
                values[batch.out_cache_loc] = torch.nan
        elif (row := _strikes("nan_kv")) is not None:
            values[firsts[row] + size - 1] = torch.nan
        for row, first in enumerate(firsts):
            if values[first : first + size].isnan().any():
                output.logits_output.next_token_logits[row] = torch.nan
        return output


def broken_check() -> None:
    """A defect of infersan's own: the check of values fails in a victim's first decode step."""

    @patch("infersan.instrument.sglang.values.check:Check.launch")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if _strikes("broken_check") is not None:
            raise RuntimeError("lab: broken check")
        return call(*args, **kwargs)
