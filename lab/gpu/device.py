"""The cases of `scripts/gpu` for the device rules."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import device
from lab.models import oracle
from lab.scenarios.defects import prompt

ANSWER = 16
# Three rows, which a graph pads to four.
CROWD = (
    Job("neighbour", prompt(11, 90), ANSWER),
    Job("victim", prompt(12, 100), ANSWER),
    Job("bystander", prompt(13, 20), ANSWER),
)


def keep_tokens_in_vocabulary() -> None:
    """The sampler's tile is wider than the tiny vocabulary, so on NaN it may pick a masked lane."""

    @faults.patch("vllm.v1.worker.gpu.sample.sampler:Sampler.__call__")
    def _(sample: Any, _: Any, args: Any, kwargs: Any) -> Any:
        output = sample(*args, **kwargs)
        output.sampled_token_ids.clamp_(max=models.VOCABULARY - 1)
        return output


def struck(fault: Callable[[], None], options: dict[str, Any]) -> dict[str, Any]:
    model = models.tiny("llama")
    right = oracle.greedy(model, CROWD[1].prompt, ANSWER)
    if fault is device.dangling_index:
        device.indexer()
    if fault is device.nan_in_cache:
        keep_tokens_in_vocabulary()
    fault()
    results = driver.run(driver.start(model, **options), CROWD)
    assert faults.fired[fault.__name__]
    return {"tokens": {"victim": results["victim"].tokens}, "oracle": {"victim": right}}


def idling(fault: Callable[[], None] | None, options: dict[str, Any]) -> dict[str, Any]:
    """A dummy batch follows each step of a recurrent model, but for the first few."""
    model, job, steps = models.tiny("hybrid"), Job("victim", prompt(12, 8), ANSWER), count()
    right = oracle.greedy(model, job.prompt, ANSWER)
    llm = driver.start(model, **options)
    if fault:
        fault()

    @faults.patch("vllm.v1.engine.llm_engine:LLMEngine.step")
    def _(step: Any, engine: Any, args: Any, kwargs: Any) -> Any:
        if next(steps) > 3:
            engine.engine_core.engine_core.execute_dummy_batch()
        return step(*args, **kwargs)

    tokens = driver.run(llm, [job])["victim"].tokens
    return {"tokens": {"victim": tokens}, "oracle": {"victim": right}}


CASES: dict[str, tuple[Callable[[dict[str, Any]], dict[str, Any]], str]] = {
    "padding-write": (partial(struck, device.padding_write), "device.slots"),
    "device-position": (partial(struck, device.device_position), "device.slots"),
    "wrong-slot": (partial(struck, device.wrong_slot), "device.slots"),
    "stale-dummy-tables": (partial(idling, device.stale_dummy_tables), "device.slots"),
    "healthy-idle": (partial(idling, None), ""),
    "negative-length": (partial(struck, device.negative_length), "device.slots"),
    "nan-in-cache": (partial(struck, device.nan_in_cache), "device.finite"),
    "dangling-index": (partial(struck, device.dangling_index), "device.indices"),
}
# The victim's tokens stay right: no kernel here reads what these damage.
HARMLESS = {"negative-length", "dangling-index"}
