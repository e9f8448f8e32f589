"""`transfer.content` under a small store whose slots are reused, with aborts."""

import random

import pytest

from lab import models
from lab.engines import driver, streams
from lab.engines.driver import Job
from lab.scenarios.defects import prompt
from lab.trial import trial

SETUPS = {
    "llama": ("llama", {}, {}, "1"),
    "sampled": ("llama", {}, {}, "0.5"),
    "lazy": ("llama", {"lazy_offload": True}, {}, "1"),
    "ngram": ("llama", {}, {"speculative_config": driver.ngram(2), "async_scheduling": False}, "1"),
    "mixed": ("mixed", {}, {"num_gpu_blocks_override": 20}, "1"),
    "hybrid": ("hybrid", {}, {"num_gpu_blocks_override": 20}, "1"),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_sound_traffic_is_compared_and_silent(runner, setup):
    kind, extra, options, share = SETUPS[setup]
    if setup == "ngram" and not runner.has_ngram:
        pytest.skip("this runner has no ngram speculation")

    def scenario():
        streams.install()
        store = streams.config(cpu_bytes_to_use=36 * 2**14, **extra)
        small = {"num_gpu_blocks_override": 12, "max_model_len": 256, "max_num_batched_tokens": 96}
        llm = driver.start(models.tiny(kind), kv_transfer_config=store, **{**small, **options})
        draw = random.Random(0).randrange
        jobs = [
            Job(
                f"job-{i}",
                prompt(draw(9), 200)[: 90 + draw(100)],
                2 + draw(12),
                wait=draw(3),
                abort_after=2 if i % 7 == 6 else None,
            )
            for i in range(28)
        ]
        driver.run(llm, jobs)

    run = trial(scenario, "contain", {"INFERSAN_DEEP": share, **runner.env})
    assert run.violations == []
    assert run.report["checks"]["transfer.content"] > 0
