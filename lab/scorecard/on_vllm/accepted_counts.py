"""Counts of accepted drafts that the V1 runner permutes twice under async scheduling."""

from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import patch
from lab.faults.source import rewrite
from lab.faults.worker import V1
from lab.models import drafters
from lab.scenarios.defects import prompt
from lab.scenarios.recurrent_state import FEW, expected
from lab.scorecard.case import Case, Seen, folder, judged, struck

_DRAFTS = 2
# For all requests alike, since a swap of different masks is a defect of its own.
_GUESSABLE = {"allowed_token_ids": list(FEW)}


def permuted_twice(defective: bool) -> Seen:
    """A prefill takes the row before a decode's as it falls vacant, and the two are swapped.

    On a CPU the copy of the counts always lands before the rows move, which is the bad order.
    """
    if not defective:  # upstream's proposal: with the copy awaited, the second permutation goes
        gather = "if self.use_async_scheduling and prev_req_id_to_index:"
        rewrite(f"{V1}._prepare_inputs", (gather, "if False:"))
    drafters.give_own_group()  # the first, which a defect of its own gives it, holds states
    _strike_at_a_changed_count()
    model = models.tiny("hybrid")
    jobs = [
        Job("leaving", prompt(0, 6), 2, params=_GUESSABLE),
        Job("victim", prompt(1, 6), 16, params=_GUESSABLE),  # its first drafts are accepted
        Job("arriving", prompt(2, 6), 2, wait=2, params=_GUESSABLE),
    ]
    right = [expected(model, job) for job in jobs]
    speculation = drafters.draft_model(folder() / "drafter", _DRAFTS)
    llm = driver.start(model, async_scheduling=True, speculative_config=speculation)
    return judged(zip(driver.run(llm, jobs).values(), right, strict=True))


def _strike_at_a_changed_count() -> None:
    counts: dict[str, int] = {}

    @patch(f"{V1}._update_states_after_model_execute")
    def _(update: Any, runner: Any, args: Any, kwargs: Any) -> None:
        update(*args, **kwargs)
        batch = runner.input_batch
        counts.update(zip(batch.req_ids, batch.num_accepted_tokens_cpu.tolist(), strict=False))

    @patch(f"{V1}._prepare_inputs")
    def _(prepare: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        inputs, batch = prepare(*args, **kwargs), runner.input_batch
        rows = zip(batch.req_ids, batch.num_accepted_tokens_cpu, strict=False)
        if any(counts.get(request, count) != count for request, count in rows):
            struck()
        return inputs


CASES = [
    Case(
        30,
        "vllm-0.30",
        "The V1 runner's own counts, with drafts and async scheduling",
        permuted_twice,
        stand_in="A draft model that is given its cache group as MTP is, for MTP",
        env={"VLLM_USE_V2_MODEL_RUNNER": "0"},
    )
]
