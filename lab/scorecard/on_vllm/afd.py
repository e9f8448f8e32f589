"""afd-plugin's split of attention and FFN. With a checkout on PYTHONPATH, its connector is real."""

import importlib.util
import os
from functools import partial

import torch

from lab import models
from lab.afd import cluster, replays
from lab.afd.setup import Setup
from lab.engines import ranks
from lab.models import oracle
from lab.scorecard.case import Case, Seen, folder, struck

_HAS_PLUGIN = importlib.util.find_spec("afd_plugin") is not None


def unequal_stages(defective: bool) -> Seen:
    """The control gives each sender a receiver of its own."""
    setup = Setup(ffn=1 if defective else 2, connector="camp2p" if _HAS_PLUGIN else "own")
    struck()
    outcome = cluster.run(setup, os.environ["INFERSAN"], folder() / "trace")
    return Seen(wrong=not all(outcome.right))


def replayed_prefill(defective: bool) -> Seen:
    model = models.tiny("llama")
    right = [oracle.greedy(model, job.prompt, job.new_tokens) for job in replays.REQUESTS]
    torch.cuda.CUDAGraph = replays.Graph
    program = partial(replays.program, cluster.network(), folder(), defective, _on_replay)
    with ranks.world(program, folder(), replays.RANKS, env={"GLOO_SOCKET_IFNAME": "lo"}) as world:
        if any(codes := world.join()) or None in codes:
            raise RuntimeError(f"the ranks ended with {codes}")
    return Seen(wrong=replays.answers(folder()) != right)


def _on_replay(decodes: bool) -> None:
    if not decodes:
        struck()


_LATE = "There is no scheduler in these ranks, so steps are not counted and nothing is contained."
CASES = [
    Case(
        43,
        "vllm-0.30",
        "Stages of 802 and 433 rows meet an equal stride",
        unequal_stages,
        f"Ascend's kernels; afd-plugin's runners{'' if _HAS_PLUGIN else ' and connector'}",
        note=_LATE,
    ),
    Case(
        45,
        "vllm-0.30",
        "A graph for 4 + 4 rows is replayed on 7 + 1",
        replayed_prefill,
        "The graph; afd-plugin's runners and connector",
        note=_LATE,
    ),
]
