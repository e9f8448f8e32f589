"""Two `vllm serve` processes over real NIXL, under INFERSAN=contain.

tests/slow/test_transfer_layouts.py shows what these faults do to an unguarded server.
"""

import re
from functools import partial

import pytest

from infersan.records import Transfer
from infersan.trace.reader import read
from lab.engines import disaggregated
from lab.engines.disaggregated import eventually
from lab.engines.versions import VLLM
from lab.scenarios import nixl_transfers as scenarios
from lab.scenarios.nixl_transfers import FAULTS, TOKENS

STALL_SECONDS = 8
BY_CONTENT = ("damaged_layer", "swapped_unseen")
FREED = ("freed_source", "freed_destination")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    env = {"INFERSAN": "contain", "INFERSAN_STALL_SECONDS": str(STALL_SECONDS)}
    folder = tmp_path_factory.mktemp("pair")
    with disaggregated.pair(folder, env=env, args=["--max-num-batched-tokens=96"]) as started:
        yield started


def not_covered(side):
    return {gap["invariant"] for gap in side.report()["not_covered"]}


def test_healthy_traffic_is_checked_and_silent(pair):
    outcomes, violations = pair.watch(scenarios.healthy)
    assert violations == []
    assert [outcome.name for outcome in outcomes if not outcome.is_right] == []
    checks = pair.consumer.report()["checks"]
    for rule in "order", "outcome", "identity", "lease", "geometry":
        assert checks[f"transfer.{rule}"] >= len(outcomes) // 2, rule
    assert [rule for rule in not_covered(pair.consumer) if rule.startswith("transfer.")] == []


def test_a_slow_load_is_traced_in_order_and_silent(pair):
    outcome, violations = pair.watch(partial(scenarios.struck_by, "slow_link"))
    assert (outcome.is_right, violations) == (True, [])
    (run,) = read(pair.consumer.folder / "trace")
    events = [r for r in run.records() if isinstance(r, Transfer) and "slow_link" in r.request]
    assert [event.event for event in events] == ["issued", "landed", "credited", "read"]
    issued, landed = events[:2]
    # Four blocks of 32 tokens, in two layers of two heads, whose keys and values are 32 floats.
    assert (len(issued.blocks), landed.bytes) == (4, 4 * 32 * 2 * 2 * 2 * 32 * 4)
    assert landed.buffers == 2
    assert issued.peer


def test_an_abort_during_a_load_is_silent(pair):
    def scenario(pair):
        scenarios.abort_in_flight(pair, "held_link")
        during = scenarios.plain(pair, "during")
        pair.consumer.open_link("held_link")
        assert eventually(lambda: pair.consumer.struck("late_read", "held_link"))
        return during.is_right, scenarios.plain(pair, "after").is_right

    assert pair.watch(scenario) == ((True, True), [])


@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {*BY_CONTENT, *FREED}))
def test_a_bad_transfer_is_recomputed(pair, name):
    outcome, (contained,) = pair.watch(FAULTS[name].run)
    assert outcome.is_right
    assert contained["invariant"] == FAULTS[name].rule
    assert contained["requests"] == [f"cmpl-{outcome.name}-0"]
    assert (contained["severity"], contained["action"]) == ("corruption", "recomputed")
    assert contained["tokens_escaped"] == 0
    # Without a transfer, so that anything bad that was left in the prefix cache is used.
    again = pair.consumer.complete("again", outcome.question, len(outcome.expected))
    assert again.tokens == outcome.expected


@pytest.mark.parametrize("name", FREED)
def test_blocks_that_are_freed_during_a_transfer_harm_nobody(pair, name):
    outcome, (violation,) = pair.watch(FAULTS[name].run)
    assert outcome.is_right
    assert (violation["invariant"], violation["requests"]) == ("transfer.lease", [f"cmpl-{name}-0"])


def test_a_race_that_was_won_is_a_hazard(pair):
    outcome, (violation,) = pair.watch(partial(scenarios.struck_by, "won_race"))
    assert outcome.is_right
    assert violation["invariant"] == "transfer.order"
    assert (violation["severity"], violation["action"]) == ("hazard", "reported")


@pytest.mark.parametrize("carrier", [None, "", "not base64 \u2603", "AAAA", 7, {"a": []}, "cut"])
def test_a_missing_or_garbled_carrier_leaves_serving_alone(pair, carrier):
    def scenario(pair):
        question = scenarios.question_for(f"carrier {carrier}", 40)
        params = pair.prefill("carrier", question)
        real = params.pop("infersan")
        if carrier is not None:
            params["infersan"] = real[: len(real) // 2] if carrier == "cut" else carrier
        got = pair.decode("carrier", question, params, TOKENS)
        return scenarios.judged(pair, "carrier", question, got).is_right

    assert pair.watch(scenario) == (True, [])
    assert "transfer.identity" in not_covered(pair.consumer)


def test_a_transfer_that_never_ends_fails_its_request(pair):
    reply, (violation,) = pair.watch(partial(scenarios.dead_link, patience=60))
    assert reply.status == 500
    assert (violation["invariant"], violation["action"]) == ("step.progress", "failed")
    assert violation["requests"] == ["cmpl-dead_link-0"]
    text = f"{violation['message']} {violation['actual']}"
    assert "127.0.0.1" in text
    assert float(re.search(r"([\d.]+) s\b", text)[1]) >= STALL_SECONDS
    assert scenarios.plain(pair, "afterwards").is_right


@pytest.mark.long
def test_with_the_gpus_kernel_every_layer_is_checked_by_default(tmp_path):
    """Where vLLM can restore a checkpoint, the workers also have the new agent that that gives."""
    parts = ["install", "gpu_checksums", *["restored_agent"] * (VLLM >= (0, 36))]
    faults = ",".join(f"lab.faults.transfers:{part}" for part in parts)
    env = {"INFERSAN": "contain", "LAB_FAULT": faults}
    with disaggregated.pair(tmp_path, env=env) as pair:
        assert scenarios.plain(pair, "intact").is_right
        assert pair.consumer.report()["checks"]["transfer.content"] == 1
        for name in BY_CONTENT:
            outcome, (violation,) = pair.watch(FAULTS[name].run)
            assert outcome.is_right
            found = violation["invariant"], violation["action"], violation["requests"]
            assert found == ("transfer.content", "recomputed", [f"cmpl-{name}-0"])
        assert len(pair.violations()) == len(BY_CONTENT)
    assert "holds what was sent for" in violation["details"][0]
