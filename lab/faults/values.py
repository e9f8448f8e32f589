"""Wrong, finite values in the V2 runner. They work on a CPU and on a GPU, without a sync.

Most strike in the step in which the victim is at `POSITION` and every row decodes.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from lab.faults import named, patch, strikes
from lab.faults.device import POSITION
from lab.faults.source import rewrite
from lab.faults.worker import V2

_SAMPLE = "vllm.v1.worker.gpu.sample"


class Call(NamedTuple):
    args: tuple[Any, ...]
    result: Any
    victim: slice  # its row
    other: slice


def _after(method: str, name: str, damage: Callable[[Call], object]) -> None:
    @patch(f"{V2}.{method}")
    def _(call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if (rows := _rows((result, *args))) and strikes(name):
            damage(Call(args, result, *rows))
        return result


def _rows(candidates: tuple[Any, ...]) -> tuple[slice, slice] | None:
    batch = next(each for each in candidates if hasattr(each, "logits_indices"))
    if (victim := named(batch.req_ids)) is None:
        return None
    row, other = batch.req_ids.index(victim), named(batch.req_ids, "neighbour")
    if not other or batch.num_computed_tokens_np[row] != POSITION:
        return None
    return slice(row, row + 1), slice(at := batch.req_ids.index(other), at + 1)


def _mix(tensor: Any, call: Call) -> None:
    tensor[call.victim].copy_(tensor[call.other])


def gathered_table() -> None:
    """The table that attention reads holds a neighbour's block. The runner's own table is right."""
    _after("prepare_attn", "gathered_table", lambda call: _mix(call.result[0][-1][:, 0], call))


def _in_metadata(name: str, field: str, damage: Callable[[Any, Call], object]) -> None:
    """On a copy that only attention's metadata has, and so not under a full graph."""

    @patch("vllm.v1.worker.gpu.model_states.default:DefaultModelState.prepare_attn")
    def _(build: Any, _: Any, args: Any, kwargs: Any) -> Any:
        by_layer = build(*args, **kwargs)
        if (rows := _rows(args)) and strikes(name):
            for built in {id(its): its for its in by_layer.values()}.values():
                setattr(built, field, getattr(built, field).clone())
                damage(getattr(built, field), Call(args, by_layer, *rows))
        return by_layer


def backend_table(entry: int = 1) -> None:
    _in_metadata("backend_table", "block_table", lambda table, call: _mix(table[:, entry], call))


def backend_length() -> None:
    _in_metadata("backend_length", "seq_lens", lambda lengths, call: lengths[call.victim].sub_(40))


def foreign_state_slot() -> None:
    """A recurrent layer is told a neighbour's slot."""

    def damage(call: Call) -> None:
        for table in call.result[0][:-1]:
            _mix(table, call)

    _after("prepare_attn", "foreign_state_slot", damage)


def foreign_input_token() -> None:
    _after("prepare_inputs", "foreign_input_token", lambda call: _mix(call.result.input_ids, call))


def foreign_prompt_token() -> None:
    """The last token but one of the victim's prompt is off by one."""

    @patch(f"{V2}.prepare_inputs")
    def _(prepare: Any, _: Any, args: Any, kwargs: Any) -> Any:
        batch = prepare(*args, **kwargs)
        if (victim := named(batch.req_ids)) and strikes("foreign_prompt_token"):
            end = int(batch.query_start_loc_np[batch.req_ids.index(victim) + 1])
            batch.input_ids[end - 2 : end - 1].bitwise_xor_(1)
        return batch


def foreign_logits() -> None:
    """The victim's logits are computed from a neighbour's hidden state, as its index says."""
    _after("prepare_inputs", "foreign_logits", lambda call: _mix(call.result.logits_indices, call))


def misgathered_state() -> None:
    """The same, although the index is right."""

    @patch(f"{V2}.sample")
    def _(sample: Any, _: Any, args: Any, kwargs: Any) -> Any:
        hidden, *others = args
        if (rows := _rows(args)) and strikes("misgathered_state"):
            _mix(hidden := hidden.clone(), Call(args, None, *rows))
        return sample(hidden, *others, **kwargs)


def foreign_sample() -> None:
    _after("sample", "foreign_sample", lambda call: _mix(call.result[0].sampled_token_ids, call))


def raced_copy() -> None:
    """The token that reaches the host is not the one on the device."""
    due = []
    _after("sample", "raced_copy", lambda call: due.append((call.result[0], call.victim.start)))

    @patch("vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output")
    def _(resolve: Any, promise: Any, args: Any, kwargs: Any) -> Any:
        output = resolve(*args, **kwargs)
        if due and promise.sampler_output is due[0][0]:
            output.sampled_token_ids[due.pop()[1]][0] ^= 1
        return output


def zero_noise() -> None:
    """A sampler that divides by exponential noise draws a zero for a masked token: 0 / 0 wins."""
    due: list[slice] = []
    _after("prepare_inputs", "zero_noise", lambda call: due.append(call.victim))

    @patch(f"{_SAMPLE}.sampler:gumbel_sample")
    def _(sample: Any, _: Any, args: Any, kwargs: Any) -> Any:
        tokens = sample(*args, **kwargs)
        if due:
            odds = args[0][row := due.pop()].float().softmax(-1)
            noise = torch.ones_like(odds).scatter_(1, odds.argmin(1, keepdim=True), 0)
            tokens[row].copy_((odds / noise).argmax(-1))
        return tokens


def lost_drafts() -> None:
    """Drafts do not reach the scheduler, so their lines get no grammar mask."""
    handler = "vllm.v1.worker.gpu.spec_decode.utils:DraftTokensHandler"
    rewrite(f"{handler}.get_draft_tokens", ("if req_id in drafts_by_req]", "if False]"))


def accepted_anyway() -> None:
    """The rejection sampler takes the victim's first draft, whatever the logits say."""

    @patch(f"{V2}.sample")
    def _(sample: Any, _: Any, args: Any, kwargs: Any) -> Any:
        result, batch = sample(*args, **kwargs), args[1]
        if (victim := named(batch.req_ids)) and batch.num_draft_tokens:
            row = batch.req_ids.index(victim)
            begin = int(batch.query_start_loc_np[row])
            if batch.num_draft_tokens_per_req[row]:
                result[0].sampled_token_ids[row, :1].copy_(batch.input_ids[begin + 1 : begin + 2])
        return result


def dead_weight(model: Any) -> None:
    """The top bit of one weight's exponent flips, after which a norm makes every state zero."""
    weight = next(its for name, its in model.named_parameters() if "down_proj" in name).data
    weight.view(torch.int32)[0, :1].bitwise_or_(1 << 30)


# What a sampler may fail to apply, and the function that applies it.
STAGES = {
    "top-k": f"{_SAMPLE}.sampler.apply_top_k_top_p",
    "min-p": f"{_SAMPLE}.states.apply_min_p",
    "bias": f"{_SAMPLE}.logit_bias.apply_logit_bias",
    "penalties": f"{_SAMPLE}.penalties.apply_penalties",
    "bad words": f"{_SAMPLE}.bad_words.apply_bad_words",
    "budget": f"{_SAMPLE}.thinking_budget.apply_thinking_budget",
}


def skipping(stage: str) -> contextlib.AbstractContextManager[Any]:
    return mock.patch(STAGES[stage], lambda logits, *_, **__: logits)


@contextlib.contextmanager
def grammar_on_neighbour() -> Iterator[None]:
    """The victim's mask goes on its neighbour's row."""
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker as Worker

    stock = Worker.apply_grammar_bitmask

    def apply(worker: Any, logits: Any, batch: Any, ids: list[str], bitmask: Any) -> None:
        stock(worker, logits, batch, [named(batch.req_ids, "neighbour") or ids[0]], bitmask)

    with mock.patch.object(Worker, "apply_grammar_bitmask", apply):
        yield
