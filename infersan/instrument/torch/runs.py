"""What ranks that were started apart tell each other through torch's store."""

from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.patches import Wrapper


def default_store() -> Any:
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store()


def offer(recorder: Recorder) -> Wrapper:
    """Wraps the making of the default group. Others that follow make every rank wait for it."""

    def post(*_: Any, **__: Any) -> None:
        import torch.distributed as dist

        if dist.get_world_size() > 1:
            for what, value in ("run", recorder.run), ("deep", repr(share(recorder))):
                default_store().set(f"infersan/{what}/{dist.get_rank()}", value)

    return Guard(recorder, "the hook on the default process group", []).after(post)


def offered(what: str, rank: int) -> str | None:
    store, key = default_store(), f"infersan/{what}/{rank}"
    return store.get(key).decode() if store.check([key]) else None


def share(recorder: Recorder) -> float:
    """Of the steps whose results this rank compares."""
    return 0.0 if "collective.agreement" in recorder.settings.skip else recorder.settings.deep


def join(recorder: Recorder, together: int) -> None:
    """Each `together` ranks take the run of their first. A rank must do so before it writes
    anything that its peers read."""
    import torch.distributed as dist

    if dist.is_initialized() and not recorder.is_open and (place := dist.get_rank() % together):
        recorder.run = offered("run", dist.get_rank() - place) or recorder.run
