"""Brings ranks that were started apart into one run, through torch's store."""

from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.patches import Wrapper


def offer(recorder: Recorder) -> Wrapper:
    """Wraps the making of the default group. Others that follow make every rank wait for it."""

    def post(*_: Any, **__: Any) -> None:
        import torch.distributed as dist

        if dist.get_world_size() > 1:
            dist.distributed_c10d._get_default_store().set(_key(dist.get_rank()), recorder.run)

    return Guard(recorder, "the hook on the default process group", []).after(post)


def join(recorder: Recorder, together: int) -> None:
    """Each `together` ranks take the run of their first. A rank must do so before it writes
    anything that its peers read."""
    import torch.distributed as dist

    if dist.is_initialized() and not recorder.is_open:
        rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
        key = _key(rank - rank % together)
        if rank % together and store.check([key]):
            recorder.run = store.get(key).decode()


def _key(rank: int) -> str:
    return f"infersan/run/{rank}"
