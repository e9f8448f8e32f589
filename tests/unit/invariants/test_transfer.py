"""The transfer rules on single facts, in passing and failing pairs. Every transfer rule sees each
fact, so these also show that a fault is named by one rule only."""

from array import array

import pytest
from msgspec.structs import replace

from infersan import catalog
from infersan.events import Adapter, Origin
from infersan.events.layers import BufferRead, Restoration
from infersan.events.transfers import (
    Completion,
    Inputs,
    LeftBehind,
    LoadOrder,
    Manifest,
    Profile,
    Wire,
)
from infersan.invariants.shadow import transit as facts
from infersan.invariants.transfer import manifests
from infersan.invariants.transfer.digests import Difference

ORIGIN, NONCE = Origin("a", None, None), bytes(16)
PROMPT = Inputs(ORIGIN, array("i", range(8)))
PROFILE = Profile("model", {"sampled": "w"}, "bfloat16", "float32", "NHD", num_blocks=64)
ORDER, LEASE, OUTCOME, GEOMETRY, IDENTITY, CONTENT = (
    f"transfer.{name}" for name in ("order", "lease", "outcome", "geometry", "identity", "content")
)


def judge(event):
    rules = [catalog.RULES[name](lambda _: None) for name in catalog.TRANSFER_RULES]
    takers = [rule for rule in rules if type(event) in rule.handlers]
    assert takers
    findings = [finding for rule in takers for finding in rule.check(event)]
    assert all(finding.requests == ["a"] for finding in findings)
    return findings


def about(kind, *fields, direction="load", end=8, **state):
    """Judges a fact about the transfer of request "a", for positions 0-7 in blocks 1 and 2."""
    transit = facts.Transit(1, direction, "a", ORIGIN, "peer", 0, end, blocks={1, 2}, **state)
    return judge(kind(transit, *fields))


def broken(findings):
    return [f.invariant + "?" * (f.severity == "hazard") for f in findings]


def offer(inputs=PROMPT, *, end=8, recurrent=False, suspect=""):
    """The producer computed `inputs`, and the consumer has `PROMPT`."""
    marks, origin = [manifests.mark(NONCE, inputs, 8)], inputs.origin
    keys = manifests.salt(NONCE, origin), manifests.adapter(NONCE, origin)
    manifest = Manifest(NONCE, "NIXL", PROFILE, 8, marks, "", *keys, b"", [[5, 6]], None, suspect)
    return about(facts.Advertised, manifest, PROMPT, recurrent, end=end)


@pytest.mark.parametrize(
    ("wire", "rule"),
    [
        (Wire(handles=["done", "done"]), None),
        (None, None),
        (Wire(handles=["done", "open"]), ORDER),
        (Wire(handles=["abandoned"]), ORDER),
        (Wire(handles=["unseen"]), f"{ORDER}?"),
        (Wire(handles=["unseen"], staged=True), ORDER),
        (Wire(handles=["done", "failed"]), OUTCOME),
        (Wire(missing={"layer.1": [2]}), OUTCOME),
        (Wire(swapped={"layer.0": "layer.1"}), GEOMETRY),
        (Wire(crossed=[(1, 5, 6)]), GEOMETRY),
        (Wire(lost={"layer.0": [1]}), CONTENT),
    ],
)
def test_a_load_that_is_reported_as_a_success_has_wholly_arrived(wire, rule):
    findings = about(facts.Landed, 1, Completion(1, 0, False, wire))
    assert broken(findings) == ([rule] if rule else [])
    assert all(finding.ranks == [1] for finding in findings)
    assert about(facts.Landed, 1, Completion(1, 0, True, wire)) == []


@pytest.mark.parametrize("failed", [False, True])
def test_even_a_failed_load_may_not_write_the_blocks_of_others(failed):
    (finding,) = about(facts.Landed, 0, Completion(1, 0, failed, Wire(strays=[9])))
    assert (finding.invariant, finding.spoiled) == (LEASE, [9])


@pytest.mark.parametrize(
    ("absent", "told", "over", "found"),
    [
        ([], True, True, []),
        ([1], True, False, [ORDER]),
        ([], False, False, [ORDER]),
        ([], False, True, [f"{ORDER}?"]),
    ],
)
def test_a_load_is_read_only_after_every_rank_has_reported_it(absent, told, over, found):
    assert broken(about(facts.Credited, absent, told, over=over)) == found


@pytest.mark.parametrize(
    ("length", "blocks", "failed", "found"),
    [
        (8, {1, 2}, set(), []),
        (9, {1, 2}, set(), [OUTCOME]),
        (4, {1}, {2}, []),
        (8, {1, 2}, {2}, [OUTCOME]),
        (9, {7, 8, 9}, {2}, []),
    ],
)
def test_only_tokens_that_arrived_count_as_computed(length, blocks, failed, found):
    assert broken(about(facts.Trusted, length, blocks, failed=failed)) == found


@pytest.mark.parametrize("left_out", [[], [BufferRead("indexer", "gather")]])
def test_a_loader_has_a_copy_of_every_buffer_that_is_read(left_out):
    event = Restoration([LoadOrder("a", False, ([1],))], "HiCache", 3, left_out)
    assert broken(judge(event)) == [OUTCOME] * len(left_out)


@pytest.mark.parametrize(
    ("direction", "what", "rule", "spoiled"),
    [
        ("load", "granted", LEASE, [2]),
        ("send", "granted", LEASE, []),
        ("load", "freed", LEASE, []),
        ("load", "written", LEASE, []),
        ("load", "loaded", LEASE, []),
        ("load", "abandoned", f"{LEASE}?", []),
    ],
)
def test_a_reused_block_is_spoiled_for_its_new_holder_only_by_a_load(
    direction, what, rule, spoiled
):
    findings = about(facts.Reused, what, [2], ["b"], direction=direction)
    assert (broken(findings), findings[0].spoiled) == ([rule], spoiled)


def test_loaded_data_stays_where_it_was_put_until_it_is_read():
    assert broken(about(facts.Zeroed, [2])) == [ORDER]
    assert broken(about(facts.Misplaced, [(2, 4, 0)])) == [GEOMETRY]
    findings = judge(LeftBehind([LoadOrder("a", False, ([1],), moves=[(0, 1, 2)])], ["mixer"]))
    assert (broken(findings), findings[0].spoiled) == ([ORDER], [2])


@pytest.mark.parametrize(
    ("end", "recurrent", "found"),
    [(8, True, []), (7, False, []), (7, True, [GEOMETRY]), (9, False, [GEOMETRY])],
)
def test_attention_may_load_less_than_was_offered_and_a_state_may_not(end, recurrent, found):
    assert broken(offer(end=end, recurrent=recurrent)) == found


@pytest.mark.parametrize(
    ("theirs", "what"),
    [
        (Inputs(ORIGIN, array("i", [*range(7), 99])), "for other tokens"),
        (Inputs(Origin("a", "salt", None), PROMPT.tokens), "under another cache salt"),
        (Inputs(Origin("a", None, Adapter(1, "lora")), PROMPT.tokens), "with another adapter"),
    ],
)
def test_an_offer_was_computed_from_this_requests_inputs(theirs, what):
    assert offer(Inputs(Origin("its name there", None, None), PROMPT.tokens)) == []
    (finding,) = offer(theirs)
    assert (finding.invariant, finding.actual) == (IDENTITY, f"KV computed {what}")


def test_a_producers_fault_is_believed_only_under_the_name_of_a_rule():
    assert broken(offer(suspect="kv.written")) == [IDENTITY]
    assert offer(suspect="any text of a client's") == []


@pytest.mark.parametrize(
    ("theirs", "found"),
    [
        ({"num_blocks": 9, "placement": "other"}, []),
        ({"model": "", "entries": "", "weights": {"another way": "x"}}, []),
        ({"model": "other"}, [IDENTITY]),
        ({"weights": {"sampled": "x"}}, [IDENTITY]),
        ({"entries": "fp8"}, [GEOMETRY]),
        ({"states": "float16"}, [GEOMETRY]),
        ({"order": "HND"}, [GEOMETRY]),
    ],
)
def test_two_servers_agree_on_all_that_both_know_and_nothing_converts(theirs, found):
    assert broken(about(facts.Paired, PROFILE, replace(PROFILE, **theirs))) == found


@pytest.mark.parametrize(("theirs", "found"), [(b"w", []), (b"", []), (b"x", [IDENTITY])])
def test_two_servers_have_the_same_adapter_weights(theirs, found):
    assert broken(about(facts.Adapted, b"w", theirs)) == found


@pytest.mark.parametrize(
    ("deep", "differences", "found"),
    [
        (True, [], []),
        (True, [Difference(0, [1], [0], [1], everywhere=False)], [CONTENT]),
        (False, [Difference(0, [1], None, [], everywhere=True)], [LEASE]),
        # The first to fire names the fault.
        (True, [Difference(0, [1], [0, 1], [], everywhere=True)], [LEASE, CONTENT]),
    ],
)
def test_other_bytes_in_every_layer_mean_that_the_block_was_reused(deep, differences, found):
    assert broken(about(facts.Compared, deep, differences, ([1, 2],), [["k", "v"]])) == found


@pytest.mark.parametrize(("wrong", "found"), [(([], [], []), []), (([2], ["k"], [0]), [CONTENT])])
def test_offloaded_blocks_come_back_as_they_were_saved(wrong, found):
    assert broken(about(facts.Restored, 2, *wrong)) == found
