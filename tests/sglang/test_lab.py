"""Real SGLang on a CPU gives the oracle's tokens, with infersan off."""

import importlib.util

import psutil
import pytest

from lab.models import prompt
from lab.sglang.server import TP, serve

OFF = {"INFERSAN": "0"}


@pytest.mark.parametrize(
    "flags",
    [[], ["--page-size=16"], ["--disable-overlap-schedule"], [TP]],
    ids=lambda flags: "".join(flags) or "default",
)
def test_chunked_and_cached_prompts_get_the_right_answer(tmp_path, flags):
    first, second = prompt(0, 64) + prompt(1, 30), prompt(0, 64) + prompt(2, 9)
    with serve(tmp_path, "--chunked-prefill-size=32", *flags, env=OFF) as server:
        cold, warm = server.generate("cold", first, 4), server.generate("warm", second, 4)
        launcher = psutil.Process(server.process.pid)
        processes = [launcher, *launcher.children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections()]
    assert (cold.tokens, cold.cached) == (server.right(first, 4), 0)
    assert (warm.tokens, warm.cached) == (server.right(second, 4), 64)
    log = server.log.read_text()
    assert log.count("#new-token: 32,") >= 2
    assert f"'disable_overlap_schedule': {'--disable-overlap-schedule' in flags}" in log
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_retracted_request_gets_the_right_answer(tmp_path):
    prompts = {f"crowded-{i}": prompt(0, 48) + prompt(i + 1, 1 + 3 * i) for i in range(10)}
    flags = "--max-total-tokens=384", "--chunked-prefill-size=32"
    with serve(tmp_path, *flags, "--schedule-conservativeness=0.01", env=OFF) as server:
        # SGLang reserves every token of a request that ignores the end of sequence.
        replies = server.together(prompts, 90, sampling_params={"ignore_eos": False})
    retracted = {name: each.tokens for name, each in replies.items() if each.retractions}
    assert retracted
    for name, tokens in retracted.items():
        assert tokens == server.right(prompts[name], len(tokens))


def test_vllm_is_not_installed_beside_sglang():
    assert importlib.util.find_spec("vllm") is None
