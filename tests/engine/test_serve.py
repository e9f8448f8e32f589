"""Through `vllm serve` and the OpenAI client, with the user's command unchanged."""

import contextlib
import http.server
import json
import queue
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from lab import models
from lab.engines.server import serve
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt

PROMPTS = [prompt(1, 70) + prompt(seed, 9 * seed) for seed in range(1, 5)]


@pytest.fixture(scope="module")
def model():
    return models.tiny("llama")


def complete(server, model, tokens, name, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=90)
    return client.completions.create(
        model=model,
        prompt=tokens,
        **{"max_tokens": 12, "temperature": 0, **options},
        extra_body={"return_token_ids": True, "ignore_eos": True, "request_id": name},
    )


def report(folder):
    done = subprocess.run(["infersan", "report", str(folder), "--json"], capture_output=True)
    return done.returncode, json.loads(done.stdout)


@contextlib.contextmanager
def alert_receiver():
    alerts = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}/hook", alerts
        receiver.shutdown()


def answers(server, model):
    """One at a time, so that both servers see the same batches."""
    sampling = [
        {},
        {},
        {"temperature": 0.8, "seed": 1},
        {"temperature": 1, "top_p": 0.5, "seed": 2},
    ]
    choices = [
        complete(server, model, tokens, f"plain-{i}", logprobs=3, **options).choices[0]
        for i, (tokens, options) in enumerate(zip(PROMPTS, sampling, strict=True))
    ]
    return [(choice.token_ids, choice.logprobs.model_dump()) for choice in choices]


@pytest.mark.long
def test_a_served_engine_is_unchanged_when_healthy_and_contained_when_not(model, tmp_path):
    with serve(model) as server:
        off = answers(server, model)
    long, doomed = prompt(7, 300), prompt(8, 100)
    right = isolated(lambda: [oracle.greedy(model, tokens, 12) for tokens in (*PROMPTS, doomed)])

    with alert_receiver() as (url, alerts):
        env = {
            "INFERSAN": "contain",
            "INFERSAN_DIR": str(tmp_path),
            "INFERSAN_ALERT_URL": url,
            "LAB_FAULT": "lab.faults.worker:stale_position",
            "LAB_FAULT_TIMES": "100",
        }
        with serve(model, env=env) as server:
            assert answers(server, model) == off
            with ThreadPoolExecutor(4) as pool:
                replies = pool.map(lambda t: complete(server, model, t, f"crowd-{len(t)}"), PROMPTS)
                assert [reply.choices[0].token_ids for reply in replies] == right[:4]
            code, clean = report(tmp_path)
            assert (code, clean["not_covered"], clean["internal_errors"]) == (0, [], 0)
            assert clean["checks"]["step.inputs"] > 0

            # This fault strikes a decode step, so recomputing, which is a prefill, heals it.
            healed = complete(server, model, doomed, "victim-1")
            assert healed.choices[0].token_ids == right[4]
            alert = alerts.get(timeout=30)
            assert alert["requests"] == [f"{healed.id}-0"]
            assert (alert["invariant"], alert["action"]) == ("step.inputs", "recomputed")
            assert complete(server, model, long, "after").choices[0].finish_reason == "length"

    code, final = report(tmp_path)
    assert code == 1
    assert [violation["id"] for violation in final["violations"]] == [alert["id"]]
    assert server.log.read_text().count("step.inputs: request") == 1
    assert alerts.empty()


def test_a_request_that_cannot_be_healed_gets_an_error_streaming_or_not(model, tmp_path):
    env = {
        "INFERSAN": "contain",
        "INFERSAN_DIR": str(tmp_path),
        "LAB_FAULT": "lab.faults.scheduler:skipped_chunk",
        "LAB_FAULT_TIMES": "100",
    }
    with serve(model, "--max-num-batched-tokens=32", env=env) as server:
        with pytest.raises(openai.InternalServerError):
            complete(server, model, prompt(1, 300), "victim-1")
        with pytest.raises(openai.APIError) as error:
            list(complete(server, model, prompt(2, 300), "victim-2", stream=True))
        assert not isinstance(error.value, openai.APIConnectionError)
        assert complete(server, model, prompt(3, 300), "other").choices[0].finish_reason == "length"
    failed = {
        v["requests"][0] for v in report(tmp_path)[1]["violations"] if v["action"] == "failed"
    }
    assert failed == {"cmpl-victim-1-0", "cmpl-victim-2-0"}


def test_a_strict_server_exits_with_an_error_before_the_wrong_token(model, tmp_path):
    env = {
        "INFERSAN": "strict",
        "INFERSAN_DIR": str(tmp_path),
        "LAB_FAULT": "lab.faults.worker:stale_position",
    }
    with serve(model, env=env) as server:
        with pytest.raises(openai.APIError):
            complete(server, model, prompt(8, 100), "victim")
        assert server.process.wait(90) == 1
    assert "step.inputs: request" in server.log.read_text()
