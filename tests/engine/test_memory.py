"""What is in no request's table: the cache's memory, the weights, and the blocks of a load."""

import pytest

from lab.faults import scheduler
from lab.scenarios import grouped_store, memory
from lab.trial import trial


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_cache_that_is_discarded_under_its_readers_is_named(mode, runner):
    run = trial(memory.lost_cache, mode, runner.env)
    tokens, right = run.value["tokens"], run.value["oracle"]
    victims = [name for name in right if "victim" in name]
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [
        ("kv.written", [name]) for name in victims
    ]
    assert [name for name in right if tokens[name] != right[name]] == victims * (mode == "1")


def test_a_hit_from_before_a_change_of_weights_is_a_hazard_by_any_route(runner):
    run = trial(memory.changed_weights, "contain", runner.env)
    assert set(run.value.values()) == {64}
    assert [(v["invariant"], v["severity"], v["requests"]) for v in run.violations] == [
        ("kv.identity", "hazard", [name]) for name in run.value if "victim" in name
    ]


@pytest.mark.parametrize(("faulty", "mode"), [(False, "strict"), (True, "1"), (True, "contain")])
def test_a_block_that_is_one_groups_hit_and_anothers_load_is_named(faulty, mode):
    def scenario():
        if faulty:
            scheduler.block_in_two_groups()
        return grouped_store.load_after_hit()

    # A replay's spare blocks would go ahead of the one that the scenario puts first in line.
    run = trial(scenario, mode, {"INFERSAN_AUDIT": "0"})
    assert (run.value.tokens == run.value.oracle) == (mode != "1")
    found = [(v["invariant"], v["requests"]) for v in run.violations]
    assert found == [("kv.written", ["victim"])] * faulty
    assert faulty or run.value.cached_tokens == grouped_store.HIT + grouped_store.LOADED
