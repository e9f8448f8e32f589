"""The physical model's arithmetic, and its right answers, computed with no cache to get wrong.

A layer stores one integer for each position and group. Attention is the sum of the integers in
reach. The first layer stores a hash of the token and its position, the second a hash of what the
first one read, and the sampled token is a hash of what the second one read.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence

from lab.standin.setup import Setup

LAYERS = 2
VOCABULARY = 1000


def mix(*values: int) -> int:
    """Python hashes a tuple of integers alike in every process."""
    return hash(values)


def continuation(setup: Setup, prompt: Sequence[int]) -> Iterator[int]:
    """The endless greedy output for a prompt."""
    groups = setup.attention
    tokens = list(prompt)
    totals = [{index: [0] for index in groups} for _ in range(LAYERS)]
    for position in itertools.count():
        state = mix(tokens[position], position)
        for layer in totals:
            read = []
            for index, group in groups.items():
                total = layer[index]
                total.append(total[-1] + mix(state, index))
                read.append(total[-1] - total[group.first_read(position)])
            state = mix(*read)
        if position == len(tokens) - 1:
            tokens.append(state % VOCABULARY)
            yield tokens[-1]


def answer(
    setup: Setup, prompt: Sequence[int], max_tokens: int, stop: Collection[int] = ()
) -> list[int]:
    output = []
    for token in itertools.islice(continuation(setup, prompt), max_tokens):
        output.append(token)
        if token in stop:
            break
    return output
