"""Whether a decode step left a row's recurrent state in the slot that the cache will offer.

It looks at the outcome, so it holds through a graph replay.
"""

from collections.abc import Sequence
from typing import Any

from infersan.instrument.sglang.worker.host_copies import HostCopy, upload

# These save a state by copying it. Others may keep a checkpoint in a form of their own.
_BACKENDS = ("Mamba2AttnBackend", "GDNAttnBackend", "KDAAttnBackend")


def are_copies(runner: Any) -> bool:
    return type(getattr(runner.attn_backend, "linear_attn_backend", None)).__name__ in _BACKENDS


class Checkpoints:
    """Make it ahead of the forward: the scheduler may rewrite its tables before that has ended."""

    def __init__(self, pool: Any, batch: Any, rows: Sequence[int]) -> None:
        chosen = upload([*rows], batch.req_pool_indices.device)
        self._own = pool.get_mamba_indices(batch.req_pool_indices[chosen])
        self._saved = batch.mamba_track_indices[chosen]  # -1 where a request has no slot for one
        self._states = pool.mamba_pool.mamba_cache.conv[0][-1]  # small, and saved with the rest

    def compare(self) -> HostCopy:
        own, saved = self._states[self._own], self._states[self._saved]
        alike = ((own == saved) | own.isnan()).flatten(1).all(1)
        return HostCopy([alike | (self._saved < 0)])
