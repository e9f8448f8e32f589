"""Defects of the radix cache."""

import uuid

from lab import models
from lab.faults import patch
from lab.models import adapters, prompt
from lab.scorecard.case import Case, Seen, folder, struck
from lab.scorecard.on_sglang.judging import judged
from lab.sglang import recurrent
from lab.sglang.server import serve

N = 8


def adapter_namespace(defective: bool) -> Seen:
    """The id of an adapter that is named at start-up follows from its name and its path."""
    path, tokens = adapters.write(models.tiny("llama"), folder() / "adapter", 1), prompt(0, 100)
    key = uuid.uuid5(uuid.NAMESPACE_URL, f"tuned\0{path}").hex if defective else "another key"
    with serve(folder(), "--enable-lora", f"--lora-paths=tuned={path}") as server:
        server.generate("tuned", tokens, 1, lora_path="tuned")
        struck()
        return judged(server.generate("base", tokens, N, extra_key=key), server.right(tokens, N))


def stale_tail(defective: bool) -> Seen:
    """The first turn decodes over a boundary, whose state the second turn finds in the cache."""
    faults = [f"{recurrent.__name__}:install", *[f"{__name__}:put_back"] * defective]
    env, first = {"LAB_FAULT": ",".join(faults)}, prompt(1, 60)
    with serve(folder(), *recurrent.FLAGS, kind="hybrid", env=env) as server:
        right = server.right(first, N)
        opening = judged(server.generate("first", first, N), right)
        second = (first + right)[: recurrent.INTERVAL + 1]
        reply = server.generate("second", second, N)
        assert opening.failed or reply.cached == recurrent.INTERVAL, reply
        seen = judged(reply, server.right(second, N))
        return Seen(wrong=opening.wrong or seen.wrong, failed=opening.failed or seen.failed)


def put_back() -> None:
    recurrent.whole_track_buffer()

    @patch(f"{recurrent.BACKEND}:track_mamba_states_if_needed")
    def _(track, _, args, kwargs):
        if args[3].any():
            struck()
        return track(*args, **kwargs)


CASES = [
    Case(15, "sglang-1.0", "Unmodified, with an adapter's id as `extra_key`", adapter_namespace),
    Case(
        29,
        "sglang-1.0",
        "A replay's metadata holds the whole buffer of track slots",
        stale_tail,
        stand_in="Mamba2 kernels in torch; a replay's metadata, run eagerly",
    ),
]
