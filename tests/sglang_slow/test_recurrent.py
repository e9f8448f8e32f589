"""Checkpoints of recurrent state, on a hybrid model whose kernels the lab supplies."""

import pytest

from lab.models import prompt
from lab.sglang import recurrent
from lab.sglang.server import serve

INSTALL = f"{recurrent.__name__}:install"
LAZY = "--mamba-radix-cache-strategy=extra_buffer_lazy"


@pytest.mark.parametrize("flags", [(), ("--disable-overlap-schedule",), (LAZY,)])
def test_rows_that_pass_a_checkpoint_or_end_near_one_are_silent(tmp_path, flags):
    env = {"INFERSAN": "contain", "LAB_FAULT": INSTALL}
    prompts = {f"row-{length}": prompt(length, length) for length in range(50, 62)}
    with serve(tmp_path, *recurrent.FLAGS, *flags, kind="hybrid", env=env) as server:
        replies = server.together(prompts, 10)
        turn = prompts["row-61"] + replies["row-61"].tokens[:4]
        again = server.generate("again", turn, 4)
        report = server.report()
    assert (again.tokens, again.cached) == (server.right(turn, 4), recurrent.INTERVAL)
    assert (report["violations"], report["errors"]) == ([], [])


def test_a_state_that_is_saved_in_another_slot_is_caught_in_that_step(tmp_path):
    env = {"INFERSAN": "1", "LAB_FAULT": f"{INSTALL},{recurrent.__name__}:whole_track_buffer"}
    with serve(tmp_path, *recurrent.FLAGS, kind="hybrid", env=env) as server:
        server.generate("short", prompt(0, 10), 10)
        server.generate("long", prompt(1, 60), 10)
        (found,) = server.report()["violations"]
    assert (found["invariant"], found["requests"]) == ("device.slots", ["long"])
    assert found["expected"] == "a copy of the state after 64 tokens"
