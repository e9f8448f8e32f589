"""The shortcuts that a worker's readers take while the same rows only decode."""

import random

import numpy as np
import pytest

from infersan.instrument.vllm.worker.positions import Positions
from infersan.instrument.vllm.worker.sampling import Columns

SLOTS = 8


def batches(draw, steps=400):
    """Mostly the last step's slots again."""
    slots = [0]
    for _ in range(steps):
        if draw.random() < 0.3:
            slots = draw.sample(range(SLOTS), draw.randint(1, 4))
        yield [*slots]


@pytest.mark.parametrize("first_draft", [0, 200, 400])
def test_positions_are_the_devices_whatever_the_host_believes(first_draft):
    draw, positions = random.Random(first_draft), Positions(SLOTS)
    least, most = [0] * SLOTS, [0] * SLOTS
    for step, slots in enumerate(batches(draw)):
        if draw.random() < 0.2:
            slot = draw.randrange(SLOTS)
            least[slot] = most[slot] = draw.randrange(100)
            positions.set(slot, least[slot])
        counts = [draw.randint(1, 5) for _ in slots]
        drafts = None
        if step >= first_draft and draw.random() < 0.5:
            drafts = np.array([draw.randrange(count) for count in counts], np.int32)
        host = [draw.randrange(200) for _ in slots]

        starts = positions.advance(slots, counts, drafts, host)

        assert starts == [min(max(h, least[s]), most[s]) for h, s in zip(host, slots, strict=True)]
        for row, slot in enumerate(slots):
            least[slot] += counts[row] - (0 if drafts is None else drafts[row])
            most[slot] += counts[row]


def test_a_changed_slot_is_told_before_it_runs_and_an_unchanged_one_never():
    draw = random.Random(0)
    arrays = {"top_k": np.zeros(SLOTS, np.int32), "seed": np.zeros(SLOTS, np.int64)}
    columns, untold, told = Columns(arrays), set(), 0
    for slots in batches(draw):
        if draw.random() < 0.4:
            slot = draw.randrange(SLOTS)
            draw.choice([*arrays.values()])[slot] += 1
            untold.add(slot)

        changed = set(columns.changed(slots))

        assert untold.intersection(slots) <= changed <= untold
        untold -= changed
        told += len(changed)
    assert told > 100
