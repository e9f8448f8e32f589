"""No false alarm on the unmodified server, feature by feature. Each test shows that it ran."""

import base64
import io
import json
import re

import pytest
import torch
import transformers

from infersan.records import Forward
from infersan.trace.reader import read
from lab import models
from lab.gaps import particular
from lab.models import adapters, encoders, oracle, prompt
from lab.sglang import graph_standin
from lab.sglang.faults import layers
from lab.sglang.server import ADMIN, TP, reply, serve
from lab.waiting import eventually

ENV = {"INFERSAN": "contain"}
SLOT_RULES = "kv.written", "kv.identity", "kv.ownership", "device.slots"
GENERATING = *SLOT_RULES, "step.inputs", "device.finite"
AUDITS = ["model.replay"]  # a gap for requests with more than tokens
TOKENS, N = prompt(0, 100), 6
PAGES = pytest.mark.parametrize("pages", ["--page-size=1", "--page-size=16"])


def assert_silent(server, checked=GENERATING, gaps=()):
    report = server.report()
    assert (report["violations"], report["errors"]) == ([], [])
    assert [rule for rule in checked if not report["checks"].get(rule)] == []
    assert {gap["invariant"] for gap in particular(report)} == set(gaps)


def post(server, path, **body):
    status, text = server.call(path, body, timeout=120)
    assert status == 200, text
    return json.loads(text or "null")


def flush(server):
    assert eventually(lambda: server.call("/flush_cache", {})[0] == 200)


def assert_right(server, name, cached):
    answer = server.generate(name, TOKENS, N)
    assert (answer.tokens, answer.cached > 0) == (server.right(TOKENS, N), cached)


@pytest.mark.parametrize("flag", ["--page-size=16", TP])
def test_adapters_that_share_a_prompt_and_are_evicted_and_reloaded(tmp_path, flag):
    model = models.tiny("llama")
    paths = {f"a{seed}": adapters.write(model, tmp_path / f"a{seed}", seed) for seed in (1, 2, 3)}
    right = {name: adapters.greedy(model, int(name[1]), TOKENS, N) for name in paths}
    right[None] = oracle.greedy(model, TOKENS, N)
    assert len({tuple(tokens) for tokens in right.values()}) == 4
    flags = ADMIN, "--enable-lora", "--max-loras-per-batch=2", "--lora-paths"
    with serve(tmp_path, flag, *flags, *map("=".join, paths.items()), env=ENV) as server:
        for turn in range(2):
            with server.sent(f"base-{turn}", TOKENS, N) as base:
                names = [*paths]
                sampling = {"max_new_tokens": N, "temperature": 0, "ignore_eos": True}
                batch = {"input_ids": [TOKENS] * 3, "lora_path": names, "sampling_params": sampling}
                for name, answer in zip(names, post(server, "/generate", **batch), strict=True):
                    assert answer["output_ids"] == right[name]
                    assert (answer["meta_info"]["cached_tokens"] > 0) == bool(turn)
                assert reply(base).tokens == right[None]
        post(server, "/unload_lora_adapter", lora_name="a1")
        adapters.write(model, tmp_path / "a1", 2)
        post(server, "/load_lora_adapter", lora_name="a1", lora_path=paths["a1"])
        assert server.generate("reloaded", TOKENS, N, lora_path="a1").tokens == right["a2"]
        assert_silent(server, gaps=["collective.sequence", "collective.stall"] * (flag == TP))


@PAGES
def test_several_samples_of_one_prompt(tmp_path, pages):
    with serve(tmp_path, pages, env=ENV) as server:
        for temperature in 0, 1.5:
            sampling = {"n": 4, "max_new_tokens": 20, "ignore_eos": True}
            sampling["temperature"] = temperature
            answers = post(server, "/generate", input_ids=TOKENS, sampling_params=sampling)
            distinct = {tuple(answer["output_ids"]) for answer in answers}
            assert all(answer["meta_info"]["cached_tokens"] for answer in answers)
            assert len(answers) == 4
            assert len(distinct) == 4 if temperature else distinct == {(*server.right(TOKENS, 20),)}
        assert_silent(server)


@pytest.mark.parametrize("flags", [(), ("--disable-overlap-schedule", "--page-size=16")])
def test_structured_output_beside_free_text(tmp_path, flags):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    grammar = "--grammar-backend=xgrammar", "--constrained-json-disable-any-whitespace"
    with serve(tmp_path, *grammar, *flags, env=ENV) as server:

        def text(name, **constraint):
            sampling = {"ignore_eos": False, **constraint}
            tokens = server.generate(name, TOKENS, 40, sampling_params=sampling).tokens
            return "".join(map(chr, tokens)).rstrip("\0")

        with server.sent("free", TOKENS, 60) as free:
            assert re.fullmatch("id-[0-9]{5}", text("regex", regex="id-[0-9]{5}"))
            assert json.loads(text("json", json_schema=json.dumps(schema)))["ok"] in (True, False)
            assert text("ebnf", ebnf='root ::= "yes" | "no"') in ("yes", "no")
            assert reply(free).tokens == server.right(TOKENS, 60)
        assert server.generate("malformed", TOKENS, 4, sampling_params={"regex": "("}).error
        assert_right(server, "after", cached=True)
        assert_silent(server)


@PAGES
def test_embeddings(tmp_path, pages):
    prompts = [TOKENS, TOKENS[:70] + prompt(1, 9), [5]]
    network = transformers.AutoModel.from_pretrained(models.tiny("llama"))
    with torch.inference_mode():
        right = [network(torch.tensor([each])).last_hidden_state[0, -1] for each in prompts]
    with serve(tmp_path, "--is-embedding", "--chunked-prefill-size=64", pages, env=ENV) as server:
        for _ in range(2):
            answers = post(server, "/encode", input_ids=prompts)
            for answer, state in zip(answers, right, strict=True):
                assert torch.cosine_similarity(torch.tensor(answer["embedding"]), state, 0) > 0.9999
        assert_silent(server, SLOT_RULES, gaps=["device.finite", "model.replay"])


def test_scores_logprobs_penalties_and_stop_strings(tmp_path):
    with serve(tmp_path, "--chunked-prefill-size=64", env=ENV) as server:
        right = server.right(TOKENS, N)
        labels = [right[0], right[0] ^ 1]
        score = {"query": TOKENS[:90], "items": [TOKENS[90:], [7]], "label_token_ids": labels}
        scores = post(server, "/v1/score", model="any", **score)["scores"]
        assert len(scores) == 2 and scores[0][0] > scores[0][1]
        logprobs = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
        assert server.generate("logprobs", TOKENS, N, **logprobs).tokens == right
        penalised = server.generate("penalty", TOKENS, 40, sampling_params={"presence_penalty": 2})
        assert penalised.tokens != server.right(TOKENS, 40)
        biased = {"logit_bias": {"65": 100}, "stop": "AAA", "ignore_eos": False}
        assert server.generate("stopped", TOKENS, 40, sampling_params=biased).tokens == [65] * 3
        assert_silent(server)


def test_prompts_given_as_embeddings(tmp_path):
    table = transformers.AutoModel.from_pretrained(models.tiny("llama")).embed_tokens.weight
    with serve(tmp_path, "--disable-radix-cache", env=ENV) as server:
        for tokens in prompt(1, 30), prompt(2, 30):
            sampling = {"max_new_tokens": N, "temperature": 0, "ignore_eos": True}
            body = {"input_embeds": table[tokens].tolist(), "sampling_params": sampling}
            assert post(server, "/generate", **body)["output_ids"] == server.right(tokens, N)
        assert_silent(server, [rule for rule in GENERATING if rule != "kv.identity"], AUDITS)


@PAGES
def test_flushes_and_a_weight_update(tmp_path, pages):
    model = models.tiny("llama")
    other = adapters.merge(model, tmp_path / "other", 1)
    with serve(tmp_path, ADMIN, pages, env=ENV) as server:
        for turn in range(3):
            assert_right(server, f"cold-{turn}", cached=False)
            assert_right(server, f"warm-{turn}", cached=True)
            flush(server)
        assert_right(server, "last", cached=False)
        assert post(server, "/update_weights_from_disk", model_path=other)["success"]
        updated = server.generate("updated", TOKENS, N)
        assert (updated.tokens, updated.cached) == (oracle.greedy(other, TOKENS, N), 0)
        assert updated.tokens != server.right(TOKENS, N)
        assert_silent(server)


@pytest.mark.parametrize("mode", ["retract", "in_place", "abort"])
def test_a_pause_in_mid_answer(tmp_path, mode):
    with serve(tmp_path, ADMIN, "--page-size=16", env=ENV) as server:
        assert_right(server, "before", cached=False)
        with server.sent("paused", TOKENS, 400, stream=True) as connection:
            lines = connection.getresponse()
            next(lines)
            post(server, "/pause_generation", mode=mode)
            if mode == "retract":
                flush(server)
            post(server, "/continue_generation")
            last = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")][-1]
        assert last["meta_info"]["finish_reason"]["type"] == {"abort": "abort"}.get(mode, "length")
        assert (last["meta_info"].get("num_retractions", 0) > 0) == (mode == "retract")
        assert last["output_ids"][:50] == server.right(TOKENS, 50)[: len(last["output_ids"])]
        assert_right(server, "after", cached=True)
        assert_silent(server)


@pytest.mark.parametrize("saves", [False, True], ids=["no-saver", "saver"])
def test_a_release_of_memory_is_silent_and_with_a_saver_is_a_stated_gap(tmp_path, saves):
    env = ENV | {"LAB_FAULT": "lab.sglang.cpu:memory_saver"} if saves else ENV
    with serve(tmp_path, ADMIN, *["--enable-memory-saver"] * saves, env=env) as server:
        assert_right(server, "before", cached=False)
        post(server, "/release_memory_occupation")
        post(server, "/resume_memory_occupation")
        assert_right(server, "cold", cached=False)
        assert_right(server, "warm", cached=True)
        assert_silent(server, gaps=["weights.restored"] * saves)


@PAGES
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_prompts_that_go_to_the_host_tier_and_back(tmp_path, policy, pages):
    flags = *layers.HICACHE, f"--hicache-write-policy={policy}", "--max-total-tokens=512", pages
    prompts = [prompt(seed, 200) for seed in range(5)]
    with serve(tmp_path, *flags, env=ENV | {"LAB_FAULT": f"{layers.__name__}:hicache"}) as server:
        for turn in range(2):
            for number, tokens in enumerate(prompts):
                answer = server.generate(f"{turn}-{number}", tokens, N)
                assert (answer.tokens, answer.cached > 100) == (server.right(tokens, N), turn > 0)
        rules = "kv.written", "device.slots", "transfer.order", "transfer.outcome"
        assert_silent(server, rules, gaps=["transfer.order", "kv.content"])


def test_images_that_are_repeated_or_differ_behind_the_same_text(tmp_path):
    tokens = [*encoders.words(0, 20), encoders.IMAGE_TOKEN, *encoders.words(1, 20)]
    right = {seed: encoders.greedy(tokens, [seed], N) for seed in (1, 2)}
    assert right[1] != right[2]
    with serve(tmp_path, f"--model-path={encoders.llava()}", env=ENV) as server:
        cached = []
        for turn, seed in enumerate([1, 2, 1]):
            encoders.image(seed).save(file := io.BytesIO(), "PNG")
            data = base64.b64encode(file.getvalue()).decode()
            answer = server.generate(f"turn-{turn}", tokens, N, image_data=data)
            assert answer.tokens == right[seed], answer
            cached.append(answer.cached)
        assert cached == [0, 0, 39 + encoders.IMAGE_POSITIONS]
        assert_silent(server, gaps=AUDITS)


def test_replays_are_recorded_by_their_runners_base_class_and_are_a_stated_gap(tmp_path):
    with serve(tmp_path, env=ENV | {"LAB_FAULT": f"{graph_standin.__name__}:install"}) as server:
        assert_right(server, "replayed", cached=False)
        server.generate("too-long", prompt(1, 200), 1)
        gaps = [f"graph.{name}" for name in ("batch", "addresses", "shadow", "invariance")]
        assert_silent(server, ["kv.written", "device.slots", "device.finite"], gaps)
    (run,) = read(server.trace)
    forwards = {(r.path, r.tokens, r.padded_tokens) for r in run.records() if type(r) is Forward}
    assert forwards == {("breakable", 100, 128), ("full", 1, 4), ("eager", 200, 200)}
