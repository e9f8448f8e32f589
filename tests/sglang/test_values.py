"""The rules on values, on one real server under `contain`."""

import pytest

from lab.gaps import particular
from lab.models import prompt
from lab.sglang.sampling import crowd
from lab.sglang.server import ADMIN, reply, serve
from lab.waiting import eventually

TOKENS = prompt(1, 40)
ENV = {"INFERSAN": "contain", "LAB_FAULT": "lab.sglang.faults.values:install"}
ENV["SGLANG_INIT_NEW_TOKEN_RATIO"] = "0.01"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--chunked-prefill-size=48", "--max-total-tokens=600", "--enable-mixed-chunk", ADMIN
    with serve(tmp_path_factory.mktemp("values"), *flags, env=ENV) as server:
        yield server


def is_contained(victim, right):
    return "infersan" in victim.error if victim.error else victim.tokens == right


def named(server, name):
    report = server.report()
    assert report["errors"] == []
    return [each for each in report["violations"] if name in each["requests"]]


def test_random_settings_are_silent_and_every_token_is_judged(server):
    replies = crowd(server, 0) + crowd(server, 1)
    assert [each.error for each in replies] == [None] * len(replies)
    sent = sum(len(each.tokens) for each in replies)
    assert eventually(lambda: server.report()["checks"]["sampler.choice"] >= sent, 10)
    report = server.report()
    assert (report["violations"], report["errors"], particular(report)) == ([], [], [])
    assert min(report["checks"][rule] for rule in ("device.inputs", "device.finite")) >= sent


@pytest.mark.parametrize(
    ("fault", "rule", "words", "settings"),
    [
        ("foreign_sample", "sampler.choice", "rank 256", {}),
        ("lost_top_p", "sampler.choice", "beyond", {"temperature": 1, "top_p": 0.001}),
        ("lost_penalty", "sampler.choice", "rank", {"presence_penalty": -2}),
        ("dead_model", "device.finite", "one value", {}),
        ("nan_logits", "device.finite", "NaN", {}),
        ("foreign_input", "device.inputs", "another", {}),
        ("foreign_prompt", "device.inputs", "another", {}),
        ("foreign_table", "device.inputs", 'request "beside-foreign_table"', {}),
    ],
)
def test_a_fault_is_contained_and_spares_the_rest(server, fault, rule, words, settings):
    name, other = f"victim-{fault}", prompt(2, 50)
    with server.sent(f"beside-{fault}", other, 40) as beside:
        victim = server.generate(name, TOKENS, 12, sampling_params=settings)
        assert reply(beside).tokens == server.right(other, 40)
    sound = server.generate(f"sound-{fault}", TOKENS, 12, sampling_params=settings)
    assert is_contained(victim, sound.tokens)
    found = eventually(lambda: named(server, name), 10)[0]
    assert (found["invariant"], found["requests"]) == (rule, [name])
    assert words in found["actual"]
    assert server.generate(f"after-{fault}", TOKENS, 12).tokens == server.right(TOKENS, 12)


def test_a_flipped_bit_in_the_cache_fails_its_reader_and_is_evicted(server):
    tokens = prompt(7, 40)
    server.generate("writer", tokens, 2)
    assert server.report()["checks"]["kv.content"] > 0
    victim = server.generate("victim-flipped_kv", tokens, 400)
    found = server.first("kv.content")
    assert (found["requests"], found["actual"]) == (["victim-flipped_kv"], 'others in "layer 1"')
    assert is_contained(victim, victim.error or server.right(tokens, 400))
    after = server.generate("after-flipped_kv", tokens, 12)
    assert (after.tokens, after.cached < 4) == (server.right(tokens, 12), True)


def test_text_that_is_not_the_tokens_is_named(server):
    assert server.report()["checks"]["output.text"] > 0
    server.generate("victim-sliced_text", TOKENS, 12)
    assert server.first("output.text")["requests"] == ["victim-sliced_text"]


def test_a_flipped_bit_in_a_weight_fails_requests_until_a_reload(server):
    server.generate("victim-flipped_weight", TOKENS, 4)
    found = server.first("weights.content")
    assert '"model.layers.1.mlp.down_proj.weight" changed on rank 0' in found["message"]
    assert "victim-flipped_weight" in found["requests"]
    assert "infersan" in server.generate("meanwhile", TOKENS, 4).error
    assert eventually(lambda: server.call("/flush_cache", {})[0] == 200)  # its last step has ended
    assert server.call("/update_weights_from_disk", {"model_path": server.model})[0] == 200
    assert server.generate("mended", TOKENS, 12).tokens == server.right(TOKENS, 12)
    rules = [each["invariant"] for each in server.report()["violations"]]
    assert rules.count("weights.content") == 1
