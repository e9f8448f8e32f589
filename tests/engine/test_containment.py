"""What containment costs when a fault strikes a prefix that many requests share."""

import functools

import pytest

from infersan.events import Finding
from lab import faults
from lab.faults import scheduler
from lab.scenarios import crowds
from lab.scenarios.crowds import Crowd
from lab.standin.setup import Group
from lab.trial import trial

SIZE, PREFIX, TOKENS = 24, 512, 32
CLEAN = PREFIX + SIZE * (8 + TOKENS - 1)  # the tokens that a run without a fault computes
small = functools.partial(Crowd, SIZE, PREFIX, TOKENS, physical=True, token_budget=256)


def contained(scenario):
    run = trial(scenario, "contain")
    assert not any(violation["tokens_escaped"] for violation in run.violations)
    return run.value, [violation["action"] for violation in run.violations]


def test_a_block_that_was_only_freed_costs_nothing_however_often():
    def scenario():
        crowd = small()
        tally = crowd.serve(dict.fromkeys([4, 8, 12], crowds.freed))
        return tally, crowd.pool.reset_prefix_cache()  # which is refused if a count is too high

    (tally, is_empty), actions = contained(scenario)
    assert (tally.computed, tally.failed, tally.wrong, is_empty) == (CLEAN, 0, 0, True)
    assert actions == ["repaired"] * 3


def test_a_repaired_block_is_never_handed_out():
    def scenario():
        crowd = small(blocks=200)

        def flood(crowd):
            for n in range(16):  # together they go through the whole free list
                crowd.engine.add(crowd.engine.request(f"other-{n}", [n + 1] * 240, 1))

        return crowd.serve({2: crowds.freed, 3: flood})

    assert trial(scenario, "report").value.wrong > 0
    tally, actions = contained(scenario)
    assert (tally.failed, tally.wrong, actions) == (0, 0, ["repaired"])


@pytest.mark.parametrize("connector", [False, True], ids=["alone", "connector"])
@pytest.mark.parametrize(
    "fault", [crowds.overwritten, crowds.not_finite], ids=["overwritten", "nan"]
)
def test_a_spoiled_prefix_is_recomputed_once_for_each_fault(fault, connector):
    def scenario():
        if connector:
            crowds.with_store()
        return small().serve({4: fault, 18: fault})

    tally, actions = contained(scenario)
    assert (tally.failed, tally.wrong, actions) == (0, 0, ["recomputed"] * 2)
    assert CLEAN < tally.computed < 3 * CLEAN


def test_without_containment_an_overwritten_prefix_gives_wrong_tokens():
    assert trial(lambda: small().serve({4: crowds.overwritten}), "report").value.wrong > SIZE // 2


@pytest.mark.parametrize(
    "groups",
    [
        (Group("sliding", span=128),),
        (Group(), Group("sliding", span=64)),
        (Group(), Group("mamba")),
    ],
    ids=["sliding", "mixed", "hybrid"],
)
def test_other_models_recompute_a_prefix_no_more_often_than_they_first_did(groups):
    def scenario():
        serve = lambda strikes: small(groups=groups).serve(strikes)  # noqa: E731
        return serve({}), serve({4: crowds.freed, 8: crowds.overwritten, 20: crowds.not_finite})

    (clean, tally), actions = contained(scenario)
    assert (tally.failed, tally.wrong) == (0, 0)
    assert actions == ["repaired", "recomputed", "recomputed"]
    assert tally.computed < 3.5 * clean.computed


def test_a_wrong_hit_that_many_share_costs_one_computation_of_each_true_prefix():
    def scenario():
        scheduler.colliding_hashes()
        crowd = small(token_budget=8192)
        for n, prompt in enumerate(crowd.prompts.values()):
            prompt[1] = n % 3  # three prefixes with the same hashes
        return crowd.serve(), faults.fired["colliding_hashes"]

    (tally, fired), actions = contained(scenario)
    assert (fired > 0, tally.failed, tally.wrong, set(actions)) == (True, 0, 0, {"recomputed"})
    assert tally.computed < 2 * (CLEAN + 2 * PREFIX)


def test_long_requests_survive_many_faults_that_go_away():
    def scenario():
        crowd = Crowd(8, 256, 120, physical=True)
        return crowd.serve(dict.fromkeys(range(4, 112, 12), crowds.not_finite))

    tally, actions = contained(scenario)
    assert (tally.failed, tally.wrong, actions) == (0, 0, ["recomputed"] * 9)


def test_a_fault_that_lets_a_request_creep_on_ends_it_in_bounded_work():
    def scenario():
        crowd = Crowd(1, 256, 400, prefix_caching=False)
        return crowd.serve(dict.fromkeys(range(6, 400, 6), crowds.not_finite))

    tally, actions = contained(scenario)
    assert (tally.failed, actions[-1]) == (1, "failed")
    assert tally.computed < 20 * (256 + 400)


@pytest.mark.parametrize("size", [SIZE, 4 * SIZE])
def test_a_fault_that_never_goes_away_fails_all_in_work_that_does_not_grow_with_the_batch(size):
    def scenario():
        crowd, before = Crowd(size, PREFIX, TOKENS, token_budget=256), []

        def strike(crowd):
            before.append(crowd.tally.computed)
            crowds.not_finite(crowd, times=10**6)

        tally = crowd.serve({4: strike})
        return tally.failed, tally.computed - before[0]

    (failed, wasted), _ = contained(scenario)
    assert failed == size
    assert wasted < 12 * PREFIX


@pytest.mark.parametrize("culprit", ["r0", "r5"], ids=["writer", "reader"])
def test_a_request_that_keeps_spoiling_a_shared_block_fails_alone(culprit):
    def scenario():
        crowd = small()

        def blames(step):
            if culprit not in step.num_scheduled_tokens or not crowd.scheduler.requests.get(
                culprit
            ):
                return []
            table = crowd.scheduler.kv_cache_manager.get_block_ids(culprit)[0]
            return [Finding("device.slots", [culprit], "", "", "", spoiled=table[2:3], ranks=[0])]

        return crowd.serve({4: lambda crowd: setattr(crowd, "blames", blames)})

    tally, _ = contained(scenario)
    assert (tally.failed, tally.wrong) == (1, 0)
