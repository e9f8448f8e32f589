"""Disagreements between the ranks of a mixture of experts, which need `lab.engines.hosts`."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from lab import models
from lab.engines import hosts, parallel
from lab.engines.parallel import DP, EP, TP, Engine
from lab.faults import patch
from lab.faults.source import rewrite
from lab.faults.worker import V1
from lab.models import oracle, sharded
from lab.scenarios.defects import prompt
from lab.scorecard.case import Case, Seen, folder, struck

_STALL_SECONDS = 4
_DEEPSEEK = "vllm.model_executor.models.deepseek_v2"
_SHARDED = {"VLLM_MLA_DISABLE": "1", "INFERSAN_DEEP": "1"}


@contextlib.contextmanager
def _serving(model: str, *flags: str) -> Iterator[Engine]:
    with (
        hosts.alone() as host,
        host.entered(),
        parallel.engine(folder(), *DP, EP, *flags, model=model, env={}) as engine,
    ):
        yield engine


def _ask(engine: Engine, text: list[int], n: int, patience: float = 90) -> Seen:
    right = oracle.greedy(engine.model, text, n)
    try:
        reply = engine.complete("victim", text, n, timeout=patience)
    except TimeoutError:
        return Seen(hung=True)
    return Seen(wrong=reply.status == 200 and reply.tokens != right, failed=reply.status != 200)


def layout_guessed(defective: bool) -> Seen:
    """One token and its shard both have one row. The control always takes them for shards."""
    if not defective:
        layer = "hidden_states.shape[0] != full_num_tokens", "True"
        rewrite(f"{_DEEPSEEK}:DeepseekV2DecoderLayer.forward", layer)
        end = "if hidden_states.shape[0] != positions.shape[0]:", "if True:"
        rewrite(f"{_DEEPSEEK}:DeepseekV2Model.forward", end)
    with _serving(sharded.deepseek(), TP) as engine:
        struck()
        return _ask(engine, prompt(1, 40), 8)


def shards_summed(defective: bool) -> Seen:
    """Only a prefill runs, which keeps the other defect out."""
    if defective:

        @patch(f"{_DEEPSEEK}:DeepseekV2MLP.__init__")
        def _(build: Any, _: Any, args: Any, kwargs: Any) -> None:
            build(*args, **kwargs | {"is_sequence_parallel": False, "reduce_results": True})

    with _serving(sharded.deepseek(), TP) as engine:
        struck()
        answers = [_ask(engine, prompt(seed, 30), 1) for seed in range(3)]
    return Seen(wrong=any(a.wrong for a in answers), failed=any(a.failed for a in answers))


def drafter_skipped(defective: bool) -> Seen:
    """The request outgrows the drafter on its rank, while the idle rank goes on drafting."""
    if defective:
        alone = "if self.parallel_config.data_parallel_size > 1:", "if False:"
        rewrite(f"{V1}.sample_tokens", alone)

    @patch(f"{V1}._input_fits_in_drafter")
    def _(fits: Any, _: Any, args: Any, kwargs: Any) -> bool:
        if not (it_fits := fits(*args, **kwargs)):
            struck()
        return it_fits

    @patch("vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer.dummy_run")
    def _(run: Any, drafter: Any, args: Any, kwargs: Any) -> None:
        """Keeps out another defect: an idle rank drafts into the slots of its last live step."""
        drafter._slot_mapping_buffer.fill_(-1)
        run(*args, **kwargs)

    model = models.tiny("moe")
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 1}
    flag = f"--speculative-config={json.dumps({**drafts, 'max_model_len': 64})}"
    with _serving(model, flag) as engine:
        engine.complete("short", prompt(2, 10), 3)
        patience = 8 * _STALL_SECONDS if defective else 90
        seen = _ask(engine, prompt(1, 60), 12, patience)
        # That one may still end, and leave the other rank in a collective.
        return seen if seen != Seen() else _ask(engine, prompt(3, 10), 8, patience)


_DEEP = "It is caught only in the steps that `INFERSAN_DEEP` samples, here all, and recurs in each."
CASES = [
    Case(
        46,
        "vllm-0.35",
        "Unmodified DeepSeek, decoding one token at DP=2 and TP=2",
        layout_guessed,
        env=_SHARDED,
        note=_DEEP,
    ),
    Case(
        46,
        "vllm-0.35",
        "An MLP on the shards is tensor-parallel",
        shards_summed,
        "DeepSeek's shared MLP, for GLM's dense one",
        _SHARDED,
        _DEEP,
    ),
    Case(
        47,
        "vllm-0.30",
        "No dummy pass where the input outgrows the drafter",
        drafter_skipped,
        env={"VLLM_USE_V2_MODEL_RUNNER": "0", "INFERSAN_STALL_SECONDS": str(_STALL_SECONDS)},
        note="Ranks that hang are reported, and need a restart. On a busy machine "
        "`step.progress` has fired first.",
    ),
]
