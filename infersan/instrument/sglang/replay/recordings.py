"""Keeps, on the device and with no sync, what a watched request's tokens were sampled from.

SGLang's graphs end with the logits, so these stand for the last hidden state.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from infersan.events.replay import Readings
from infersan.instrument.replay.orders import RECORDED_TOKENS, Recording
from infersan.reference.projections import project

_COLUMNS = 1024
_MASKED = -1e4


def columns(logits: Any) -> Any:
    """An even sample of the vocabulary."""
    return logits[:, :: max(1, logits.shape[1] // _COLUMNS)].clone()


def projections(sample: Any) -> Any:
    """Of `columns`. Waits for the device."""
    return project(sample.masked_fill(sample < _MASKED, 0)).cpu().numpy()


@dataclass
class _Step:
    """One request's lines of a step's logits: one, and one more for each draft."""

    iteration: int
    path: str
    sample: Any
    logprobs: Any  # of the whole vocabulary, and once it is `narrowed` of each of `gave`
    drafts: Any  # the lines' tokens and positions, if there are several
    position: int = 0  # of the first line
    gave: list[int] | None = None  # once SGLang has read its result
    narrowed: bool = False

    def narrow(self) -> None:
        if self.gave and not self.narrowed:
            chosen = [self.logprobs[:, token] for token in self.gave]
            self.logprobs, self.narrowed = torch.stack(chosen, dim=1), True

    def lines(self, tokens: list[int]) -> Iterator[tuple[int, int]]:
        """Each place in `gave` with the line that it came from. In a tree of drafts that is the
        one with the accepted token at that depth, unless two branches have it there."""
        assert self.gave
        if self.drafts is None:
            yield from [(0, 0)] * (len(self.gave) == 1)
            return
        fed, positions = self.drafts.tolist()
        nodes = [(each - positions[0], token) for each, token in zip(positions, fed, strict=True)]
        for depth in range(len(self.gave)):
            if nodes.count(node := (depth, tokens[self.position + depth])) != 1:
                return
            yield depth, nodes.index(node)


@dataclass
class Tape:
    request: Any
    tokens: Any  # its own copy: SGLang rewrites those of a request that it aborts
    prompt_end: int
    steps: list[_Step] = field(default_factory=list)
    gained: int = 0
    seconds: float = 0.0
    is_over: bool = False

    @classmethod
    def of(cls, req: Any) -> "Tape":
        return cls(req, req.origin_input_ids + req.output_ids, len(req.origin_input_ids))

    def record(self, iteration: int, path: str, logits: Any, drafts: Any) -> None:
        """On the forward stream, which is the only one that ever reads these tensors."""
        began = perf_counter()
        for step in self.steps[-3:]:
            step.narrow()
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        self.steps.append(_Step(iteration, path, columns(logits), logprobs, drafts))
        self.seconds += 2 * (perf_counter() - began)  # the device may take as long again

    def follow(self, iteration: int, vocabulary: int) -> None:
        """Once SGLang has read that step's result."""
        req, known = self.request, len(self.tokens) - self.prompt_end
        gave = [*req.output_ids[known:]]
        is_sound = len(req.origin_input_ids) == self.prompt_end and len(req.output_ids) >= known
        if not (is_sound and all(0 <= token < vocabulary for token in gave)):
            self.is_over = True
            return
        own = [step for step in self.steps if step.iteration == iteration]
        self.steps = [step for step in self.steps if step.gave or step.iteration > iteration]
        if gave and len(own) == 1:  # some drafters run the model a second time
            own[0].position, own[0].gave = len(self.tokens) - 1, gave
            self.steps = sorted([*self.steps, *own], key=lambda step: step.iteration)
        self.tokens.extend(gave)
        self.gained += len(gave)
        self.is_over = self.gained >= RECORDED_TOKENS

    def collect(self, tokens: list[int]) -> Recording:
        """The longest run of consecutive positions. Waits for the device."""
        runs: list[list[tuple[int, _Step, int, int]]] = []
        for step in self.steps:
            step.narrow()
            for depth, line in step.lines(tokens) if step.gave else ():
                if not runs or runs[-1][-1][0] + 1 != step.position + depth:
                    runs.append([])
                runs[-1].append((step.position + depth, step, line, depth))
        if not (run := max(runs, key=len, default=[])[:RECORDED_TOKENS]):
            return Recording(None, [], self.seconds)
        sample = torch.stack([step.sample[line].float() for _, step, line, _ in run])
        scores = torch.stack([step.logprobs[line, depth] for _, step, line, depth in run])
        readings = Readings(run[0][0], projections(sample), scores.cpu().numpy())
        return Recording(readings, [step.path for _, step, _, _ in run], self.seconds)
