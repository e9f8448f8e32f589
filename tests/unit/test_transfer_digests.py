"""The checksums that an SGLang prefill rank puts in its metadata."""

from types import SimpleNamespace

import numpy as np
import pytest

from infersan.instrument.sglang.transfer import digests


def digest(by_part):
    return digests.of(b"same", 50, np.array(by_part, np.uint32))


def padding():
    """And the arrays that it writes."""
    shapes = {"output_ids": 16, "output_token_logprobs_idx": 16, "bootstrap_room": 8}
    arrays = {name: np.zeros((3, width), f"u{64 // width}") for name, width in shapes.items()}
    tensors = {name: SimpleNamespace(numpy=lambda a=array: a) for name, array in arrays.items()}
    return digests.Padding(SimpleNamespace(**tensors)), [*arrays.values()]


@pytest.mark.parametrize(
    ("count", "change", "named"),
    [
        (2, 1, ["1"]),
        (61, 1 << 16, ["1"]),
        (156, 1 << 24, ["1"]),
        (156, 1, ["some layer"]),
        (200, 1 << 24, ["1", "157"]),
    ],
)
def test_a_changed_part_always_shows_and_is_named_as_room_allows(count, change, named):
    names, sent = [*map(str, range(count))], [n << 25 & 0xFFFFFFFF for n in range(count)]
    assert digests.differences(digest(sent), digest(sent), names) == []
    arrived = [sent[0], sent[1] + change, *sent[2:]]
    assert digests.differences(digest(arrived), digest(sent), names) == named


def test_a_digest_survives_the_trip_and_leaves_the_engine_s_words_alone():
    rows, arrays = padding()
    rows.write(1, 77, digest([5, 6]))
    assert rows.read(1, 77) == digest([5, 6])
    assert not any(array[:, 0].any() or array[::2].any() for array in arrays)


@pytest.mark.parametrize("torn", range(3))
def test_a_row_that_is_empty_torn_erased_or_another_room_s_has_no_digest(torn):
    rows, arrays = padding()
    assert rows.read(0, 77) is None
    for row in range(3):
        rows.write(row, 77, digest([row + 1] * 39))
    assert rows.read(0, 78) is None
    arrays[torn][0] = arrays[torn][1]
    assert rows.read(0, 77) is None
    rows.erase(2)
    assert rows.read(2, 77) is None
