"""Scores passages with transformers' model code, exactly and with the operator's rounding."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from infersan.reference import attention, differences, network
from infersan.reference.adapters import Adapter
from infersan.reference.feed import Feed
from infersan.reference.files import weight_files
from infersan.reference.head import Head
from infersan.reference.passes import Pass, Reduce, observe
from infersan.reference.quantized import Weights
from infersan.reference.rounding import Rounding
from infersan.reference.settings import Choices, NotCoveredError, Passage, Run, Scores
from infersan.reference.sources import Sources
from infersan.reference.stream import Stream
from infersan.reference.tensors import Tensors

__all__ = ["Run", "Scores", "score"]


@torch.no_grad()  # type: ignore[untyped-decorator]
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
    config = network.configure(folder, choices)
    longest = max(len(passage.tokens) for passage in passages)
    differences.check(config, longest)
    weights = Weights(Tensors(weight_files(folder), device), config)
    rounding = Rounding(choices, config, weights)
    exact, rounded = (network.build(config, one, device) for one in (torch.float32, rounding.dtype))
    stages = len(network.layers(exact)) + 1
    report = progress or (lambda *_: None)
    differences.check_class(exact)
    _check_tokens(exact, passages)
    attention.check(exact, rounding, longest)
    sources = Sources(exact, weights)
    folders = {passage.adapter for passage in passages if passage.adapter}
    adapters = {name: Adapter(Path(name), exact, sources, device) for name in folders}

    stream = Stream(sources, lambda layer: report(layer, stages))
    count = len(passages)
    passes = [Pass(model, one, device, reduce) for model in (exact, rounded) for one in passages]

    def current() -> Pass:
        return passes[stream.lockstep.current]

    hooks = []
    for model, its in ((exact, None), (rounded, rounding)):
        Feed(model, stream, its, lambda: adapters.get(current().passage.adapter), device)
        hooks += observe(model, current, reduce is not None)
    try:
        with attention.in_blocks(lambda: rounding if stream.lockstep.current >= count else None):
            stream.lockstep.run(passes)
        for hook in hooks:
            hook.remove()
        report(stages - 1, stages)
        heads = Head(exact, passes[:count]), Head(rounded, passes[count:])
        for part in heads[0].parts():
            stream.release()
            for head in heads:
                head.add(*part)
    finally:
        stream.release()
    report(stages, stages)
    runs = _results(passes[:count], heads[0], reduce), _results(passes[count:], heads[1], reduce)
    return [Scores(*pair) for pair in zip(*runs, strict=True)]


def _check_tokens(model: Any, passages: Sequence[Passage]) -> None:
    if model.get_output_embeddings() is None:
        raise NotCoveredError(f"{type(model).__name__} has no head over its vocabulary")
    read, written = (
        len(model.get_input_embeddings().weight),
        len(model.get_output_embeddings().weight),
    )
    for passage in passages:
        tokens = passage.tokens
        if min(tokens) < 0 or max(tokens) >= read or max(tokens[passage.start + 1 :]) >= written:
            raise NotCoveredError(
                f"a token lies outside the checkpoint's vocabulary of {written}, "
                "so this may be another model's checkpoint"
            )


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
