"""`infersan verify` against a real SGLang server that has infersan off."""

import pytest

from lab import models
from lab.sglang.server import serve
from lab.verifying import SHORT, edited, gateway, refusing, verify


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    flags = "--served-model-name=prod", "--chunked-prefill-size=64"
    with serve(tmp_path_factory.mktemp("verify"), *flags, env={"INFERSAN": "0"}) as server:
        yield server.url


def test_a_healthy_server_agrees_with_the_checkpoint_behind_its_alias(url):
    found = verify(url, "--max-tokens=32")
    assert (found["outcome"], found["checkpoint"]) == ("agrees", models.tiny("llama")), found
    requests = found["requests"]
    assert {(each["tokenization"], each["scored_tokens"]) for each in requests} == {("same", 32)}
    assert {each["kind"] for each in requests} == {"text", "chat"}


def test_its_token_strings_are_enough(url):
    with gateway(url, refusing("return_token_ids")) as plain:
        found = verify(plain, *SHORT)
    assert found["exit_code"] == 0 and found["logprobs"]["tokens"] > 60, found


def test_a_config_that_the_server_does_not_follow_differs(url, tmp_path):
    def edit(config):
        config["rope_parameters"]["rope_theta"] = 5000

    other = edited(models.tiny("llama"), tmp_path / "m", "config.json", edit)
    found = verify(url, *SHORT, "--model", other)
    assert found["exit_code"] == 1 and found["logprobs"]["outcome"] == "differs", found


def test_another_chat_template_differs(url):
    found = verify(url, *SHORT, "--chat-template={{ messages[-1].content }}")
    assert found["exit_code"] == 1 and "chat template" in found["verdict"], found
