"""`infersan verify` against real vLLM servers of several kinds, and through gateways."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from lab import models
from lab.engines.server import serve
from lab.models import adapters
from lab.verifying import SHORT, edited, gateway, refusing, run, verify

IDS = "return_token_ids", "return_tokens_as_token_ids"


@contextlib.contextmanager
def served(*flags, kind="llama", fault=""):
    """Not forked: the reference has run in this process, and a fork would lack torch's threads."""
    with serve(models.tiny(kind), *flags, env={"INFERSAN": "0", "LAB_FAULT": fault}) as server:
        yield server.url


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    adapter = adapters.write(models.tiny("llama"), tmp_path_factory.mktemp("adapter"), 1)
    with served(
        "--served-model-name=prod", "--enable-lora", f"--lora-modules=tuned={adapter}"
    ) as url:
        yield url


def test_the_real_command_finds_the_checkpoint_behind_an_alias_and_shows_progress(url):
    command = [sys.executable, "-m", "infersan", "verify", url, *SHORT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done
    assert done.stdout.endswith("\nThe server agrees with the checkpoint.\n")
    assert "not tested" in done.stdout and "running the checkpoint over" in done.stderr


def test_an_adapter_is_compared_with_its_own_weights(url, tmp_path):
    found = verify(url, *SHORT, "--served-model-name=tuned")
    assert found["exit_code"] == 0 and found["adapter"], found
    other = adapters.write(models.tiny("llama"), tmp_path, 2)
    assert verify(url, *SHORT, "--served-model-name=tuned", "--adapter", other)["exit_code"] == 1


def test_another_tokenization_differs(url, tmp_path):
    lower = {"normalizer": {"type": "Lowercase"}}
    other = edited(
        models.tiny("llama"), tmp_path / "m", "tokenizer.json", lambda t: t.update(lower)
    )
    found = verify(url, *SHORT, "--model", other)
    assert found["exit_code"] == 1 and "for a text are not the tokenizer's" in found["verdict"]
    assert found["logprobs"]["outcome"] == "agrees"


def test_a_server_that_gives_only_token_strings_is_judged(url):
    with gateway(url, refusing("return_token_ids", "return_tokens_as_token_ids")) as plain:
        found = verify(plain, *SHORT)
    assert found["exit_code"] == 0 and found["logprobs"]["tokens"] > 60, found
    assert {each["tokenization"] for each in found["requests"]} == {"same length"}


def test_own_prompts_are_sent_and_never_shown(url, tmp_path):
    lines = [{"prompt": f"A private text, number {n}"} for n in range(5)]
    lines.append({"messages": [{"role": "user", "content": "A private chat"}]})
    file = tmp_path / "prompts.jsonl"
    file.write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    found = verify(url, "--max-tokens=12", "--prompts", file)
    assert found["exit_code"] == 0 and "private" not in json.dumps(found), found
    assert [each["prompt_tokens"] for each in found["requests"][-2:]] == [24, 15]


def test_ids_are_read_from_the_names_of_tokens(url):
    with gateway(url, refusing("return_token_ids", "top_k")) as older:
        found = verify(older, *SHORT)
    assert found["exit_code"] == 0, found
    assert {each["scored_tokens"] for each in found["requests"]} == {12}


def test_a_server_with_only_chats_is_judged(url):
    with gateway(url, lambda route, _: None if "chat" in route else 404) as chats:
        found = verify(chats, *SHORT)
    assert found["exit_code"] == 0 and "texts outside a chat" in found["not_tested"], found


def test_a_token_added_to_the_prompt_shows_in_its_length_alone(url):
    def add(route, body):
        if "prompt" in body:
            body["prompt"] = "\1" + body["prompt"]
        return refusing(*IDS)(route, body)

    with gateway(url, add) as wrong:
        found = verify(wrong, *SHORT)
    assert found["exit_code"] == 1 and "for a text are not the tokenizer's" in found["verdict"]
    assert "logprobs" not in found["verdict"]


def test_failed_requests_leave_no_verdict_and_the_servers_words_stay_text(url):
    with gateway(url, lambda _, body: 500 if "Привет" in body.get("prompt", "") else None) as flaky:
        code, out, _ = run(flaky, *SHORT)
    assert code == 3 and "No verdict: 1 request failed (HTTP 500)" in out
    assert "\x1b" not in out and r"refused \x1b[2J" in out


def test_logprobs_that_are_not_numbers_differ(url):
    def spoil(body):
        if values := body["choices"][0]["logprobs"].get("token_logprobs"):
            values[-1] = None

    with gateway(url, reply=spoil) as broken:
        found = verify(broken, *SHORT)
    assert found["exit_code"] == 1 and "is not finite" in found["verdict"], found


def test_a_reference_that_fails_gives_no_verdict(url, monkeypatch):
    monkeypatch.setattr("infersan.reference.runner.score", lambda *_, **__: 1 / 0)
    code, out, _ = run(url, *SHORT)
    assert code == 3 and "the reference failed with ZeroDivisionError" in out


def test_a_checkpoint_with_another_vocabulary_is_not_run(url, tmp_path):
    def reverse(tokenizer):
        tokenizer["model"]["vocab"] = {k: 255 - n for k, n in tokenizer["model"]["vocab"].items()}

    other = edited(models.tiny("llama"), tmp_path / "m", "tokenizer.json", reverse)
    found = verify(url, *SHORT, "--model", other)
    assert found["exit_code"] == 1 and "another model's checkpoint" in found["verdict"]
    assert found["logprobs"] is None


def test_an_architecture_that_transformers_lacks_gives_no_verdict(url, tmp_path):
    unknown = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    other = edited(models.tiny("llama"), tmp_path / "m", "config.json", lambda c: c.update(unknown))
    found = verify(url, *SHORT, "--model", other)
    assert found["exit_code"] == 3 and "cannot run this checkpoint" in found["verdict"], found


def test_what_cannot_be_done_is_bad_usage(url, tmp_path):
    long, image = tmp_path / "long.txt", tmp_path / "image.jsonl"
    long.write_text("short\n" + "word " * 200)
    image.write_text(
        json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})
    )
    bare = edited(models.tiny("llama"), tmp_path / "m", "config.json", dict)
    for file in Path(bare).glob("tokenizer*"):
        file.unlink()
    for flag, words in [
        (f"--prompts={long}", "line 2: 999 tokens, but the context has room for 448"),
        (f"--prompts={image}", "reads only text"),
        ("--max-tokens=600", "no room for a prompt"),
        ("--device=abacus", "cannot use --device abacus"),
        (f"--model={bare}", "give one with --tokenizer"),
    ]:
        code, _, err = run(url, flag)
        assert code == 2 and words in err, err


def test_a_weight_that_was_not_loaded_differs():
    with served(fault="lab.verifying:norm_not_loaded") as url:
        found = verify(url, *SHORT)
    assert found["exit_code"] == 1 and found["logprobs"]["outcome"] == "differs", found


def test_the_servers_own_choices_differ_until_they_are_declared():
    choices = (
        '--hf-overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 500}}',
        "--chat-template={% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}",
    )
    with served(*choices) as url:
        unaware, aware = verify(url, *SHORT), verify(url, *SHORT, *choices)
    assert (unaware["exit_code"], aware["exit_code"]) == (1, 0), aware
    flags = {each.split(",")[0] for each in unaware["explanations"]}
    assert {"--hf-overrides", "--chat-template"} <= flags


def test_prompts_pass_the_window_and_the_chunk_and_a_wrong_window_differs():
    chunk = "--max-num-batched-tokens=320"
    with served(chunk, kind="sliding") as url:
        found = verify(url, chunk, "--max-tokens=32")
        hurried = verify(url, chunk, "--max-tokens=4", "--time-budget=0")
        wider = verify(url, *SHORT, '--hf-overrides={"sliding_window": 64}')
    lengths = [each["prompt_tokens"] for each in found["requests"]]
    assert found["exit_code"] == 0 and max(lengths) > 320, found
    assert models.WINDOW - 16 in lengths
    assert "longer than a prefill chunk of 320" in hurried["not_tested"][0]
    assert wider["exit_code"] == 1


def test_prompts_stay_within_what_the_reference_covers(url):
    found = verify(url, "--max-tokens=16", '--hf-overrides={"sliding_window": 100}')
    assert found["exit_code"] == 0, found
    assert "over 100 tokens, where transformers ignores" in found["not_tested"][0]


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_a_healthy_server_in_bfloat16_agrees(kind):
    with served("--dtype=bfloat16", kind=kind) as url:
        found = verify(url, "--dtype=bfloat16", "--max-tokens=24")
    assert found["exit_code"] == 0, found
