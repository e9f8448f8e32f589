"""Traffic that puts recurrent state at risk. Run each scenario through `isolated`.

Each names the fault of `lab.faults.recurrent` that it exposes, if it needs one.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.models import oracle
from lab.scenarios.defects import ANSWER, Outcome, prompt

DRAFTS = 3
FEW = (11, 22, 33)
SPECULATION: dict[str, Any] = {"speculative_config": driver.ngram(DRAFTS)}
UNCACHED: dict[str, Any] = {"enable_prefix_caching": False}


def guessable(name: str, seed: int, length: int, tokens: int, wait: int = 0) -> Job:
    """A job that may only answer with `FEW`, so that prompt lookup is right some of the time.

    Its prompt has each of them, so there is a draft at every step, and ends with them.
    """
    question = prompt(seed, length - 12) + [FEW[token % len(FEW)] for token in prompt(seed, 9)]
    return Job(name, [*question, *FEW], tokens, wait, params={"allowed_token_ids": list(FEW)})


def expected(model: str, job: Job) -> list[int]:
    """The answer according to transformers, also for a `guessable` job."""
    allowed, tokens = job.params.get("allowed_token_ids"), list(job.prompt)
    if not allowed:
        return oracle.greedy(model, tokens, job.tokens)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        for _ in range(job.tokens):
            logits = network(torch.tensor([tokens]), use_cache=False).logits
            tokens.append(allowed[logits[0, -1, allowed].argmax()])
    return tokens[len(job.prompt) :]


def padded_prompt(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """A one-token prompt arrives beside a speculating decode, and is padded with drafts."""
    jobs = [guessable("neighbour", 1, 20, 16), Job("victim", [7], ANSWER, wait=3)]
    return _play(kind, [jobs], SPECULATION | UNCACHED | llm_kwargs)


def one_token_budget(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """A decode and a prefill leave the victim one token. For `fresh_row_as_decode`.

    With prefix caching the scheduler would make it wait for a whole block.
    """
    jobs = [
        Job("neighbour", prompt(1, 10), 8),
        Job("long", prompt(2, 30), 2, wait=2),
        Job("victim", prompt(0, 2), ANSWER),
    ]
    tight = {"max_num_batched_tokens": 32, "max_model_len": 64, "num_gpu_blocks_override": 9}
    return _play(kind, [_previous_tenants(), jobs], UNCACHED | tight | llm_kwargs)


def short_prompt(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """A two-token prompt arrives beside a speculating decode. For `short_prompt_as_decode`."""
    jobs = [guessable("neighbour", 1, 20, 12), Job("victim", prompt(0, 2), ANSWER, wait=3)]
    tight = {"max_model_len": 64, "num_gpu_blocks_override": 17}
    return _play(kind, [_previous_tenants(), jobs], SPECULATION | UNCACHED | tight | llm_kwargs)


def partial_acceptance(kind: str = "hybrid", **llm_kwargs: Any) -> Outcome:
    """The victim speculates across a block boundary. For `wrong_state_column`."""
    return _play(kind, [[guessable("victim", 0, 20, 24)]], SPECULATION | llm_kwargs)


def step_without_drafts(kind: str = "hybrid", **llm_kwargs: Any) -> Outcome:
    """Lookup needs a long match, so it finds nothing in some step after drafts were accepted."""
    choosy = driver.ngram(DRAFTS) | {"prompt_lookup_min": 4, "prompt_lookup_max": 4}
    return partial_acceptance(kind, **{"speculative_config": choosy} | llm_kwargs)


def two_decodes(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """The victim decodes beside its neighbour. For `foreign_state_slot`."""
    jobs = [Job("neighbour", prompt(1, 20), ANSWER), Job("victim", prompt(0, 20), ANSWER)]
    return _play(kind, [jobs], llm_kwargs)


def chunked_prompt(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """The victim's second chunk is its last two tokens. For `lost_initial_state`."""
    jobs = [Job("victim", prompt(0, 34), ANSWER)]
    return _play(kind, [jobs], {"max_num_batched_tokens": 32} | llm_kwargs)


def shared_checkpoint(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """The victim resumes from its neighbour's state at token 64. For `misaligned_checkpoint`."""
    first = prompt(0, 80)
    rounds = [[Job("neighbour", first, 1)], [Job("victim", first[:64] + prompt(1, 2), ANSWER)]]
    return _play(kind, rounds, {"max_num_batched_tokens": 50} | llm_kwargs)


def inner_checkpoint(kind: str = "mamba2", wait: int = 3, **llm_kwargs: Any) -> Outcome:
    """The victim resumes from token 64 of a neighbour that was prefilled in one step, if it can be.

    For `early_checkpoint`, `stray_checkpoint` and `wrong_copy_source`; with no `wait`, for
    `same_step_checkpoint`.
    """
    first = prompt(0, 70)
    jobs = [Job("neighbour", first, 4), Job("victim", first[:64] + prompt(1, 2), ANSWER, wait)]
    return _play(kind, [jobs], llm_kwargs)


def follow_up(kind: str = "mamba2", **llm_kwargs: Any) -> Outcome:
    """The victim resumes from token 32, which its neighbour verified. For `unsaved_boundary`."""
    first = guessable("neighbour", 0, 26, 10)
    conversation = [*first.prompt, *expected(models.tiny(kind), first)]
    rounds = [[first], [Job("victim", conversation[:33], ANSWER)]]
    return _play(kind, rounds, SPECULATION | llm_kwargs)


def _previous_tenants() -> list[Job]:
    """Enough requests to leave a state in each slot of a small pool."""
    return [Job(f"tenant-{n}", prompt(10 + n, 6), 2) for n in range(8)]


def _play(kind: str, rounds: Sequence[Sequence[Job]], options: dict[str, Any]) -> Outcome:
    """Runs each round to its end on one engine. The victim is the last job of the last."""
    model = models.tiny(kind)
    answer = expected(model, rounds[-1][-1])
    llm = driver.start(model, **options)
    victim = [driver.run(llm, jobs) for jobs in rounds][-1]["victim"]
    return Outcome(victim.tokens, victim.cached_tokens, victim.finish_reason, answer)
