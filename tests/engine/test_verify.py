"""`infersan verify` against a real `vllm serve` that has infersan off. tests/slow has the rest."""

import json

import pytest

from lab import models, probing
from lab.engines.versions import VLLM
from lab.verifying import SHORT, run, verify

pytestmark = pytest.mark.skipif(VLLM < (0, 35), reason="tests/slow verifies the older releases")

TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Both start before the reference runs here, since a fork does not inherit torch's threads."""
    fault = {"LAB_FAULT": "lab.faults.model:decode_kernel"}
    with (
        probing.server(tmp_path_factory.mktemp("healthy")) as healthy,
        probing.server(tmp_path_factory.mktemp("faulty"), env=fault) as faulty,
    ):
        yield healthy.url, faulty.url


@pytest.fixture
def url(servers):
    return servers[0]


@pytest.fixture
def few(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    (tmp_path / "few.jsonl").write_text(json.dumps(chat))
    return "--max-tokens=16", f"--prompts={tmp_path / 'few.jsonl'}"


def test_a_healthy_server_agrees_with_the_checkpoint_that_it_names(url):
    found = verify(url, *SHORT, "--max-tokens=5")
    assert (found["outcome"], found["checkpoint"]) == ("agrees", models.tiny("llama")), found
    requests = found["requests"]
    assert {(each["tokenization"], each["scored_tokens"]) for each in requests} == {("same", 5)}
    assert {each["kind"] for each in requests} == {"text", "chat"}
    assert {each["phase"] for each in requests} == {"alone", "in a crowd"}


def test_a_fault_that_only_decoding_has_differs_and_the_open_choices_are_named(servers, few):
    found = verify(servers[1], *few, "--max-tokens=32", "--dtype=float32")
    assert found["exit_code"] == 1, found
    assert found["logprobs"]["decode_error"] > 100 * found["logprobs"]["prefill_error"]
    flags = [each.split()[0].strip(",") for each in found["explanations"]]
    assert flags == ["--model", "--kv-cache-dtype", "--quantization", "--hf-overrides"]


def test_another_chat_template_differs_and_the_model_is_not_blamed(url, few):
    code, out, _ = run(url, *few, "--chat-template", TEMPLATE)
    assert code == 1 and "differ in 2 of 2 chats" in out and "part at position 0" in out
    assert "checkpoint: its tokens for a chat are not those of the chat template." in out


def test_another_models_checkpoint_is_called_that(url, few):
    code, out, _ = run(url, *few, "--model", models.tiny("moe"))
    assert code == 1 and "may be another model's checkpoint" in out
    assert f"the server says that it serves {models.tiny('llama')}" in out
