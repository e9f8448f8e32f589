"""A hook on SGLang's speculative worker: which tokens each row got from a verification."""

from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.sglang import table
from infersan.instrument.sglang.worker.host_copies import HostCopy
from infersan.instrument.sglang.worker.runner import RunnerWatch


def attach(scheduler: Any, runner: RunnerWatch, guard: Guard) -> None:
    """It runs on the forward stream, ahead of SGLang's own copy of the same tensors."""

    def verified(result: Any, *_: Any, **__: Any) -> None:
        if (launch := runner.launch) and launch.event.is_decode:
            rows, width = len(launch.event.counts), result.speculative_num_draft_tokens
            launch.event.width = width
            tokens = result.next_token_ids.flatten()[: rows * width]
            launch.accepted = HostCopy([tokens, result.accept_lens[:rows]])

    table.SPECULATION.patch(scheduler.model_worker, guard.after(verified))
