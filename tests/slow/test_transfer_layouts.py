"""Transfers over real NIXL: faults in each mode, and healthy traffic in each layout."""

import dataclasses
import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from infersan.catalog import TRANSFER_RULES
from lab import models
from lab.engines import disaggregated, driver
from lab.engines.disaggregated import NIXL, Options
from lab.engines.versions import VLLM, runners
from lab.scenarios import nixl_transfers as scenarios
from lab.scenarios.nixl_transfers import FAULTS

OFF = {"INFERSAN": "0"}
DEEP = {"INFERSAN": "1", "INFERSAN_DEEP": "1"}
CONTAIN = {"INFERSAN": "contain"}
HYBRID = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}  # NIXL takes no other
BY_TOKEN = {"LAB_FAULT": "lab.kernels.layout:by_token,lab.faults.transfers:install"}
TP2 = Options(args=["--tensor-parallel-size=2"])
PUSH = Options(connector={"kv_connector": "NixlPushConnector"})
UNCHECKED = {"kv_connector_extra_config": {"enforce_handshake_compat": False}}
NGRAM = next(runner for runner in runners() if runner.has_ngram)


def rules(violations):
    return {violation["invariant"] for violation in violations}


def assert_healthy(pair, scenario=scenarios.healthy):
    outcomes, violations = pair.watch(scenario)
    assert violations == []
    assert [outcome.name for outcome in outcomes if not outcome.is_right] == []


class TestUnguarded:
    @pytest.fixture(scope="class")
    def pair(self, tmp_path_factory):
        with disaggregated.pair(tmp_path_factory.mktemp("off"), env=OFF) as started:
            yield started

    @pytest.mark.parametrize("name", FAULTS)
    def test_a_fault_gives_a_wrong_answer_with_status_200(self, pair, name):
        outcome = FAULTS[name].run(pair)
        assert outcome.is_wrong if FAULTS[name].changes_tokens else outcome.is_right

    def test_a_race_that_was_won_leaves_no_sign(self, pair):
        assert scenarios.struck_by("won_race", pair).is_right

    def test_a_dead_link_hangs(self, pair):
        assert scenarios.dead_link(pair, patience=10) is None


class TestReporting:
    @pytest.fixture(scope="class")
    def pair(self, tmp_path_factory):
        env = {**DEEP, "INFERSAN_STALL_SECONDS": "8"}
        with disaggregated.pair(tmp_path_factory.mktemp("report"), env=env) as started:
            yield started

    @pytest.mark.parametrize("name", FAULTS)
    def test_the_wrong_tokens_leave_and_are_counted(self, pair, name):
        outcome, violations = pair.watch(FAULTS[name].run)
        assert outcome.is_wrong if FAULTS[name].changes_tokens else outcome.is_right
        own = next(v for v in violations if f"cmpl-{outcome.name}-0" in v["requests"])
        assert (own["invariant"], own["action"]) == (FAULTS[name].rule, "reported")
        assert own["tokens_escaped"] > 0

    def test_a_failure_that_the_engine_handles_is_no_violation(self, pair):
        outcome, violations = pair.watch(partial(scenarios.struck_by, "broken_link"))
        assert (outcome.reply.status, violations) == (500, [])

    def test_a_dead_link_is_reported_and_still_hangs(self, pair):
        reply, (violation,) = pair.watch(partial(scenarios.dead_link, patience=15))
        assert reply is None
        assert (violation["invariant"], violation["action"]) == ("step.progress", "reported")


LAYOUTS = {
    "default": {},
    "tp2-tp2": {"prefill": TP2, "decode": TP2},
    "tp1-tp2": {"decode": TP2},
    "tp2-tp1": {"prefill": TP2},
    "blocks32-blocks64": {"env": BY_TOKEN, "decode": Options(args=["--block-size=64"])},
    "sliding": {"kind": "sliding"},
    "mixed": {"kind": "mixed"},
    "hybrid": {"kind": "hybrid", "env": HYBRID},
    "sync": {"args": ["--no-async-scheduling"]},
    "uncached": {"args": ["--no-enable-prefix-caching"]},
    "ngram": {
        "env": NGRAM.env,
        "args": [f"--speculative-config={json.dumps(driver.ngram(3))}"]
        + ["--no-async-scheduling"] * (NGRAM.name == "v1"),
    },
    "push": {"prefill": PUSH, "decode": PUSH},
    **{runner.name: {"env": runner.env} for runner in runners()[1:]},
}


GEOMETRY = "transfer.geometry"
BY_POSITION = dict.fromkeys(["reversed_blocks", "wrong_end", "misoffered"], GEOMETRY)
BY_LAYER = {"swapped_layers": GEOMETRY, "swapped_unseen": "transfer.content"}
MISPLACED = {
    "tp1-tp2": BY_POSITION | BY_LAYER,
    "tp2-tp1": BY_POSITION | BY_LAYER,
    "blocks32-blocks64": {
        **dict.fromkeys(["reversed_blocks", "misoffered", "swapped_layers"], GEOMETRY),
        "last_left_out": "transfer.outcome",
    },
    "sliding": {"reversed_blocks": GEOMETRY, "shifted_blocks": GEOMETRY},
    "mixed": {"wrong_group": GEOMETRY, "wrong_end": GEOMETRY},
    "hybrid": {"wrong_group": GEOMETRY},
}


def own(fault):
    return partial(scenarios.struck_by, fault)


@pytest.mark.parametrize("name", LAYOUTS)
def test_healthy_traffic_is_silent_and_misplaced_loads_are_named(tmp_path, name):
    if name == "blocks32-blocks64" and VLLM == (0, 30):
        pytest.skip("stock vLLM 0.30 damages these loads; see test_block_sizes.py")
    layout = LAYOUTS[name]
    options = {
        **layout,
        "env": {**DEEP, **layout.get("env", {})},
        "args": ["--max-num-batched-tokens=96", *layout.get("args", ())],
    }
    with disaggregated.pair(tmp_path, **options) as pair:
        assert_healthy(pair)
        checks = pair.consumer.report()["checks"]
        assert min(checks["transfer.order"], checks["transfer.identity"]) > 0
        gaps = pair.consumer.report()["not_covered"]
        assert ("transfer.geometry" in rules(gaps)) == (name == "push")
        for fault, rule in MISPLACED.get(name, {}).items():
            outcome, violations = pair.watch(FAULTS[fault].run if fault in FAULTS else own(fault))
            assert (outcome.is_wrong, rules(violations)) == (True, {rule}), fault


@pytest.mark.parametrize("policy", [{}, *[{"load_policy": "range_aware"}] * (VLLM >= (0, 36))])
def test_nixl_beside_another_connector_is_silent(tmp_path, policy):
    def both(role):
        storage = {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / role)},
        }
        extra = {"connectors": [{**NIXL, "kv_role": role}, storage], **policy}
        return Options(
            connector={"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}
        )

    sides = {"prefill": both("kv_producer"), "decode": both("kv_consumer")}
    with disaggregated.pair(tmp_path, env=DEEP, **sides) as pair:
        assert_healthy(pair)
        assert rules(pair.watch(scenarios.mispaired)[1]) == {"transfer.identity"}


def test_a_broken_hook_on_nixl_lists_every_rule_that_rests_on_it(tmp_path):
    broken = Options(env={"LAB_FAULT": "lab.faults.transfers:broken_hook"})
    with disaggregated.pair(tmp_path, env=CONTAIN, decode=broken) as pair:
        assert scenarios.plain(pair, "first").is_right and scenarios.plain(pair, "next").is_right
        report = pair.consumer.report()
    assert (report["internal_errors"], report["violations"]) == (1, [])
    lost = rules(gap for gap in report["not_covered"] if "switched off" in gap["reason"])
    assert lost == set(TRANSFER_RULES) - {"transfer.identity"}


def test_transfers_in_both_directions_are_silent(tmp_path):
    extra = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
    side = Options(connector={"kv_connector_extra_config": extra})
    with disaggregated.pair(tmp_path, env=DEEP, prefill=side, decode=side) as pair:
        assert_healthy(pair, scenarios.conversation)
        assert pair.producer.report()["checks"]["transfer.identity"] > 0


def test_preempted_loads_are_silent(tmp_path):
    small = Options(args=["--num-gpu-blocks-override=17"])
    with disaggregated.pair(tmp_path, env=DEEP, decode=small) as pair:
        assert_healthy(pair, scenarios.crowded)
        assert pair.consumer.metric("vllm:num_preemptions_total") > 0


def test_the_engine_may_recompute_a_failed_load(tmp_path):
    decode = Options(connector={"kv_load_failure_policy": "recompute"})
    with disaggregated.pair(tmp_path, env=DEEP, decode=decode) as pair:
        assert_healthy(pair, lambda pair: [scenarios.struck_by("broken_link", pair)])


def test_only_the_prefill_server_runs_infersan(tmp_path):
    with disaggregated.pair(tmp_path, env=OFF, prefill=Options(env=DEEP)) as pair:
        assert_healthy(pair)


def test_only_the_decode_server_runs_infersan(tmp_path):
    with disaggregated.pair(tmp_path, env=OFF, decode=Options(env=CONTAIN)) as pair:
        assert_healthy(pair)
        assert "transfer.identity" in rules(pair.consumer.report()["not_covered"])
        outcome, violations = pair.watch(FAULTS["dropped_layer"].run)
        assert (outcome.is_right, rules(violations)) == (True, {"transfer.outcome"})


def assert_harms_unless_contained(folder, scenario, rule, env=None, **options):
    """Returns the violations that were found under `contain`."""
    with disaggregated.pair(folder / "off", env={**OFF, **(env or {})}, **options) as pair:
        assert scenario(pair).is_wrong
    with disaggregated.pair(folder / "on", env={**CONTAIN, **(env or {})}, **options) as pair:
        outcome, violations = pair.watch(scenario)
    assert (outcome.is_right, rules(violations)) == (True, {rule})
    return violations


def test_one_rank_reports_twice(tmp_path):
    scenario = partial(scenarios.struck_by, "double_report")
    (violation,) = assert_harms_unless_contained(tmp_path, scenario, "transfer.order", decode=TP2)
    assert violation["ranks"] == [1]


def test_zeroing_that_follows_a_load(tmp_path):
    scenario = partial(scenarios.struck_by, "zeroed_late")
    assert_harms_unless_contained(tmp_path, scenario, "transfer.order", HYBRID, kind="hybrid")


def test_servers_with_different_weights(tmp_path):
    other = shutil.copytree(models.tiny("llama"), tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    changed = {name: -value if "_proj" in name else value for name, value in weights.items()}
    save_file(changed, other / "model.safetensors", {"format": "pt"})
    assert_harms_unless_contained(
        tmp_path,
        partial(scenarios.plain, name="weights"),
        "transfer.identity",
        prefill=Options(model=str(other)),
        decode=Options(connector=UNCHECKED),
    )


def test_servers_with_different_dtypes_of_one_size(tmp_path):
    def scenario(pair):
        """The oracle computes in float32, so the decode server's own answer is the right one."""
        outcome = scenarios.plain(pair, "dtype")
        own = pair.consumer.complete("own", outcome.question, scenarios.TOKENS, cache_salt="own")
        return dataclasses.replace(outcome, expected=own.tokens)

    assert_harms_unless_contained(
        tmp_path,
        scenario,
        "transfer.geometry",
        prefill=Options(args=["--dtype=bfloat16"]),
        decode=Options(args=["--dtype=float16"], connector=UNCHECKED),
    )


def test_zeroing_that_races_a_load(tmp_path):
    """A CPU runs both in order, so the tokens are right."""
    with disaggregated.pair(tmp_path, "hybrid", env={**DEEP, **HYBRID}) as pair:
        outcome, violations = pair.watch(partial(scenarios.struck_by, "zeroed_destination"))
    assert (outcome.is_right, rules(violations)) == (True, {"transfer.order"})


def test_a_load_into_blocks_that_a_step_still_writes(tmp_path):
    """A CPU ends the step before it starts the load, so the tokens are right."""
    small = Options(args=["--num-gpu-blocks-override=20"])
    with disaggregated.pair(tmp_path, env=DEEP, decode=small) as pair:
        outcome, violations = pair.watch(scenarios.undeferred_free)
    assert (outcome.is_right, rules(violations)) == (True, {"transfer.lease"})


def test_a_window_that_starts_on_a_block_boundary(tmp_path):
    """Stock vLLM loads the window of the first new token, then recomputes the token before it."""
    length = models.WINDOW - 1 + 3 * 32
    scenario = partial(scenarios.plain, name=f"w{length}", length=length)
    (violation,) = assert_harms_unless_contained(tmp_path, scenario, "kv.written", kind="sliding")
    assert violation["fix"] == "remote-window"


def test_only_a_prompt_whose_window_would_fall_short_is_not_loaded(tmp_path):
    boundary = models.WINDOW - 1 + 3 * 32
    env = {"INFERSAN": "1", "INFERSAN_FIXES": "remote-window"}
    with disaggregated.pair(tmp_path, "sliding", env=env) as pair:
        for length in (boundary - 1, boundary, boundary + 1):
            scenario = partial(scenarios.plain, name=f"w{length}", length=length)
            outcome, violations = pair.watch(scenario)
            assert (outcome.is_right, violations) == (True, [])
        loaded = pair.consumer.metric("vllm:external_prefix_cache_hits_total")
        assert loaded == (boundary - 1) + (boundary + 1)


def test_parameters_with_too_few_blocks(tmp_path):
    """Stock vLLM 0.30 stops on these, and 0.35 answers wrongly."""
    scenario = partial(scenarios.mispaired, other_length=40)
    with disaggregated.pair(tmp_path / "off", env=OFF) as pair:
        assert not scenario(pair).is_right
    with disaggregated.pair(tmp_path / "on", env=CONTAIN) as pair:
        outcome, violations = pair.watch(scenario)
    assert (outcome.is_right, rules(violations)) == (True, {"transfer.identity"})
