"""The journal of collectives and its rules, on short sequences of calls with no process group."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest

from infersan.checker import world
from infersan.events import calls
from infersan.events.collectives import (
    Backlog,
    Group,
    Membership,
    Pose,
    Posted,
    RankView,
    Standstill,
    Survey,
)
from infersan.invariants.collective.sequence import CollectiveSequence
from infersan.invariants.collective.stall import LONGEST_EXCUSE, CollectiveStall
from infersan.invariants.stage.sizes import StageSizes
from infersan.trace import journal

TP, DP = Group("tp:0", (0, 1)), Group("dp:0", (1, 2))
REDUCE = calls.signature("all_reduce", (5, 64), "torch.bfloat16")
GATHER = calls.signature("all_gather", (1, 128), "torch.bfloat16")
STEP = [REDUCE] * 4 + [GATHER]


class Rank:
    def __init__(self):
        self.journal = journal.Journal(memoryview(bytearray(2 * journal.SMALLEST)))
        self.lanes, self.life, self.pose = {}, "running", Pose("host")
        self.quiet = 0.0

    def lane(self, group):
        if group not in self.lanes:
            self.lanes[group] = self.journal.lane("w", 0, group, lockstep=group == TP)
        return self.lanes[group]

    def run(self, signatures, step=1, group=TP, phase="decode"):
        self.journal.context.set(step, 5, 0, phase)
        self.pose.step = step
        for signature in signatures:
            self.lane(group).record(signature)
        return self

    def view(self):
        trails = {
            group: journal.trail(self.journal.read, lane.listing, 1024)
            for group, lane in self.lanes.items()
        }
        return RankView(self.life, self.pose, trails, quiet=self.quiet)


def views(*ranks):
    return {number: rank.view() for number, rank in enumerate(ranks)}


def survey(rule, *ranks, groups=(TP,)):
    return rule.check(Survey("w", views(*ranks), groups))


def standstill(*ranks, waited=10.0):
    look = Standstill("w", views(*ranks), 0, waited, 10.0, False)
    return CollectiveStall(lambda _: None).on_standstill(look)


@pytest.fixture
def rule():
    return CollectiveSequence(lambda _: None)


def test_a_lane_keeps_its_newest_calls_across_wraps():
    rank = Rank().run(STEP * 2000)
    kept = list(journal.records(rank.journal.read))
    assert [each.sequence for each in kept] == list(range(10001 - len(kept), 10001))
    assert len(kept) == 4095
    assert (kept[-1].op, kept[-1].shape, kept[-1].dtype) == ("all_gather", [1, 128], "bfloat16")


@pytest.mark.parametrize("captured", [STEP[:4], [REDUCE, REDUCE, GATHER, REDUCE]])
def test_a_graph_replay_stands_for_the_calls_that_it_captured(rule, captured):
    eager, graphed = Rank(), Rank()
    replay = graphed.lane(TP).replayer([code for code, _ in captured])
    for step in (1, 2, 3):
        eager.run(STEP, step)
        graphed.run([], step)
        replay()
        graphed.run([GATHER], step)
    assert bool(survey(rule, eager, graphed)) == (captured != STEP[:4])


@pytest.mark.parametrize(
    "faulty",
    [
        STEP[1:],
        [REDUCE, *STEP],
        [REDUCE, calls.signature("all_reduce", (4, 64), "torch.bfloat16")],
        [calls.signature("all_reduce", (5, 64), "torch.float16")],
    ],
    ids=["skipped", "extra", "rows", "dtype"],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_of_two_ranks_the_one_that_breaks_the_pattern_is_named(rule, faulty, culprit):
    ranks = [Rank().run(STEP, 1).run(STEP, 2) for _ in range(2)]
    assert survey(rule, *ranks) == []
    ranks[culprit].run(faulty, 3)
    ranks[1 - culprit].run(STEP, 3)
    (finding,) = survey(rule, *ranks)
    assert (finding.ranks, finding.step) == ([culprit], 3)


def test_ranks_that_agree_again_are_silent_until_they_part_again(rule):
    odd = calls.signature("all_reduce", (64, 5), "torch.bfloat16")
    one, other, seen = Rank(), Rank(), []
    for step, first in enumerate([REDUCE, odd, REDUCE, odd, odd], 1):
        one.run(STEP, step)
        other.run([first, *STEP[1:]], step)
        seen.append([finding.repeats for finding in survey(rule, one, other)])
    assert seen == [[], [False], [], [False], [True]]


def test_a_call_that_meets_one_of_another_step_is_a_divergence(rule):
    one, other = Rank().run([REDUCE] * 2, 1), Rank().run([REDUCE], 1).run([REDUCE], 2)
    (finding,) = survey(rule, one, other)
    assert finding.ranks == [1]


def test_uneven_sizes_that_differ_are_stage_sizes_and_not_the_sequence(rule):
    ranks = [Rank().run([calls.signature("all_gatherv", (9, 8), "float32", n)]) for n in (1, 2)]
    assert survey(rule, *ranks) == []
    (finding,) = survey(StageSizes(lambda _: None), *ranks)
    assert "declare different sizes" in finding.message


class TestStages:
    """Rank 0 slices 617 rows from each of two senders."""

    LINKS = tuple(Group(f"wire {sender} to 0", (0, sender), "stage") for sender in (1, 2))

    def setup_method(self):
        self.rule, self.ranks = StageSizes(lambda _: None), [Rank(), Rank(), Rank()]
        for link in self.LINKS:
            self.ranks[0].run([calls.signature("sliced", (617,))] * 3, group=link)

    def send(self, sender, *rows):
        sent = [calls.signature("sent", (each, 64), "float32") for each in rows]
        self.ranks[sender].run(sent, group=self.LINKS[sender - 1])

    def news(self):
        findings = survey(self.rule, *self.ranks, groups=self.LINKS)
        return {each.identifier: each.actual for each in findings if not each.repeats}

    def test_senders_that_are_seen_together_share_a_finding(self):
        self.send(1, 802)
        self.send(2, 433)
        both = "rank 1 sent 802 rows, 617 sliced; rank 2 sent 433 rows, 617 sliced"
        assert [*self.news().values()] == [both]

    @pytest.mark.parametrize("late", [[433], [617, 433], [617, 617, 433]])
    def test_a_sender_whose_journal_is_behind_is_still_named(self, late):
        self.send(1, 802)
        told = self.news()
        self.send(1, 802, 802)
        self.send(2, *late)
        assert [*(told | self.news()).values()] == [
            "rank 1 sent 802 rows, 617 sliced",
            "rank 2 sent 433 rows, 617 sliced",
        ]

    def test_a_sender_that_goes_wrong_later_in_the_same_survey_is_named_too(self):
        self.send(1, 802, 802)
        self.send(2, 617, 433)
        assert "rank 2 sent 433 rows, 617 sliced" in self.news().values()


class TestAPeerThatHasNotAnswered:
    """Without rank 1, nothing would tell which of ranks 0 and 2 has left the sequence."""

    ALL = Group("world", (0, 1, 2))

    @pytest.fixture(autouse=True)
    def asked(self, monkeypatch):
        clock = SimpleNamespace(monotonic=partial(next, itertools.count(0, 0.5)))
        monkeypatch.setattr(world, "time", clock)
        self.world = world.World(Rank().journal.read, self.membership())
        self.world.hear(self.membership(2))

    def membership(self, *answered):
        news = {rank: Posted(1, "running", Pose(), []) for rank in answered}
        return Membership("w", 0, 3, False, False, [1, 2], news)

    def test_is_awaited_until_it_does(self):
        assert not self.world.is_ready(self.ALL, may_wait=True)
        self.world.hear(self.membership(1))
        assert self.world.is_ready(self.ALL, may_wait=True)

    def test_is_not_awaited_for_ever_or_after_a_failure(self):
        assert self.world.is_ready(self.ALL, may_wait=False)
        for _ in range(3):
            self.world.hear(self.membership())
        assert self.world.is_ready(self.ALL, may_wait=True)


def test_the_blame_follows_a_chain_of_waits_to_its_end():
    first = Rank().run(STEP)
    middle = Rank().run(STEP[:2]).run([GATHER], group=DP)
    assert standstill(first, middle, Rank(), waited=9.0) == []
    (finding,) = standstill(first, middle, Rank())
    assert finding.ranks == [2] and "dp:0" in finding.message and "slow" in finding.message


def test_ranks_that_wait_for_each_other_in_two_groups_are_both_named():
    host = Group("tp:0 (host)", (0, 1))
    (finding,) = standstill(Rank().run([REDUCE]), Rank().run([GATHER], group=host))
    assert finding.ranks == [0, 1] and "another group" in finding.message


@pytest.mark.parametrize(
    ("life", "excuse", "waited", "fires"),
    [
        ("running", "compiling", 100, False),
        ("running", "compiling", LONGEST_EXCUSE, True),
        ("stopping", "", 100, False),
        ("retired", "", 100, False),
        ("dead", "", 0.5, True),
        ("frozen", "", 10, True),
        ("frozen", "compiling", 10, False),
        ("frozen", "compiling", 100, True),
    ],
)
def test_what_excuses_a_rank_that_has_not_come(life, excuse, waited, fires):
    late = Rank().run(STEP[:2])
    late.life, late.pose.excuse = life, excuse
    late.quiet = waited / 5
    assert bool(standstill(Rank().run(STEP), late, waited=waited)) == fires


@pytest.mark.parametrize(
    ("life", "quiet", "waited", "fires"),
    [
        ("dead", 0, 10, True),
        ("dead", 0, 5, False),
        ("frozen", 10, 10, True),
        ("silent", 10, 10, True),
        ("frozen", 2, 10, False),  # a thread may hold Python's lock for a moment
        ("exited", 10, 10, False),
        ("running", 0, 10, False),
    ],
)
def test_a_rank_that_is_lost_after_its_last_call_is_named(life, quiet, waited, fires):
    idle, lost = Rank().run(STEP), Rank().run(STEP)
    idle.pose.busy, lost.life, lost.quiet = False, life, quiet
    assert [each.ranks for each in standstill(idle, lost, waited=waited)] == [[1]] * fires


@pytest.mark.parametrize(("phase", "excuse"), [("setup", ""), ("decode", "compiling")])
def test_a_rank_that_nobody_waits_for_may_be_quiet_while_it_starts_or_compiles(phase, excuse):
    idle, quiet = (Rank().run(STEP, phase=phase) for _ in range(2))
    idle.pose.busy, quiet.life, quiet.quiet, quiet.pose.excuse = False, "frozen", 10, excuse
    assert standstill(idle, quiet) == []


@pytest.mark.parametrize(
    ("phase", "root", "fires"),
    [("", 1, False), ("", 0, True), ("decode", 1, True), ("setup", 0, False)],
)
def test_waiting_for_a_broadcast_outside_a_step_is_being_idle(phase, root, fires):
    waiting = Rank().run([calls.signature("broadcast", (1,), "int64", root)], phase=phase)
    assert bool(standstill(waiting, Rank())) == fires


class TestOnAGpu:
    """Each rank has queued two steps: ten calls, of which the last five are of step 2."""

    def rank(self, reached, step=2, queued=STEP):
        rank = Rank().run(STEP, 1).run(queued, 2)
        behind = [(TP, reached)] * (reached < rank.lane(TP).count)
        rank.pose.busy, rank.pose.backlog = False, Backlog(behind, step)
        return rank

    @pytest.mark.parametrize("culprit", [0, 1])
    def test_a_device_that_is_short_of_a_queued_call_is_named(self, culprit):
        ranks = [self.rank(7 if number == culprit else 8) for number in range(2)]
        assert standstill(*ranks, waited=9.0) == []
        (finding,) = standstill(*ranks)
        assert finding.ranks == [culprit] and "its device has stopped" in finding.message
        assert finding.message.startswith(f"rank {1 - culprit} waiting in collective 8 of tp:0")

    def test_a_frozen_host_is_named_though_it_has_queued_every_call(self):
        frozen = self.rank(6)
        frozen.life = "frozen"
        (finding,) = standstill(self.rank(8), frozen)
        assert finding.ranks == [1] and "frozen" in finding.message
        assert "collective 8 of tp:0" in finding.message

    def test_a_late_host_is_told_from_a_late_device(self):
        late = self.rank(7, None, STEP[:2])
        late.pose.busy = True
        (finding,) = standstill(self.rank(8), late)
        assert finding.ranks == [1] and "slow" in finding.message

    @pytest.mark.parametrize("reached", [(9, 9), (8, 9)])
    def test_a_rank_that_skipped_is_named_wherever_the_mismatch_leaves_the_devices(self, reached):
        ranks = [Rank().run(STEP, 1).run(STEP, 2).run(its, 3) for its in (STEP, STEP[1:])]
        for rank, number in zip(ranks, reached, strict=True):
            rank.pose.busy, rank.pose.backlog = False, Backlog([(TP, number + 5)], 3)
        (finding,) = standstill(*ranks)
        assert finding.ranks == [1] and "skipped" in finding.message

    def test_devices_in_the_same_call_blame_nobody(self):
        (finding,) = standstill(self.rank(8), self.rank(8))
        assert finding.ranks == [] and "every rank has entered it" in finding.message

    def test_idle_devices_are_no_stall(self):
        assert standstill(self.rank(10, None), self.rank(10, None)) == []

    def test_a_wait_of_the_stuck_ranks_thread_does_not_shift_the_blame(self):
        """Under data parallelism it goes on to the next step's meeting on the hosts."""
        stuck = self.rank(7).run([REDUCE], 3, Group("dp:0 (host)", (0, 1)))
        stuck.pose.inside = stuck.pose.busy = True
        (finding,) = standstill(self.rank(8), stuck)
        assert finding.ranks == [1] and "its device has stopped" in finding.message

    @pytest.mark.parametrize(
        ("backlog", "is_busy", "word"),
        [(Backlog([], None), True, "slow"), (Backlog([], 2), False, "stopped in step 2")],
    )
    def test_steps_tell_who_is_late_for_a_collective_that_is_not_seen(self, backlog, is_busy, word):
        late = self.rank(10)
        late.pose.busy, late.pose.backlog = is_busy, backlog
        (finding,) = standstill(self.rank(10, step=3), late)
        assert (finding.ranks, finding.step) == ([1], 3) and word in finding.message

    def test_a_rank_that_has_not_begun_the_step_is_late_and_not_the_one_that_has(self):
        begun = self.rank(10, step=3)
        begun.pose.step = 3
        (finding,) = standstill(begun, self.rank(10, None))
        assert finding.ranks == [1] and "slow" in finding.message

    def test_a_graph_that_marks_its_own_calls_is_marked_from_its_start(self):
        rank, marks = Rank().run(STEP), []
        lane = rank.lane(TP)
        lane.mark = marks.append
        lane.replayer([1, 2, 3])()
        lane.mark_in_graph = print
        lane.replayer([1, 2, 3])()
        assert (marks, lane.count) == ([8, 8], 11)
