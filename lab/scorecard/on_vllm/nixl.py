"""Defects between a prefill and a decode server, over real NIXL."""

import os
from typing import Any

from lab.engines import disaggregated
from lab.engines.disaggregated import Options, Pair, eventually
from lab.faults import patch
from lab.faults.source import rewrite
from lab.faults.transfers import WORKER
from lab.scenarios import nixl_transfers
from lab.scenarios.nixl_transfers import TOKENS, Outcome, judged, question_for
from lab.scorecard.case import Case, Seen, folder, struck


def _seen(pair: Pair, outcome: Outcome, warning: str) -> Seen:
    logs = (side.server.log.read_text(errors="replace") for side in (pair.producer, pair.consumer))
    logged = any(warning in log for log in logs)
    return Seen(wrong=outcome.is_wrong, failed=outcome.reply.status != 200, logged=logged)


def failed_receive(defective: bool) -> Seen:
    """With several cache groups no block is reported as invalid, so the list is all there is."""
    if defective:
        unreported = "failed_recving=failed_recv_reqs", "failed_recving=set()"
        rewrite(f"{WORKER}.get_transfer_results", unreported)

    @patch(f"{WORKER}._handle_failed_transfer")
    def _(handle: Any, _: Any, args: Any, kwargs: Any) -> Any:
        struck()
        return handle(*args, **kwargs)

    os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
    with disaggregated.pair(folder(), "hybrid") as pair:
        outcome = nixl_transfers.struck_by("broken_link", pair)
        return _seen(pair, outcome, "NIXL transfer failure")


def lapsed_lease(defective: bool) -> Seen:
    """The router is slow, and the producer is busy meanwhile."""
    lease = {"kv_connector_extra_config": {"kv_lease_duration": 1 if defective else 600}}
    name, question, warning = "late", question_for("late"), "Releasing expired KV blocks"
    with disaggregated.pair(folder(), prefill=Options(connector=lease)) as pair:
        params = pair.prefill(name, question)

        def has_lapsed() -> bool:
            pair.producer.complete("other", question_for("other", 8), 1)
            return warning in pair.producer.server.log.read_text(errors="replace")

        if defective and not eventually(has_lapsed):
            raise RuntimeError("the lease did not run out")
        pair.producer.churn(1)
        struck()
        got = pair.decode(name, question, params, TOKENS)
        return _seen(pair, judged(pair, name, question, got), warning)


CASES = [
    Case(
        32,
        "vllm-0.35",
        "No list of failed receives, on a hybrid model; a handle is made to fail",
        failed_receive,
    ),
    Case(
        33,
        "vllm-0.30",
        "Unmodified, with a router slower than the lease",
        lapsed_lease,
        note="vLLM 0.35 checks the lease, and answers this request with an error.",
    ),
]
