"""Work for the real engine core, with the null model in place of the workers, cut into slices."""

import itertools
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from lab.standin import Engine, NullModel, Setup

_TOKENS = range(32_000)
_OUTPUT = 1024  # tokens decoded before a batch is replaced, so that contexts stay near their size


class Slice(NamedTuple):
    """Microseconds a step, on each clock."""

    wall: float
    cpu: float


def _now() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _since(start: tuple[float, float], steps: int) -> Slice:
    return Slice(*(1e6 * (end - begin) / steps for begin, end in zip(start, _now(), strict=True)))


def decode(setup: Setup, batch: int, context: int) -> Iterator[Slice]:
    """Steps in which `batch` requests decode. Their admission is not timed."""
    engine, draw, names = _start(setup)
    # Whole blocks, so that every slice pays its share of allocation and hashing.
    steps = setup.groups[0].block_size * max(1, 8 // batch)
    while True:
        requests = [next(names) for _ in range(batch)]
        for request in requests:
            # Uneven lengths spread the block boundaries over the steps.
            prompt = draw.choices(_TOKENS, k=context + draw.randrange(steps))
            engine.add(engine.request(request, prompt, setup.max_length - len(prompt)))
        while len(engine.step()) < batch:
            pass
        for _ in range(_OUTPUT // (steps * (1 + setup.drafts // 2))):
            start = _now()
            for _ in range(steps):
                outputs = engine.step()
            timed = _since(start, steps)
            if len(outputs) != batch:
                raise RuntimeError(f"only {len(outputs)} of {batch} requests were decoding")
            yield timed
        engine.core.abort_requests(requests)


def admit(setup: Setup, prompts: int, length: int, shared: int) -> Iterator[Slice]:
    """Takes `prompts` requests from arrival to their first token, and then releases them."""
    engine, draw, names = _start(setup)
    prefix = draw.choices(_TOKENS, k=shared)
    while True:
        requests = [
            engine.request(next(names), prefix + draw.choices(_TOKENS, k=length - shared), 1)
            for _ in range(prompts)
        ]
        steps, start = 0, _now()
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step()
            steps += 1
        yield _since(start, steps)


def churn(setup: Setup, batch: int) -> Iterator[None]:
    """Endless steps of short requests that finish or are aborted, and are replaced."""
    engine, draw, names = _start(setup)
    prefixes = [draw.choices(_TOKENS, k=64) for _ in range(8)]
    live: list[str] = []
    while True:
        while len(live) < batch:
            live.append(next(names))
            prompt = draw.choice(prefixes) + draw.choices(_TOKENS, k=draw.randint(1, 64))
            engine.add(engine.request(live[-1], prompt, draw.randint(1, 64)))
        for output in engine.step():
            if output.finished:
                live.remove(output.request_id)
        if live and draw.random() < 0.01:
            engine.core.abort_requests([live.pop(0)])
        yield


def _start(setup: Setup) -> tuple[Engine, random.Random, Iterator[str]]:
    names = (f"chatcmpl-{number:032x}" for number in itertools.count())
    return Engine(setup, NullModel(setup)), random.Random(0), names
