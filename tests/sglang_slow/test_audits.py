"""`model.replay` and `model.reference` in SGLang's layouts, and across its control requests."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from infersan.instrument.replay.auditor import NO_ROOM
from lab import models
from lab.models import adapters, prompt
from lab.sglang import audits, graph_standin, recurrent, speculation
from lab.sglang.faults import layers
from lab.sglang.faults.model import MISREAD
from lab.sglang.server import ADMIN, TP, WINDOW, reply, serve
from lab.waiting import eventually

FAULTS = "lab.sglang.faults.model"
ON = {"INFERSAN": "contain", **audits.EAGERLY}
REFERENCE = {"INFERSAN": "contain", "INFERSAN_REFERENCE": "auto"}
CHUNKS = "--chunked-prefill-size=64"
# The model, its flags, and what the lab must supply.
LAYOUTS = {
    "serial": ("llama", lambda: ["--disable-overlap-schedule", "--enable-mixed-chunk"], ""),
    "ranks": ("llama", lambda: [TP, "--page-size=16"], ""),
    "experts": ("moe", lambda: ["--sleep-on-idle"], ""),
    "window": ("mixed", lambda: [WINDOW], ""),
    "window-pages": ("mixed", lambda: [WINDOW, "--page-size=4"], ""),
    "hybrid": ("hybrid", lambda: recurrent.FLAGS, f"{recurrent.__name__}:install"),
    "graphs": ("llama", list, f"{graph_standin.__name__}:install"),
    "host-tier": ("llama", lambda: layers.HICACHE, f"{layers.__name__}:hicache"),
    "chain": ("llama", speculation.standalone, ""),
    "tree": ("llama", lambda: speculation.standalone(2), ""),
    "eagle-ranks": ("llama", lambda: [*speculation.eagle(), TP], ""),
}


def served(folder, layout, env, fault="", flags=()):
    kind, own, supplied = LAYOUTS[layout]
    env = env | {"LAB_FAULT": f"{supplied},{fault}", "SGLANG_MAMBA_CONV_DTYPE": "float32"}
    return serve(folder, CHUNKS, *own(), *flags, kind=kind, env=env)


def post(server, path, **body):
    status, text = server.call(path, body, timeout=120)
    assert status == 200, text
    return json.loads(text)


def gaps(server, rule):
    return [gap["reason"] for gap in server.report()["not_covered"] if gap["invariant"] == rule]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_healthy_traffic_passes_with_the_tokens_of_a_stock_server(tmp_path, layout):
    def traffic(server):
        # The lab's recurrent kernel saves no checkpoint in a prefill.
        crowds = (audits.crowd(server, seed, shares=layout != "hybrid") for seed in range(3))
        return [{name: each.tokens for name, each in crowd.items()} for crowd in crowds]

    with served(tmp_path / "off", layout, {"INFERSAN": "0"}) as server:
        stock = traffic(server)
    with served(tmp_path / "on", layout, ON) as server:
        assert traffic(server) == stock
        found = audits.passed(server, 8)
        assert gaps(server, "model.replay") == []
    assert found["busy_seconds"] > 0  # some replays ran between live steps
    paths = {"graphs": "full", "chain": "speculation", "tree": "speculation"}
    assert found["tokens"][paths.get(layout, "eager")] > 100


@pytest.mark.parametrize("layout", ["ranks", "window", "hybrid", "graphs", "tree"])
def test_a_decode_kernel_that_is_off(tmp_path, layout):
    with served(tmp_path, layout, {"INFERSAN": "1"}, f"{FAULTS}:decode_off") as server:
        server.generate("one", prompt(1, 80), 24)
        found = server.first("model.replay")
        assert [each["invariant"] for each in server.report()["violations"]] == ["model.replay"]
    assert found["requests"] == ["one"] and "from position 80" in found["message"]
    if layout != "tree":  # a model with drafts cannot be run a token at a time
        assert "first differ in model.layers.1.self_attn" in found["details"][0]


def test_a_hit_on_a_recurrent_state_that_was_never_saved(tmp_path):
    with served(tmp_path, "hybrid", ON, f"{recurrent.__name__}:unsaved_checkpoints") as server:
        server.generate("first", prompt(1, 100), 12)
        assert server.generate("second", prompt(1, 100), 12).cached
        assert server.first("model.replay")["requests"] == ["second"]


def test_a_device_that_hangs_in_a_replay_is_a_stall(tmp_path):
    env = ON | {"INFERSAN_STALL_SECONDS": "1"}
    with served(tmp_path, "serial", env, f"{FAULTS}:stuck_replay") as server:
        assert server.generate("first", prompt(1, 40), 12).status == 200
        assert server.first("step.progress", 15)["requests"] == []


def test_retractions_are_as_without_replays(tmp_path):
    flags = "--max-total-tokens=400", "--disable-radix-cache"
    batch = {"input_ids": [prompt(n, 50) for n in range(6)]}
    batch["sampling_params"] = {"max_new_tokens": 70, "temperature": 0}

    def traffic(name, env):
        with serve(tmp_path / name, *flags, env=env | {"SGLANG_INIT_NEW_TOKEN_RATIO": "0.01"}) as s:
            turns = [post(s, "/generate", **batch) for _ in range(3)]
            if name == "on":
                audits.passed(s, 6)
        return [(a["output_ids"], a["meta_info"]["num_retractions"]) for t in turns for a in t]

    stock = traffic("off", {"INFERSAN": "0"})
    assert traffic("on", ON) == stock and any(count for _, count in stock)


@pytest.mark.parametrize("flag", ["--page-size=1", TP])
def test_an_update_a_pause_and_a_flush_drop_audits_and_raise_no_alarm(tmp_path, flag):
    other, tokens = adapters.merge(models.tiny("llama"), tmp_path / "other", 1), prompt(1, 60)
    with serve(tmp_path, ADMIN, flag, env=ON) as server:
        with server.sent("across", tokens, 400, stream=True) as connection:
            next(lines := connection.getresponse())
            post(server, "/pause_generation", mode="in_place")
            update = {"model_path": other, "flush_cache": False}
            assert post(server, "/update_weights_from_disk", **update)["success"]
            post(server, "/continue_generation")
            lines.read()
        assert server.generate("stale", tokens, 24).cached
        time.sleep(1)
        before = audits.passed(server, 0)
        assert before["dropped"] and "until the prefix cache" in gaps(server, "model.replay")[0]
        assert eventually(lambda: server.call("/flush_cache", {})[0] == 200)
        server.generate("fresh", tokens, 24)
        audits.passed(server, before["clean"] + 1)


def test_the_message_that_sglang_sends_itself_at_start_up_drops_no_audit(tmp_path):
    with serve(tmp_path, env=ON) as server:
        with server.sent("first", prompt(1, 20), 400, stream=True) as connection:
            next(lines := connection.getresponse())
            assert server.call("/freeze_gc", {})[0] == 200
            lines.read()
        assert audits.passed(server, 1)["dropped"] == {}


def test_no_more_than_a_tenth_of_the_cache_is_evicted_for_a_replay(tmp_path):
    with serve(tmp_path, "--max-total-tokens=400", env=ON) as server:
        server.generate("long", prompt(1, 300), 12)
        assert eventually(lambda: server.report()["audits"]["dropped"]) == {NO_ROOM: 1}
        server.generate("short", prompt(2, 20), 12)
        audits.passed(server, 1)
        assert server.generate("again", prompt(1, 300), 1).cached == 299


@pytest.mark.parametrize("layout", ["serial", "ranks", "window", "host-tier", "chain"])
def test_a_full_cache_makes_room_for_replays(tmp_path, layout):
    with served(tmp_path, layout, ON) as server:
        audits.fill_cache(server)
        assert audits.outpace_replays(server) == 3
        audits.passed(server, 3)
        assert server.generate("last", prompt(1, 10), 20).tokens == server.right(prompt(1, 10), 20)
        assert gaps(server, "model.replay") == []


def test_a_full_pool_of_recurrent_states_makes_room_for_replays(tmp_path):
    def client(number):
        for turn in range(40):
            name = f"{number}-{turn}-"
            server.generate(name, prompt(name, 70 + number), 10 + 3 * number)

    env = {"INFERSAN": "1", "INFERSAN_AUDIT": "5%"}
    with served(tmp_path, "hybrid", env, flags=["--max-mamba-cache-size=30"]) as server:
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(client, range(4)))
        found = audits.passed(server, 8)
    assert found["clean"] > found["dropped"].get(NO_ROOM, 0)


def test_requests_are_replayed_with_their_own_adapters(tmp_path):
    paths = {f"a{n}": adapters.write(models.tiny("llama"), tmp_path / f"a{n}", n) for n in (1, 2)}
    flags = "--enable-lora", "--lora-paths", *map("=".join, paths.items())
    with serve(tmp_path, *flags, env=ON) as server:
        with server.sent("base", prompt(1, 50), 20) as base:
            for name in paths:
                server.generate(name, prompt(1, 50), 20, lora_path=name)
            reply(base)
        assert audits.passed(server, 3)["tokens"]["adapter"] == 40


def test_a_pipeline_is_a_stated_gap(tmp_path):
    with serve(tmp_path, "--pp-size=2", env=ON) as server:
        assert len(server.generate("one", prompt(1, 40), 4).tokens) == 4
        assert gaps(server, "model.replay") == ["pipeline parallelism"]


@pytest.mark.parametrize(
    ("layout", "module"),
    [
        ("serial", MISREAD),
        ("chain", "layers.1.self_attn.k_proj"),
        ("ranks", "layers.0.mlp.down_proj"),
        ("ranks", "layers.1.self_attn.o_proj"),
    ],
)
def test_a_misread_weight_is_named_at_its_layer(tmp_path, layout, module):
    env = REFERENCE | {"LAB_FAULT_WEIGHT": module}
    with served(tmp_path, layout, env, f"{FAULTS}:misread_weight") as server:
        audits.crowd(server, 0)
        found = server.first("model.reference", 300)
        assert server.report()["audits"]["mismatched"] == 0
    assert f"the first module that departs is {module};" in found["details"][0]


@pytest.mark.parametrize("layout", ["experts", "hybrid", "tree"])
def test_a_healthy_server_agrees_with_the_reference(tmp_path, layout):
    with served(tmp_path, layout, REFERENCE) as server:
        audits.crowd(server, 0, shares=layout != "hybrid")
        assert eventually(lambda: server.report()["checks"].get("model.reference"), 300)
        assert audits.passed(server, 4)["reference_ratio"] < 3


def test_updated_weights_are_not_covered_by_the_reference(tmp_path):
    other = adapters.merge(models.tiny("llama"), tmp_path / "other", 1)
    with serve(tmp_path, ADMIN, env=REFERENCE) as server:
        assert post(server, "/update_weights_from_disk", model_path=other)["success"]
        audits.crowd(server, 0)
        reasons = eventually(lambda: gaps(server, "model.reference"), 300)
        audits.passed(server, 4)
    assert reasons == ["the weights have been updated since they were loaded"]
