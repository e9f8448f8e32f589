"""Embeddings that are not finite: without infersan, in a flood, over HTTP and as an image."""

import base64
import io

import pytest
import requests
import torch

from infersan.cli import main
from lab import models
from lab.engines import driver, server
from lab.engines.driver import Job
from lab.faults import mishaps
from lab.isolate import isolated
from lab.models import encoders
from lab.scenarios.embeddings import HEIRS, are_right, embedded, recycled, start
from lab.trial import trial


def test_without_infersan_the_nan_reaches_later_requests():
    results, _ = isolated(recycled, env={"INFERSAN": "0"})
    assert not are_right(results, HEIRS)


def test_a_client_who_repeats_it_floods_nothing():
    def scenario():
        log, llm = mishaps.capture_log(), start()
        results = driver.run(llm, [embedded(f"careless-{n}") for n in range(300)])
        return {result.finish_reason for result in results.values()}, log.getvalue()

    run = trial(scenario, "contain")
    reasons, log = run.value
    assert (reasons, run.violations) == ({"error"}, [])
    named = [gap for gap in run.report["not_covered"] if "careless" in gap["reason"]]
    assert len(named) == log.count("careless") == 13
    assert "256 so far" in log


def test_a_server_answers_400_and_names_the_input(tmp_path):
    model, env = models.tiny("llama"), {"INFERSAN": "contain", "INFERSAN_DIR": str(tmp_path)}
    with (
        server.serve(model, "--enable-prompt-embeds", env=env) as running,
        requests.Session() as http,
    ):
        http.trust_env = False

        def ask(value, **fields):
            embeds, data = torch.full((9, 128), 0.1), io.BytesIO()
            embeds[4, 0] = value
            torch.save(embeds, data)
            body = {"prompt_embeds": base64.b64encode(data.getvalue()).decode(), "max_tokens": 2}
            return http.post(f"{running.url}/v1/completions", json=body | fields, timeout=200)

        refused, streamed, served = ask(torch.nan), ask(torch.inf, stream=True), ask(0.2)
    assert (refused.status_code, served.status_code) == (400, 200)
    assert "prompt_embeds at position 4" in refused.json()["error"]["message"]
    assert "prompt_embeds at position 4" in streamed.text
    assert main(["report", str(tmp_path)]) == 0


@pytest.mark.parametrize(("mode", "end"), [("report", "length"), ("contain", "error")])
def test_an_image_embedding_is_named_even_when_it_comes_from_the_cache(mode, end):
    model = encoders.llava()

    def job(name, value):
        image = torch.full((1, encoders.IMAGE_POSITIONS, 128), 0.1)
        image[0, 3, 3] = value
        tokens = [*encoders.words(1, 5), encoders.IMAGE_TOKEN, 9]
        return Job(name, {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}, 2)

    def scenario():
        llm = driver.start(model, enable_mm_embeds=True)
        jobs = job("first", torch.nan), job("again", torch.nan), job("healthy", 0.2)
        return [driver.run(llm, [each])[each.name].finish_reason for each in jobs]

    run = trial(scenario, mode)
    assert (run.value, run.violations) == ([end, end, "length"], [])
    named = [gap["reason"] for gap in run.report["not_covered"] if "client" in gap["reason"]]
    assert len(named) == 2 and all("image_embeds at position 5" in said for said in named)
