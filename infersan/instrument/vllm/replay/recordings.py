"""Keeps, on the device and with no sync, what a watched request's tokens were sampled from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import torch

from infersan.events import RequestId
from infersan.events.replay import Readings
from infersan.instrument.replay.orders import MOST_AUDITS, RECORDED_TOKENS, Recording
from infersan.reference.projections import project


class _Step(NamedTuple):
    """One request's lines of a step's logits: one, and one more for each draft."""

    hidden: Any
    logprobs: Any
    tokens: Any
    length: Any  # of the request, with all of those
    sampled: Any  # how many of them gave a token
    path: str


@dataclass
class _Tape:
    steps: list[_Step] = field(default_factory=list)
    seconds: float = 0.0


def logprobs(logits: Any, tokens: Any) -> Any:
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None].long())[:, 0]


class Recordings:
    def __init__(self) -> None:
        self.running: dict[RequestId, _Tape] = {}
        self._tapes: dict[int, _Tape] = {}  # by audit

    def follow(self, watch: Mapping[RequestId, int], finished: Collection[RequestId]) -> None:
        for request in finished:
            self.running.pop(request, None)
        for request, audit in watch.items():
            self.running[request] = self._tapes[audit] = _Tape()
        while len(self._tapes) > 2 * MOST_AUDITS:  # of audits that were dropped
            self._stop(next(iter(self._tapes)))

    def record(self, batch: Any, picked: Any, logits: Any, result: Any, path: str) -> None:
        """`batch` is the V2 runner's, and `result` what its `sample` returned."""
        for request, tape in [*self.running.items()]:
            if request not in batch.req_ids:
                continue
            began, row = perf_counter(), batch.req_ids.index(request)
            end = batch.num_computed_tokens_np[row] + batch.num_scheduled_tokens[row]
            if batch.is_prefilling_np[row] and end < batch.prefill_len_np[row]:
                continue
            first, last = batch.cu_num_logits_np[row : row + 2].tolist()
            # Behind a rejected draft there may be anything.
            tokens = result[0].sampled_token_ids[row, : last - first].clamp(0, logits.shape[1] - 1)
            served = picked[first:last].clone(), logprobs(logits[first:last], tokens), tokens
            tape.steps.append(
                _Step(*served, batch.seq_lens[row].clone(), result[1][row].clone(), path)
            )
            if len(tape.steps) >= RECORDED_TOKENS:
                del self.running[request]
            tape.seconds += 2 * (perf_counter() - began)  # the device may take as long again

    def collect(self, audit: int, tokens: list[int]) -> Recording | None:
        """Waits for the device. `tokens` are those that the request was given in the end: a step's
        may have been discarded, and its positions run again."""
        if not (tape := self._stop(audit)) or not (steps := tape.steps):
            return None
        hidden, scores, chosen = (torch.cat([step[n] for step in steps]) for n in range(3))
        lengths, sampled = (torch.stack([step[n] for step in steps]).tolist() for n in (3, 4))
        served, lines, line = chosen.tolist(), {}, 0
        for step, length, count in zip(steps, lengths, sampled, strict=True):
            for offset in range(count):
                position = length - len(step.tokens) + offset
                if tokens[position + 1 : position + 2] == [served[line + offset]]:
                    lines[position] = line + offset, step.path
            line += len(step.tokens)
        if not lines:
            return Recording(None, [], tape.seconds)
        start, kept = min(lines), list[tuple[int, str]]()
        while start + len(kept) in lines and len(kept) < RECORDED_TOKENS:
            kept.append(lines[start + len(kept)])
        rows = [line for line, _ in kept]
        readings = Readings(start, project(hidden[rows]).cpu().numpy(), scores[rows].cpu().numpy())
        return Recording(readings, [path for _, path in kept], tape.seconds)

    def _stop(self, audit: int) -> _Tape | None:
        tape = self._tapes.pop(audit, None)
        self.running = {request: its for request, its in self.running.items() if its is not tape}
        return tape
