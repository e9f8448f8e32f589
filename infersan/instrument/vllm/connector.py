"""What the KV rules and containment need to know of a KV connector."""

from typing import Any

from infersan.instrument.hooks import Guard, original
from infersan.instrument.vllm.pool import PoolWatch
from infersan.instrument.vllm.requests import arrival_of
from infersan.invariants.ledger import Ledger


def attach(scheduler: Any, pool: PoolWatch, ledger: Ledger, guard: Guard) -> None:
    connector = scheduler.connector
    after_alloc = original(connector, "update_state_after_alloc")
    match = original(connector, "get_num_new_matched_tokens")
    rewind = original(scheduler, "_update_requests_with_invalid_blocks")

    def on_load(*args: Any, **kwargs: Any) -> Any:
        guard(lambda: pool.loading(*args, **kwargs))
        return after_alloc(*args, **kwargs)

    def on_match(request: Any, *args: Any, **kwargs: Any) -> Any:
        matched = match(request, *args, **kwargs)
        # A recomputation must not load back what was stored of its faulty run.
        return (0, False) if guard(lambda: arrival_of(request).origin.recomputed) else matched

    def on_failure(*args: Any, **kwargs: Any) -> Any:
        ledger.load_failed()
        return rewind(*args, **kwargs)

    connector.update_state_after_alloc = on_load
    connector.get_num_new_matched_tokens = on_match
    scheduler._update_requests_with_invalid_blocks = on_failure
