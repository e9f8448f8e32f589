"""More defects of unmodified vLLM, on a real model. Each returns the victim's tokens and the right
ones. Run them through `isolated`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM, runners
from lab.models import adapters, oracle
from lab.scenarios import gated_layers, recurrent_state
from lab.scenarios.defects import ANSWER, LORA, prompt

Answers = tuple[list[int], list[int]]


def chained_copy() -> Answers:
    """Two partial hits in one step: the second copies the block that the first is copying into."""
    model, question = models.tiny("hybrid"), prompt(0, 34)
    llm = driver.start(model, prefix_match_unit=8)
    driver.run(llm, [Job("first", question[:25], 1)])
    jobs = [Job("neighbour", question + prompt(1, 36), 1), Job("victim", question, ANSWER)]
    return driver.run(llm, jobs)["victim"].tokens, oracle.greedy(model, question, ANSWER)


def state_of_a_whole_prompt() -> Answers:
    """The victim continues a prompt that ends on a hash boundary, and that has since decoded.

    Two blocks are cached as that prompt's state. The fillers evict the older, which is sound.
    """
    model, question = models.tiny("hybrid"), prompt(0, 25)
    small = {"max_model_len": 32, "num_gpu_blocks_override": 9}
    llm = driver.start(model, prefix_match_unit=8, async_scheduling=True, **small)
    driver.run(llm, [Job("first", question[:24], 2)])
    driver.run(llm, [Job(f"filler-{n}", prompt(n, 4), 1) for n in range(3)])
    victim = driver.run(llm, [Job("victim", question, ANSWER)])["victim"]
    return victim.tokens, oracle.greedy(model, question, ANSWER)


def salt_like_an_adapter() -> Answers:
    """The victim has no adapter, and the name of one for its salt."""
    model, question = models.tiny("llama"), prompt(0, 40)
    llm = driver.start(model, **LORA)
    with tempfile.TemporaryDirectory() as folder:
        lora = LoRARequest("tenant", 1, adapters.write(model, Path(folder), 1))
        driver.run(llm, [Job("adapted", question, 1, lora=lora)])
    salted = Job("victim", {"prompt_token_ids": question, "cache_salt": "tenant"}, ANSWER)
    return driver.run(llm, [salted])["victim"].tokens, oracle.greedy(model, question, ANSWER)


def reused_id() -> Answers:
    """The victim takes the id of a request that was aborted with a step in flight."""
    model, question = models.tiny("llama"), prompt(0, 20)
    llm = driver.start(model, async_scheduling=True)
    core = llm.llm_engine.engine_core
    _send(llm, "victim", prompt(1, 20), max_tokens=16)
    core.get_output()
    core.get_output()
    core.abort_requests(["victim"])
    return _ask(llm, "victim", question, max_tokens=ANSWER), oracle.greedy(model, question, ANSWER)


def second_turn(kind: str, async_scheduling: bool = True) -> Answers:
    """A streaming session whose first answer ends at a stop token, which it then drops."""
    model, first, more = models.tiny(kind), prompt(1, 20), prompt(2, 2)
    answer = oracle.greedy(model, first, 4)
    llm = driver.start(model, async_scheduling=async_scheduling)
    # 0.30 keeps the first turn's limit for every turn.
    tokens = _ask(llm, "victim", first, True, max_tokens=ANSWER, stop_token_ids=[answer[3]])
    tokens += _ask(llm, "victim", more, True, max_tokens=ANSWER)
    return tokens, answer + oracle.greedy(model, first + answer[:3] + more, ANSWER)


def dropped_token_in_a_hash() -> Answers:
    """A session drops the token that ends a block. The victim's prompt has that token there."""
    model, first = models.tiny("llama"), prompt(1, 31)
    llm = driver.start(model, async_scheduling=False)
    question = first + _ask(llm, "session", first, True, max_tokens=1) + prompt(3, 1)
    _ask(llm, "session", prompt(2, 2), True, max_tokens=1)
    return _ask(llm, "victim", question, max_tokens=ANSWER), oracle.greedy(model, question, ANSWER)


def vacated_row() -> Answers:
    model, question = models.tiny("llama"), prompt(3, 10)
    jobs = [
        Job("short", prompt(1, 10), 2),
        Job("picky", prompt(2, 10), 8, params={"allowed_token_ids": [5, 6]}),
        Job("victim", question, 12, wait=5),  # takes the row that "picky" moved out of
    ]
    victim = driver.run(driver.start(model), jobs)["victim"]
    return victim.tokens, oracle.greedy(model, question, 12)


def swapped_rows() -> Answers:
    """The victim ends its prefill first, so it changes places with a longer one that has a mask."""
    model, question = models.tiny("hybrid"), prompt(0, 10)
    jobs = [
        Job("picky", prompt(1, 100), 2, params={"allowed_token_ids": [5, 6]}),
        Job("victim", question, ANSWER),
    ]
    victim = driver.run(driver.start(model, long_prefill_token_threshold=32), jobs)["victim"]
    return victim.tokens, oracle.greedy(model, question, ANSWER)


def no_drafts_after_accepted_ones(kind: str) -> Answers:
    if kind == "hybrid":
        outcome = recurrent_state.step_without_drafts(kind)
    else:
        outcome = gated_layers.drafts_run_out(kind)
    return outcome.tokens, outcome.oracle


def drafts_on_linear_attention() -> Answers:
    outcome = recurrent_state.partial_acceptance("linear")
    return outcome.tokens, outcome.oracle


def short_chunk_beside_drafts() -> Answers:
    """The victim's prompt ends in a chunk of two tokens, while its neighbour speculates."""
    model, question = models.tiny("linear"), prompt(0, 34)
    options = recurrent_state.SPECULATION | recurrent_state.UNCACHED
    llm = driver.start(model, long_prefill_token_threshold=32, **options)
    neighbour = recurrent_state.guessable("neighbour", 1, 20, 12)
    victim = driver.run(llm, [neighbour, Job("victim", question, ANSWER, wait=2)])["victim"]
    return victim.tokens, oracle.greedy(model, question, ANSWER)


class Defect(NamedTuple):
    play: Callable[[], Answers]
    fix: str
    rule: str | None  # None where no rule names it
    present: bool = True  # in this release
    runner: str = "v2"

    @property
    def env(self) -> dict[str, str]:
        return next(runner.env for runner in runners() if runner.name == self.runner)


_FIRST, _EARLY, _HAS_V1 = VLLM == (0, 30), VLLM < (0, 32), VLLM < (0, 34)
_STATE = "state.continuity"
_NO_DRAFTS = no_drafts_after_accepted_ones
DEFECTS = {
    "chained-copy": Defect(chained_copy, "partial-hit", "kv.written", VLLM < (0, 36)),
    "whole-prompt": Defect(state_of_a_whole_prompt, "prompt-state", _STATE, _EARLY),
    "reused-id": Defect(reused_id, "id-reuse", "step.inputs"),
    "salt": Defect(salt_like_an_adapter, "salt-tag", "kv.identity", _FIRST),
    "session-hash": Defect(dropped_token_in_a_hash, "session-turns", "kv.identity", _EARLY),
    "session-token": Defect(partial(second_turn, "llama"), "session-turns", None, _FIRST),
    "session-state": Defect(
        partial(second_turn, "mamba2"), "session-turns", None if _FIRST else _STATE
    ),
    "vacated-row": Defect(vacated_row, "allowed-mask", "step.inputs", _FIRST, "v1"),
    "swapped-rows": Defect(swapped_rows, "allowed-mask", "step.inputs", _FIRST, "v1"),
    "column-gdn": Defect(partial(_NO_DRAFTS, "gdn"), "state-column", _STATE, _EARLY, "v1"),
    "column-mamba": Defect(partial(_NO_DRAFTS, "hybrid"), "state-column", _STATE, _EARLY, "v1"),
    "column-linear": Defect(partial(_NO_DRAFTS, "linear"), "state-column", _STATE, _EARLY, "v1"),
    "linear-drafts": Defect(drafts_on_linear_attention, "linear-drafts", _STATE, not _EARLY),
    "linear-chunk": Defect(short_chunk_beside_drafts, "linear-drafts", _STATE, _HAS_V1, "v1"),
}


def _send(llm: LLM, name: str, tokens: list[int], resumable: bool = False, **params: Any) -> None:
    """Straight to the engine core, since the front end makes each id unique."""
    unused = "cache_salt", "mm_features", "pooling_params", "lora_request", "data_parallel_rank"
    request = EngineCoreRequest(
        request_id=name,
        prompt_token_ids=[*tokens],
        sampling_params=SamplingParams(temperature=0, **params),
        arrival_time=0.0,
        resumable=resumable,
        **dict.fromkeys(unused),
    )
    llm.llm_engine.engine_core.add_request(request)


def _ask(llm: LLM, *request: Any, **params: Any) -> list[int]:
    _send(llm, *request, **params)
    steps = [llm.llm_engine.engine_core.get_output() for _ in range(12)]
    return [token for step in steps for output in step.outputs for token in output.new_token_ids]
