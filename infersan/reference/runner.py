"""Scores passages with transformers' model code, exactly and with the operator's rounding."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from infersan.reference import network
from infersan.reference.files import weight_files
from infersan.reference.head import Head
from infersan.reference.passes import Pass, Reduce, observe
from infersan.reference.quantized import Weights
from infersan.reference.rounding import Rounding
from infersan.reference.settings import Choices, NotCoveredError, Passage, Run, Scores
from infersan.reference.sources import Sources
from infersan.reference.stream import Feed, Stream
from infersan.reference.tensors import Tensors

__all__ = ["Run", "Scores", "score"]


def score(
    folder: Path,
    passages: Sequence[Passage],
    choices: Choices,
    *,
    device: str = "cpu",
    reduce: Reduce | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Scores]:
    """Reads the checkpoint once. `progress` gets the stages done and their number."""
    for passage in passages:
        if not 0 <= passage.start <= len(passage.tokens) - 2:
            raise ValueError(f"{len(passage.tokens)} tokens have no position {passage.start}")
    if not passages:
        return []
    with torch.no_grad():
        return _score(
            Path(folder), passages, choices, device, reduce, progress or (lambda *_: None)
        )


def _score(
    folder: Path,
    passages: Sequence[Passage],
    choices: Choices,
    device: str,
    reduce: Reduce | None,
    progress: Callable[[int, int], None],
) -> list[Scores]:
    config = network.configure(folder, choices)
    weights = Weights(Tensors(weight_files(folder), device), config)
    rounding = Rounding(network.chosen_dtype(config, choices.dtype))
    models = [network.build(config, dtype, device) for dtype in (torch.float32, rounding.dtype)]
    stages = len(network.layers(models[0])) + 1
    stream = Stream(Sources(models[0], weights), lambda layer: progress(layer, stages))
    Feed(models[0], stream, None, device), Feed(models[1], stream, rounding, device)
    runs = [[Pass(model, passage, device, reduce) for passage in passages] for model in models]
    passes = [one for run in runs for one in run]
    hooks = [
        hook
        for model in models
        for hook in observe(model, lambda: passes[stream.lockstep.current], reduce is not None)
    ]
    stream.lockstep.run(passes)
    for hook in hooks:
        hook.remove()
    progress(stages - 1, stages)
    heads = [Head(model, run) for model, run in zip(models, runs, strict=True)]
    for part in heads[0].parts():
        stream.release()
        for head in heads:
            head.add(*part)
    stream.release()
    progress(stages, stages)
    results = [_results(run, head, reduce) for run, head in zip(runs, heads, strict=True)]
    return [Scores(*pair) for pair in zip(*results, strict=True)]


def _results(passes: list[Pass], head: Head, reduce: Reduce | None) -> list[Run]:
    logprobs = head.logprobs()
    if not logprobs.isfinite().all():
        raise NotCoveredError("transformers gives logprobs that are not finite for this checkpoint")
    states: list[Any] = [one.output.last_hidden_state[0].float() for one in passes]
    parts = logprobs.split([len(state) for state in states])
    return [
        Run(part.numpy(), reduce(state) if reduce else None, one.modules)
        for one, part, state in zip(passes, parts, states, strict=True)
    ]
