"""The bytes of a transfer, with side buffers, in other modes and with other peers."""

import contextlib
import random

import pytest

from lab.models import prompt
from lab.sglang import recurrent, sparse, speculation
from lab.sglang.disaggregated import pair
from lab.sglang.server import TP, WINDOW, reply
from lab.waiting import eventually
from tests.sglang.test_transfer_content import (
    BUSY_DEVICE,
    FAULTS,
    RULE,
    N,
    assert_contained,
    checks,
    serve_right,
)
from tests.sglang_slow.test_collective_layouts import DP_ATTENTION, PP

CONTAIN = {"INFERSAN": "contain"}
CHUNKED, RADIX = "--chunked-prefill-size=64", "--disaggregation-decode-enable-radix-cache"
# Flags, the model, shims, and what the first side buffer and all of them are called.
SIDE_BUFFERS = {
    "sparse indexer": (
        sparse.FLAGS,
        "llama",
        [f"{sparse.__name__}:install"],
        '"index keys of layer 0"',
        '"index keys of layer 0", "index keys of layer 1"',
    ),
    "recurrent state": (
        recurrent.FLAGS,
        "hybrid",
        [f"{recurrent.__name__}:install"],
        *['"recurrent state of layer 0"'] * 2,
    ),
    "sliding window": ((WINDOW,), "mixed", [], *['"layer 0"'] * 2),
    "paged sliding window": ((WINDOW, "--page-size=16"), "mixed", [], *['"layer 0"'] * 2),
}


def assert_silent(servers, lengths=(1, 5, 64, 150, 170), shared=140):
    """First each prompt begins with the one before. Then four compute the same prefix at once."""
    for length in lengths:
        serve_right(servers, {f"healthy-{length}": prompt(0, 200)[:length]})
    together = {f"healthy-together-{i}": prompt(1, shared) + prompt(2 + i, 9 * i) for i in range(4)}
    serve_right(servers, together)
    assert eventually(lambda: checks(servers) == len(lengths) + len(together))
    assert servers.violations() == []


@pytest.mark.parametrize("name", SIDE_BUFFERS)
def test_a_side_buffer_that_is_damaged_or_not_sent_is_named(tmp_path, name):
    flags, kind, shims, first, every = SIDE_BUFFERS[name]
    with pair(tmp_path, *flags, env=CONTAIN, prefill=[CHUNKED], kind=kind, shims=shims) as servers:
        assert_silent(servers)
        assert_contained(servers, "flipped_side_bit", prompt(10, 50), first)
        assert_contained(servers, "unsent_side_buffer", prompt(11, 50), every)
        serve_right(servers, {"later": prompt(12, 50)})
        assert servers.gaps(RULE) == []


@pytest.mark.parametrize("shims", [[], [BUSY_DEVICE]], ids=["idle device", "busy device"])
def test_report_mode_names_each_fault_and_counts_the_tokens_that_left(tmp_path, shims):
    with pair(tmp_path, env={"INFERSAN": "1"}, prefill=[CHUNKED], shims=shims) as servers:
        assert_silent(servers)
        for seed, (fault, where) in enumerate(FAULTS.items(), 10):
            assert len(servers.ask(fault, prompt(seed, 40), N).tokens) == N
            assert eventually(lambda f=fault: final(servers, f))
            (found,) = servers.violations(fault)
            assert (found["invariant"], found["action"]) == (RULE, "reported")
            assert found["message"].endswith(where)
            assert found["tokens_escaped"] == N - 1  # the first is the prefill server's


def final(servers, name):
    return [each for each in servers.violations(name) if each["tokens_escaped"] is not None]


def test_a_damaged_load_stays_out_of_the_decode_server_s_prefix_cache(tmp_path):
    with pair(tmp_path, "--page-size=16", env=CONTAIN, decode=[RADIX]) as servers:
        assert_silent(servers, (64, 64, 150, 170))
        tokens = prompt(10, 40)
        assert_contained(servers, "unsent_layer", tokens, FAULTS["unsent_layer"])
        serve_right(servers, {"retried": tokens})
        assert len(servers.violations()) == 1


def test_refused_loads_give_their_slots_back_at_once(tmp_path):
    never = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "3600"}
    small = "--max-total-tokens=192", "--num-reserved-decode-tokens=8"
    with pair(tmp_path, env=CONTAIN | never, decode=small) as servers:
        for n in range(4):
            assert_contained(servers, f"flipped_bit-{n}", prompt(n, 100), FAULTS["flipped_bit"])
        serve_right(servers, {"later": prompt(5, 100)})
        assert len(servers.violations()) == 4


def test_strict_mode_stops_before_a_damaged_load_is_read(tmp_path):
    with pair(tmp_path, env={"INFERSAN": "strict"}, shims=[BUSY_DEVICE]) as servers:
        serve_right(servers, {"healthy": prompt(0, 40)})
        with servers.sent("flipped_bit", prompt(1, 40), N):
            assert servers.decode.first(RULE)["requests"] == ["flipped_bit"]
            assert eventually(lambda: servers.decode.process.exitcode is not None)


def test_pipeline_stages_are_said_not_to_be_covered(tmp_path):
    with pair(tmp_path, PP, env=CONTAIN) as servers:
        serve_right(servers, {"healthy": prompt(0, 40)})
        assert eventually(lambda: servers.gaps(RULE)) == ["pipeline parallelism"]
        assert (checks(servers), servers.violations()) == (0, [])


def test_each_replica_of_data_parallel_attention_checks_its_own_loads(tmp_path):
    shims = [BUSY_DEVICE, "lab.sglang.faults.collectives:paddable"]
    env = CONTAIN | {"INFERSAN_SKIP": "weights.content"}  # the checkpoint lacks Qwen3's norms
    with pair(tmp_path, TP, *DP_ATTENTION, env=env, shims=shims) as servers:
        for n in range(4):
            assert len(servers.ask(f"healthy-{n}", prompt(n, 40), N).tokens) == N
        assert eventually(lambda: checks(servers) == 4)
        assert servers.violations() == []
        faults = [f"flipped_bit-{n}" for n in range(2)]
        found = [assert_contained(servers, f, prompt(9, 40), FAULTS["flipped_bit"]) for f in faults]
        assert {each["engine"] for each in found} == {0, 1}


LAYOUTS = {
    "no overlap": ("--disable-overlap-schedule", CHUNKED),
    "no prefix cache": ("--disable-radix-cache", CHUNKED),
    "decode allocates last": ("--disaggregation-decode-allocation-policy=prefill_complete",),
    "latent attention": sparse.FLAGS,
}


@pytest.mark.parametrize("name", [*LAYOUTS, "speculation"])
def test_other_layouts_are_silent_and_checked(tmp_path, name):
    flags = LAYOUTS.get(name) or speculation.eagle()
    shims = [BUSY_DEVICE, *[f"{sparse.__name__}:without_indexer"] * (name == "latent attention")]
    with pair(tmp_path, *flags, env=CONTAIN, shims=shims) as servers:
        assert_silent(servers)
        assert_contained(servers, "flipped_bit", prompt(10, 40), FAULTS["flipped_bit"])
        assert servers.gaps(RULE) == ["a drafter's KV"] * (name == "speculation")


@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("its", [{"INFERSAN": "0"}, {"INFERSAN_SKIP": RULE}], ids=["off", "skip"])
def test_a_peer_that_takes_no_checksums_is_served_with_no_verdict(tmp_path, side, its):
    with pair(tmp_path, env=CONTAIN, own_env={side: its}) as servers:
        serve_right(servers, {f"healthy-{i}": prompt(i, 40) for i in range(3)})
        assert len(servers.ask("flipped_bit", prompt(10, 40), N).tokens) == N
        assert servers.violations() == []
        if side == "prefill":
            assert eventually(lambda: servers.gaps(RULE)) == ["loads that came with no checksums"]
            assert checks(servers) == 0


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_error_of_ours_switches_off_only_this_rule(tmp_path, side):
    broken = {"LAB_BROKEN_SUMS": "1"}
    shims = ["lab.sglang.faults.damage:broken_sums"]
    with pair(tmp_path, env=CONTAIN, shims=shims, own_env={side: broken}) as servers:
        serve_right(servers, {f"healthy-{i}": prompt(i, 40) for i in range(3)})
        server = getattr(servers, side)
        assert eventually(lambda: server.report()["internal_errors"]) == 1
        assert eventually(lambda: servers.decode.report()["checks"].get("transfer.identity") == 3)
        assert (checks(servers), servers.decode.report()["violations"]) == (0, [])


CROWDS = {
    "two ranks": ("contain", "llama", [TP, "--page-size=16"], [RADIX]),
    "slots": ("1", "llama", [], [RADIX]),
    "sliding window": ("contain", "mixed", [WINDOW, "--page-size=16"], []),
}


@pytest.mark.parametrize("name", CROWDS)
def test_a_crowd_with_shared_prefixes_aborts_and_health_checks_is_silent(tmp_path, name):
    mode, kind, flags, decode = CROWDS[name]
    env = {"INFERSAN": mode, "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "1"}
    small = "--max-total-tokens=640", "--num-reserved-decode-tokens=1"  # slots are soon reused
    chance, served = random.Random(0), 0
    options = {"prefill": [CHUNKED], "decode": decode, "kind": kind, "shims": [BUSY_DEVICE]}
    with pair(tmp_path, *flags, *small, env=env, **options) as servers:
        for turn in range(8):
            with contextlib.ExitStack() as stack:
                sent = {}
                for n in range(6):
                    tokens = prompt(chance.randrange(3), 150)[: chance.randrange(1, 150)]
                    tokens += prompt(10 + turn, chance.randrange(20))
                    request = f"crowd-{turn}-{n}", tokens, chance.choice([1, 2, 12])
                    fields = servers.route() | {"return_logprob": n == 0}
                    stack.enter_context(servers.prefill.sent(*request, **fields))
                    sent[request[0]] = stack.enter_context(servers.decode.sent(*request, **fields))
                chance.choice([servers.prefill, servers.decode]).abort(f"crowd-{turn}-5")
                replies = [reply(connection) for connection in [*sent.values()][:5]]
                assert [each.error for each in replies] == [None] * 5
                served += len(replies)
            assert servers.decode.call("/health")[0] == servers.prefill.call("/health")[0] == 200
        assert servers.violations() == []
        assert checks(servers) >= served // 2
        assert servers.gaps(RULE) == []
