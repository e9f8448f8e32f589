"""`model.replay` on the real server. tests/sglang_slow has the other layouts, and the reference."""

from prometheus_client import values

from lab.models import prompt
from lab.sglang import audits
from lab.sglang.server import serve

RULE, FAULTS = "model.replay", "lab.sglang.faults.model"
_COUNTED = "sglang:prompt_tokens_total", "sglang:generation_tokens_total", "sglang:evicted_tokens"
_COUNTED += "sglang:num_requests_total", "sglang:cached_tokens_total", "sglang:realtime_tokens"


def share_metrics():
    """prometheus_client chooses at its import, which in a forked server comes too early."""
    values.ValueClass = values.MultiProcessValue()


def test_replays_change_no_token_no_cache_hit_and_no_metric(tmp_path):
    flags = "--enable-metrics", "--chunked-prefill-size=48", "--max-total-tokens=1024"

    def traffic(server, settle):
        replies = []
        for turn in range(14):  # more than the cache holds, and then the same again
            replies.append(server.generate(f"alone-{turn}", prompt(turn % 11, 100), 12))
            settle(turn)
        lines = server.call("/metrics")[1].splitlines()
        counts = sorted(line for line in lines if line.startswith(_COUNTED))
        crowds = [audits.crowd(server, seed) for seed in range(2)]
        return replies, counts, [{n: each.tokens for n, each in its.items()} for its in crowds]

    def started(mode):
        env = {"INFERSAN": mode, "LAB_FAULT": f"{__name__}:share_metrics", **audits.EAGERLY}
        return serve(tmp_path / mode, *flags, env=env)

    with started("0") as server:
        stock = traffic(server, lambda _: None)
    with started("contain") as server:
        ours = traffic(server, lambda turn: turn < 4 and audits.passed(server, turn + 1))
        found = audits.passed(server, 4)
    assert ours == stock
    assert any("evicted" in line for line in stock[1]) and found["worst_score"] < 0.1


def test_a_decode_kernel_that_is_off_is_named_at_default_settings(tmp_path):
    with serve(tmp_path, env={"INFERSAN": "1", "LAB_FAULT": f"{FAULTS}:decode_off"}) as server:
        server.generate("one", prompt(1, 40), 20)
        found = server.first(RULE)
    assert (found["requests"], found["tokens_escaped_so_far"]) == (["one"], 19)
    assert "from position 40, on the path eager" in found["message"]
    assert found["details"][0].endswith("first differ in model.layers.1.self_attn.attn")


def test_a_prefill_that_is_not_causal_is_named_and_its_kv_is_not_served_again(tmp_path):
    env, tokens = {"INFERSAN": "contain", "LAB_FAULT": f"{FAULTS}:not_causal"}, prompt(1, 40)
    with serve(tmp_path, env=env) as server:
        server.generate("one", tokens, 20)
        found = server.first(RULE)
        assert server.generate("two", tokens, 1).cached == 0
    assert found["requests"] == ["one"]
    assert found["details"][0].endswith("first differ in model.layers.0.self_attn.attn")
