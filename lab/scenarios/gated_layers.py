"""Defects of unmodified vLLM in GDN and linear attention. Run them through `isolated`."""

from typing import Any

from vllm import LLM

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.models import oracle
from lab.scenarios.defects import Outcome, prompt

ANSWER = 8
DRAFTS = 2
_SEATS = 4
# Without prefix caching, the block freed last is the next to be used.
_SMALL: dict[str, Any] = {
    "max_model_len": 128,
    "max_num_seqs": _SEATS,
    "enable_prefix_caching": False,
}


def fresh_row(kind: str, length: int = 1, recycled: bool = True, **llm_kwargs: Any) -> Outcome:
    """The victim's first step has one token, on a state slot that another request has used.

    That token is its whole prompt, or, if `length` is more, what three decodes leave of the
    budget. A long prefill would not do: the V1 runner puts it first, and all later rows prefill.
    """
    model, question = models.tiny(kind), prompt(0, length)
    llm = driver.start(model, **{**_SMALL, "max_num_batched_tokens": _SEATS, **llm_kwargs})
    if recycled:
        _use_every_seat(llm)
    crowd = range(_SEATS - 1 if length > 1 else 0)
    jobs = [Job(f"decoding-{n}", prompt(1 + n, 2), 5) for n in crowd]
    return _outcome(llm, model, question, [*jobs, Job("victim", question, ANSWER, wait=3)])


def padded_prompt(kind: str, length: int = 1, recycled: bool = True, **llm_kwargs: Any) -> Outcome:
    """The victim arrives beside a decode, so a one-token prompt is padded with placeholders."""
    model, question = models.tiny(kind), prompt(0, length)
    llm = _speculating(model, llm_kwargs)
    if recycled:
        _use_every_seat(llm)
    jobs = [Job("decoding", prompt(1, 20), 6), Job("victim", question, ANSWER, wait=3)]
    return _outcome(llm, model, question, jobs)


def drafts_run_out(kind: str, **llm_kwargs: Any) -> Outcome:
    """The victim has a draft accepted, which moves its state a column on, and then has no draft."""
    model = models.tiny(kind)
    question = _foretelling_prompt(model)
    return _outcome(
        _speculating(model, llm_kwargs), model, question, [Job("victim", question, ANSWER)]
    )


def _foretelling_prompt(model: str) -> list[int]:
    """Opens with the first two tokens of its own answer, and does not contain the third."""
    for seed in range(200):
        body = prompt(seed, 60)
        opening = oracle.greedy(model, body, 2)
        first, second, third = oracle.greedy(model, opening + body, 3)
        if [first, second] == opening and first not in body and third not in opening + body:
            return opening + body
    raise LookupError(f"no prompt foretells its own answer on {model}")


def _speculating(model: str, llm_kwargs: dict[str, Any]) -> LLM:
    options = {**_SMALL, "speculative_config": driver.ngram(DRAFTS)}
    return driver.start(model, **{**options, **llm_kwargs})


def _use_every_seat(llm: LLM) -> None:
    """On a budget of one token a seat, these overlap only under async scheduling."""
    driver.run(llm, [Job(f"earlier-{n}", prompt(100 + n, 2), 1) for n in range(_SEATS)])


def _outcome(llm: LLM, model: str, question: list[int], jobs: list[Job]) -> Outcome:
    victim = driver.run(llm, jobs)["victim"]
    expected = oracle.greedy(model, question, ANSWER)
    return Outcome(victim.tokens, victim.cached_tokens, victim.finish_reason, expected)
