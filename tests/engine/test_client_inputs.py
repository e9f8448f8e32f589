"""Embeddings that are not finite are their client's mistake, and no corruption."""

from types import SimpleNamespace

import pytest
import torch

from infersan.cli import main
from infersan.dashboards.report import summarize
from infersan.instrument.vllm.scheduler import client_inputs
from infersan.trace.reader import read
from lab import faults
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import device
from lab.isolate import isolated
from lab.scenarios.defects import prompt
from lab.scenarios.embeddings import HEIRS, are_right, embedded, recycled, start
from lab.trial import trial

VICTIM = Job("victim", prompt(12, 100), 7)


@pytest.mark.parametrize("mode", ["strict", "contain"])
def test_the_input_is_named_and_harms_no_one(mode, runner, tmp_path):
    env = {"INFERSAN": mode, "INFERSAN_DIR": str(tmp_path), **runner.env}
    results, is_empty = isolated(recycled, env=env)
    assert are_right(results, HEIRS) and is_empty
    answer = results["careless"].finish_reason, len(results["careless"].tokens)
    assert answer == (("error", 0) if mode == "contain" else ("length", 3))
    report = summarize(read(tmp_path))
    assert (report["violations"], report["internal_errors"]) == ([], 0)
    assert main(["report", str(tmp_path)]) == 0
    (said,) = (gap["reason"] for gap in report["not_covered"] if "careless" in gap["reason"])
    assert "prompt_embeds at position 40" in said


def test_a_real_nan_in_the_same_step_is_still_a_corruption():
    def scenario():
        device.nan_in_cache()
        driver.run(start(), [embedded("careless", tokens=9), VICTIM])
        return faults.fired["nan_in_cache"]

    run = trial(scenario, "report")
    assert run.value == 1
    found = [(v["invariant"], v["severity"], v["requests"]) for v in run.violations]
    assert found == [("device.finite", "corruption", ["victim"])]


def flaw(dtype, value, *, mask=None, source=torch.float32, media=None):
    embeds = torch.zeros(4, 8, dtype=torch.float64)
    embeds[2, 5] = value
    embeds = embeds.to(source)
    request = SimpleNamespace(prompt_embeds=embeds, prompt_is_token_ids=mask, mm_features=[])
    if media:
        data, place = {media: SimpleNamespace(data=[embeds])}, SimpleNamespace(offset=7)
        request.mm_features = [SimpleNamespace(data=data, modality="image", mm_position=place)]
        request.prompt_embeds = None
    return next(client_inputs._flaws(request, dtype), None)


def test_only_what_the_model_gets_as_nan_or_infinity_counts():
    found = "prompt_embeds at position 2"
    for value in torch.nan, torch.inf, -torch.inf:
        assert (
            flaw(torch.float32, value) == flaw(torch.float32, value, source=torch.bfloat16) == found
        )
    assert flaw(torch.bfloat16, torch.nan, source=torch.float8_e4m3fn) == found
    assert flaw(torch.float16, -70_000) == flaw(torch.float32, 1e39, source=torch.float64) == found
    assert flaw(torch.float16, 65_000) is flaw(torch.bfloat16, 70_000) is None
    assert flaw(torch.float32, torch.nan, mask=[True, True, False, True]) == found
    assert flaw(torch.float32, torch.nan, mask=[False, False, True, False]) is None
    assert flaw(torch.float32, torch.nan, media="image_embeds") == "image_embeds at position 7"
    assert flaw(torch.float32, 1, media="image_embeds") is None
