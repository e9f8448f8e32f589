"""Traffic with random sampling settings, for a server of `lab.sglang.server`."""

import contextlib
import random
from typing import Any

from lab.models import prompt
from lab.sglang.server import Reply, Server, reply


def settings(draw: random.Random, *, grammars: bool = False) -> dict[str, Any]:
    choices: dict[str, list[Any]] = {
        "top_k": [1, 2, 20],
        "top_p": [0.05, 0.5, 0.95],
        "min_p": [0.3, 0.9, 1],
        "frequency_penalty": [-1.5, 0.4, 2],
        "presence_penalty": [-2, 0.7],
        "repetition_penalty": [0.3, 1.3, 2],
        "min_new_tokens": [1, 5, 12],
        "logit_bias": [{str(t): draw.uniform(-4, 4) for t in draw.sample(range(256), 40)}],
        "stop_token_ids": [draw.sample(range(256), 30)],
    }
    chosen = {name: draw.choice(its) for name, its in choices.items() if draw.random() < 0.4}
    if grammars and draw.random() < 0.25:
        chosen.pop("min_new_tokens", None)  # together they may mask all, which ends the server
        chosen["regex"] = draw.choice(["[a-z]{4,30}", "(ab|cd|[0-9])+x"])
    temperature = draw.choice([0, 0, 0.02, 0.7, 1, 3])
    return {"temperature": temperature, "ignore_eos": draw.random() < 0.3, **chosen}


def crowd(server: Server, seed: int, size: int = 16, *, grammars: bool = False) -> list[Reply]:
    draw = random.Random(seed)
    with contextlib.ExitStack() as stack:
        sent = []
        for n in range(size):
            tokens = prompt(draw.randrange(2), draw.choice([0, 40])) + prompt(
                n, draw.randint(4, 70)
            )
            how = {"sampling_params": settings(draw, grammars=grammars)}
            request = server.sent(f"{seed}-{n}-", tokens, draw.choice([12, 30, 60]), **how)
            sent.append(stack.enter_context(request))
        return [*map(reply, sent)]
