"""weights.content on a rank's sums."""

from array import array

import pytest

from infersan.events.weights import Sum, Summed
from infersan.invariants.shadow.weights import WeightLedger
from infersan.invariants.weights.content import WeightsContent

SOUND, ONE_BIT, OTHER, ANOTHER = (5, 9, 5, 9), (5, 13, 9, 9), (7, 2, 1, 8), (1, 1, 0, 2)
BLANK, WILD = (0, 0, 0, 0), (3, 3, 3, 4)


class Rank:
    """Has the tensors a and b."""

    def __init__(self, unwritten=()):
        self.ledger, self.step, self.chances, self.loads = WeightLedger(3), 0, 0, 0
        self.version, self.is_shared = 0, False
        self.first = self.turn(unwritten=unwritten, a=SOUND, b=SOUND)

    def turn(self, unwritten=(), **folds):
        sums = [
            Sum(
                name,
                0,
                64,
                hash(its),
                array("Q", its).tobytes(),
                512 * (its == BLANK),
                its == WILD,
                self.version,
            )
            for name, its in folds.items()
        ]
        summed = Summed(
            self.step, sums, 2, self.chances, self.loads, self.is_shared, dict(unwritten)
        )
        facts = self.ledger.read(summed)
        self.step += 10
        return [finding for fact in facts for finding in WeightsContent(int).check(fact)]


@pytest.mark.parametrize(("now", "actual"), [(ONE_BIT, "one bit"), (OTHER, "checksum")])
def test_a_change_without_a_chance_is_named_once(now, actual):
    rank = Rank()
    assert rank.first == rank.turn(a=SOUND, b=SOUND) == []
    (finding,) = rank.turn(a=SOUND, b=now)
    assert (finding.message, finding.ranks) == ('"b" changed on rank 3 without an update', [3])
    assert actual in finding.actual
    assert finding.details == ['bytes 0-63 of "b": last seen sound before step 10']
    assert rank.turn(a=SOUND, b=ANOTHER) == []
    assert rank.ledger.damaged


@pytest.mark.parametrize(
    ("state", "verdicts"),
    [
        ({}, ["corruption"] * 4),
        ({"is_shared": True}, ["doubt", "corruption", "corruption", "corruption"]),
        ({"chances": 1}, ["doubt", "corruption", "hazard", "corruption"]),
        ({"version": 1}, [""] * 4),
        ({"loads": 1}, [""] * 4),
    ],
    ids=str,
)
def test_the_verdict_follows_from_who_could_write_and_what_was_left(state, verdicts):
    for now, verdict in zip((OTHER, ONE_BIT, BLANK, WILD), verdicts, strict=True):
        rank = Rank()
        vars(rank).update(state)
        found = [finding.severity for finding in rank.turn(a=SOUND, b=now)]
        assert "".join(found + ["doubt"] * rank.ledger.has_doubt) == verdict
        assert bool(rank.ledger.damaged) == (verdict == "corruption")


def test_one_bit_waits_for_tensors_that_a_trainer_has_changed_since_their_turn():
    rank = Rank()
    rank.is_shared = True
    assert rank.turn(a=SOUND) == rank.turn(b=ONE_BIT) == rank.turn(a=OTHER) == []


def test_a_change_after_a_chance_is_an_update_and_the_next_is_not():
    rank = Rank()
    rank.chances += 1
    assert rank.turn(a=OTHER) == rank.turn(b=OTHER) == []
    assert rank.turn(a=SOUND)


@pytest.mark.parametrize("first", ["a", "b"])
@pytest.mark.parametrize(("b", "loads", "fires"), [(SOUND, 0, 1), (OTHER, 0, 0), (SOUND, 1, 0)])
def test_one_bit_is_an_update_only_with_other_changes_or_a_load(first, b, loads, fires):
    rank, now = Rank(), {"a": ONE_BIT, "b": b}
    rank.chances, rank.loads = 1, loads
    assert rank.turn(**{first: now.pop(first)}) == []
    assert len(rank.turn(**now)) == len(rank.ledger.damaged) == fires


@pytest.mark.parametrize(
    ("now", "chances", "stays"),
    [(SOUND, 0, 0), (ANOTHER, 1, 0), (OTHER, 1, 1), (WILD, 1, 1), (BLANK, 1, 1)],
)
def test_damage_lasts_until_the_bytes_are_back_or_rewritten(now, chances, stays):
    rank = Rank()
    assert rank.turn(a=OTHER)
    rank.chances = chances
    assert rank.turn(a=now) == []
    assert len(rank.ledger.damaged) == stays


def test_a_tensor_that_was_never_written_is_damaged_until_it_is_loaded():
    rank = Rank(unwritten={"b": True})
    assert [finding.message for finding in rank.first] == ['no load has written "b" on rank 3']
    rank.chances = rank.loads = 1
    rank.turn(a=OTHER, b=SOUND)
    assert rank.ledger.damaged
    rank.chances = rank.loads = 2
    rank.turn(a=OTHER, b=OTHER)
    assert not rank.ledger.damaged


def test_an_unwritten_tensor_that_may_be_unused_is_only_a_hazard():
    rank = Rank(unwritten={"b": False})
    assert [finding.severity for finding in rank.first] == ["hazard"]
    assert not rank.ledger.damaged
