"""output.text with published tokenizers, and in the API process of a real server."""

import asyncio
import contextlib
import http.client
import json
import subprocess
import urllib.request

import psutil
import pytest
import transformers
from vllm import AsyncEngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.server import serve
from lab.faults import front_end
from lab.scenarios import texts
from lab.scenarios.defects import prompt
from lab.trial import trial
from lab.waiting import eventually

PUBLISHED = [
    "openai-community/gpt2",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
]
SLICED = {"LAB_FAULT": "lab.faults.front_end:delta_sliced_twice"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_tokenizer_is_silent_under_random_tokens(name):
    run = trial(lambda: texts.play(transformers.AutoTokenizer.from_pretrained(name), 2, 600), "1")
    assert not run.violations
    assert run.report["checks"]["output.text"] == run.value


def test_another_kind_of_tokenizer_is_a_gap_that_fails_nothing(tmp_path):
    def scenario():
        transformers.ByT5Tokenizer().save_pretrained(tmp_path)
        front_end.lost_output()
        llm = driver.start(models.tiny("llama"), tokenizer=str(tmp_path))
        delta = {"output_kind": RequestOutputKind.DELTA}
        driver.run(llm, [Job(name, prompt(1, 20), 8, params=delta) for name in ("other", "victim")])

    run = trial(scenario, "1")
    assert [each["requests"] for each in run.violations] == [["victim"]]
    assert run.report["runs"][0]["fully_checked"]
    assert "output.text" in [gap["invariant"] for gap in run.report["not_covered"]]


def test_without_a_tokenizer_the_ids_are_still_checked():
    def scenario():
        llm = driver.start(models.tiny("llama"), skip_tokenizer_init=True)
        driver.run(llm, [Job("only", prompt(1, 20), 8)])

    run = trial(scenario, "1")
    assert not run.violations and run.report["checks"]["output.text"] == 1


def test_streams_that_are_merged_left_or_share_an_id():
    async def clients():
        options = {k: v for k, v in driver.DEFAULTS.items() if k != "use_tqdm_on_load"}
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(models.tiny("llama"), **options))

        async def ask(name, seed, pause=0.0, leaves=False, **more):
            more |= {"ignore_eos": True, "output_kind": RequestOutputKind.DELTA}
            params = SamplingParams(max_tokens=24, seed=seed, **more)
            outputs = engine.generate({"prompt_token_ids": prompt(seed, 20)}, params, name)
            async for _ in outputs:
                await asyncio.sleep(pause)
                if leaves:
                    await outputs.aclose()

        front_end.merged_backwards()
        twins = ask("twin", 1), ask("twin", 2, 0.3, n=2)
        await asyncio.gather(*twins, ask("left", 3, leaves=True), ask("victim", 4, 1))
        assert not engine.output_processor.has_unfinished_requests()
        engine.shutdown()
        return faults.fired["merged_backwards"]

    run = trial(lambda: asyncio.run(clients()), "1", {"VLLM_WORKER_MULTIPROC_METHOD": "fork"})
    assert run.value == 1
    assert [(v["invariant"], v["requests"]) for v in run.violations] == [
        ("output.text", ["victim"])
    ]
    assert run.report["checks"]["output.text"] == 5


def ask(server, name, route="completions", **more):
    """The response as it was sent."""
    body = {"request_id": name, "ignore_eos": True, "max_tokens": 24, "temperature": 0}
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    body |= chat if route != "completions" else {"prompt": prompt(1, 20)}
    data, headers = json.dumps(body | more).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/{route}", data, headers)
    with urllib.request.urlopen(request, timeout=90) as response:
        return response.read()


def report(folder):
    done = subprocess.run(["infersan", "report", str(folder), "--json"], capture_output=True)
    return done.returncode, json.loads(done.stdout)


def test_a_server_is_silent_until_its_text_is_wrong_and_then_says_so_everywhere(tmp_path):
    names = "delta_sliced_twice", "repeated_frame", "swapped_choices"
    injected = ",".join(f"lab.faults.front_end:{name}" for name in names)
    env = {"INFERSAN": "1", "INFERSAN_DIR": str(tmp_path), "LAB_FAULT": injected}
    two = [prompt(1, 20), prompt(2, 30)]
    with serve(models.tiny("llama"), env=env) as server:
        for stream in (False, True):
            for route, logprobs in (("completions", 2), ("chat/completions", True)):
                for more in (
                    {},
                    {"n": 3, "temperature": 1, "seed": 1, "stop": [*"abc", "kl"]},
                    {"logprobs": logprobs, "return_token_ids": True, "skip_special_tokens": False},
                ):
                    ask(server, "other", route, stream=stream, **more)
                ask(server, "other", route, stream=stream, echo=True)
            ask(server, "other", stream=stream, prompt=two, n=2, temperature=1, seed=2)
        code, healthy = report(tmp_path)
        # Each choice is checked in the engine and in the route, but an echo only in the engine.
        assert (code, healthy["checks"]["output.text"]) == (0, 2 * 28 + 4)

        ask(server, "victim-a", stream=True)
        ask(server, "victim-b", "chat/completions", stream=True)
        ask(server, "victim-c", prompt=two)

        def is_counted():
            lines = urllib.request.urlopen(f"{server.url}/metrics").read().decode().splitlines()
            ours = [each for each in lines if each.startswith("infersan_violations_total{")]
            return any("output.text" in each and each.endswith(" 4.0") for each in ours)

        assert eventually(is_counted)
        assert eventually(lambda: "is not its tokens'" in server.log.read_text())
    code, found = report(tmp_path)
    assert code == 1 and found["runs"][0]["fully_checked"]
    assert [(each["requests"], "the route" in each["message"]) for each in found["violations"]] == [
        (["cmpl-victim-a-0"], False),
        (["chatcmpl-victim-b"], True),
        (["cmpl-victim-c-0"], True),
        (["cmpl-victim-c-1"], True),
    ]


def test_strict_stops_the_engine_core_with_the_front_end(tmp_path):
    env = {"INFERSAN": "strict", "INFERSAN_DIR": str(tmp_path), **SLICED}
    with serve(models.tiny("llama"), env=env) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with contextlib.suppress(OSError, http.client.HTTPException):  # it may end mid-stream
            ask(server, "victim", stream=True)
        assert server.process.wait(20) == 1
        assert not psutil.wait_procs(children, 30)[1]
