"""`kv.content` on short event sequences, in legitimate and broken pairs."""

import pytest

from infersan.events import Finding
from infersan.events.content import Mismatch, Reader
from infersan.events.reports import RankReport
from infersan.settings import Mode
from infersan.trace.reader import read
from tests.unit.test_ledger import TEXT, Engine

OTHER = [token + 50 for token in TEXT]


def report(step, flaw, *readers, block=1, rank=0):
    """A reader is a name, the step that admitted it, and its first suspect position."""
    rows = [Reader(name, name, at, {block: start}, 8, 9, True) for name, at, start in readers]
    return RankReport(rank, mismatches=[Mismatch(step, flaw, {block: ["layer"]}, rows)])


def violations(engine):
    engine.monitor.flush()
    return read(engine.folder)[0].violations


@pytest.mark.parametrize(
    ("before", "tokens", "flaw", "is_found"),
    [
        (TEXT, OTHER, "unchanged", True),
        (TEXT, TEXT, "unchanged", False),
        (TEXT, [*TEXT[:4], *OTHER[4:]], "unchanged", False),
        ([-7] * 9, TEXT, "unchanged", False),
        (TEXT[:2], [*TEXT[:2], *OTHER[2:]], "unchanged", False),
        (TEXT, TEXT, "blank", True),
        (TEXT, [0] * 9, "blank", False),
    ],
    ids=["other", "same", "same-in-the-block", "embeddings", "same-so-far", "zeros", "padding"],
)
def test_a_block_that_its_step_left_as_it_was(tmp_path, before, tokens, flaw, is_found):
    engine = Engine(tmp_path)
    engine.prefill(tokens=before)
    engine.send(("b", tokens, 0, [1, 2, 3]), finished=["a"], freed=[1, 2, 3], granted=[1, 2, 3])
    engine.back(report(2, flaw, ("b", 2, 0)), b=[10])
    assert engine.found == [("kv.content", ["b"])] * is_found


@pytest.mark.parametrize("has_loads", [False, True])
def test_a_change_to_a_block_that_a_load_may_have_reached_first_is_excused(tmp_path, has_loads):
    engine = Engine(tmp_path, has_loads=has_loads)
    engine.prefill()
    engine.send(finished=["a"], freed=[1, 2, 3], granted=[1])
    engine.back(report(1, "changed", ("a", 1, 8)))
    assert engine.found == [("kv.content", ["a"])] * (not has_loads)


def test_who_was_sent_a_suspect_token_fails_and_who_was_not_is_recomputed(tmp_path):
    engine = Engine(tmp_path, mode=Mode.CONTAIN)
    engine.prefill()
    engine.send(run=[("a", 9, 1, None)])
    engine.back(a=[11])
    engine.send(("b", TEXT, 8, [1, 2, 4]), run=[("a", 10, 1, None)], granted=[4])
    engine.back(report(2, "changed", ("a", 1, 9)), a=[12], b=[10])
    assert (engine.actions.failed, engine.actions.recomputed) == (["a"], ["b"])
    assert engine.actions.evicted == {1, 3, 4}  # block 2 was computed before the damage
    assert [(v.requests, v.escaped) for v in violations(engine)] == [(["a", "b"], 1)]


def test_two_ranks_make_one_violation_which_later_hits_join(tmp_path):
    engine = Engine(tmp_path)
    engine.prefill()
    engine.send(finished=["a"], freed=[1, 2, 3])
    engine.back(report(2, "changed"), report(2, "changed", rank=1))
    engine.send(("b", TEXT, 8, [1, 2, 4]), granted=[4])
    engine.back(report(3, "changed", ("b", 3, 8), rank=2), b=[10])
    (violation,) = violations(engine)
    assert (violation.requests, violation.ranks, violation.tokens_escaped) == (["b"], [0, 1], 1)


def test_a_reader_that_the_ledger_has_forgotten_is_still_named(tmp_path):
    engine = Engine(tmp_path)
    engine.prefill()
    engine.replica.reported([report(1, "changed", ("gone", 1, 8))])
    assert [(v.requests, v.escaped) for v in violations(engine)] == [(["gone"], 1)]


def test_what_another_rule_has_explained_is_no_new_violation(tmp_path):
    engine = Engine(tmp_path)
    engine.prefill()
    engine.send(run=[("a", 9, 1, None)])
    seen = report(2, "changed", ("a", 1, 9))
    seen.findings = [Finding("step.inputs", ["a"], "a stray write", "", "", spoiled=[1])]
    engine.back(seen, a=[11])
    assert engine.found == [("step.inputs", ["a"])]
