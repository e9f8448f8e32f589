"""Defects of HiCache, the host tier of the KV cache."""

import torch.distributed as dist

from lab.faults import patch
from lab.models import prompt
from lab.scorecard.case import Case, Seen, folder, struck
from lab.scorecard.on_sglang.judging import judged
from lab.sglang import sparse
from lab.sglang.faults import layers
from lab.sglang.server import TP, reply, serve

N = 8
PATIENCE = 12  # seconds
_CACHE = "sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache"
_CONTROLLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController"
_SPARSE = "copy stream; torch attention over the real DSA pool"


def _load_back(fault: str | None) -> Seen:
    """Others push a prompt out to the host, and leave their own data in its pages."""
    faults = [f"{layers.__name__}:hicache", f"{sparse.__name__}:install", fault]
    env, tokens = {"LAB_FAULT": ",".join(filter(None, faults))}, prompt(0, 200)
    flags = *layers.HICACHE, *sparse.FLAGS, "--max-total-tokens=512"
    with serve(folder(), *flags, env=env) as server:
        for seed in range(5):
            server.generate(f"filler-{seed}", prompt(seed, 200), 2)
        struck()
        return judged(server.generate("victim", tokens, N), server.right(tokens, N))


def no_index_wait() -> None:
    layers.index_wait_removed().start()


def early_read(defective: bool) -> Seen:
    return _load_back(f"{__name__}:no_index_wait" if defective else None)


def unrestored(defective: bool) -> Seen:
    return _load_back(f"{layers.__name__}:index_keys_left_out" if defective else None)


def full_host_pool() -> None:
    """Not the defect, but what parts the ranks' queues: only rank 1 finds no room for a backup."""

    @patch(f"{_CONTROLLER}.allocate_host_transfers")
    def _(allocate, _, args, kwargs):
        is_full = dist.get_rank() == 1 and (folder() / "full").exists()
        return None if is_full else allocate(*args, **kwargs)


def early_return() -> None:
    """The all-reduce has since moved from `writing_check` to this method."""

    @patch(f"{_CACHE}._sync_hicache_ready_counts")
    def _(reduce, cache, args, kwargs):
        if not cache.ongoing_write_through:
            return 0, 0, (), ()
        if (folder() / "full").exists():
            struck()
        return reduce(*args, **kwargs)


def rank_local_reduce(defective: bool) -> Seen:
    faults = [f"{layers.__name__}:hicache", f"{__name__}:full_host_pool"]
    env = {"LAB_FAULT": ",".join(faults + [f"{__name__}:early_return"] * defective)}
    tokens = prompt(1, 100)
    with serve(folder(), TP, *layers.HICACHE, env=env) as server:
        server.generate("before", prompt(0, 100), N)
        (folder() / "full").touch()
        with server.sent("victim", tokens, N, timeout=PATIENCE) as connection:
            try:
                return judged(reply(connection), server.right(tokens, N))
            except TimeoutError:
                return Seen(hung=True)


CASES = [
    Case(40, "sglang-1.0", "The index keys' accessor does not wait", early_read, _SPARSE),
    Case(41, "sglang-1.0", "The host tier has no pool for the index keys", unrestored, _SPARSE),
    Case(
        48,
        "sglang-1.0",
        "A rank with no backup in flight skips the all-reduce",
        rank_local_reduce,
        stand_in="copy stream; one rank's host pool refuses a backup",
        env={"INFERSAN_STALL_SECONDS": "3"},
        note="A stall is only reported; `collective.stall` follows, with each rank's stack. "
        "`collective.sequence` has also been seen to fire first.",
    ),
]
