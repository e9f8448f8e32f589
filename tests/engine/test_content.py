"""`kv.content` on the real engine. The cases that take longer are in tests/slow."""

from functools import partial

import pytest

from lab.faults import patch
from lab.faults.content import flip_bit, overwrite
from lab.features import assert_silent
from lab.scenarios import content
from lab.trial import trial


def test_one_flipped_bit_is_named_with_its_layer_and_the_tokens_since():
    run = trial(partial(content.while_running, flip_bit), "1")
    (violation,) = run.violations
    assert (violation["invariant"], violation["requests"]) == ("kv.content", ["victim"])
    assert violation["actual"] == 'others in "model.layers.1.self_attn.attn"'
    assert content.ANSWER - 3 <= violation["tokens_escaped"] < content.ANSWER


def test_a_block_damaged_while_idle_is_contained_when_it_is_hit(runner):
    run = trial(partial(content.while_cached, overwrite), "contain", runner.env)
    assert run.value["tokens"] == run.value["oracle"]
    (violation,) = run.violations
    assert (violation["invariant"], violation["requests"]) == ("kv.content", ["victim"])
    assert (violation["action"], violation["tokens_escaped"]) == ("recomputed", 0)


def test_one_layer_that_leaves_a_reused_block_as_it_was_is_named():
    run = trial(partial(content.never_stored, "layers.1.", reused=True), "1")
    (violation,) = run.violations
    assert (violation["invariant"], violation["requests"]) == ("kv.content", ["victim"])
    assert violation["actual"].endswith(
        'other tokens left there in "model.layers.1.self_attn.attn"'
    )
    assert violation["tokens_escaped"] == content.ANSWER


@pytest.mark.by_release
def test_blocks_that_only_the_warm_up_has_written_are_named():
    def scenario():
        @patch("vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model")
        def _(warm_up, worker, args, kwargs):
            for block in range(1, 9):  # as on a GPU
                overwrite(worker, block)
            return warm_up(*args, **kwargs)

        return content.never_stored("")

    (violation,) = trial(scenario, "1").violations
    assert (violation["invariant"], violation["requests"]) == ("kv.content", ["victim"])
    assert violation["message"].startswith("blocks 1, 2")


def test_blocks_that_are_written_with_the_bytes_that_they_held_are_silent():
    assert_silent(trial(content.same_bytes, "strict").report, ("kv.content",))
