"""Traffic on blocks whose bytes are wrong, or only look so. Run each through `isolated`."""

from typing import Any

from lab import models
from lab.engines import driver, streams
from lab.engines.driver import Job
from lab.faults import content, patch
from lab.models import oracle
from lab.scenarios import stores
from lab.scenarios.defects import prompt

QUESTION = prompt(12, 70)
ANSWER = 8
SMALL = {"num_gpu_blocks_override": 12, "max_model_len": 160}


def _outcome(right: list[int], results: dict[str, driver.Result]) -> dict[str, Any]:
    victim = results["victim"]
    reasons = {name: result.finish_reason for name, result in results.items()}
    answers = {"tokens": {"victim": victim.tokens}, "oracle": {"victim": right}}
    return {**answers, "reasons": reasons}


def _start(**options: Any) -> tuple[Any, list[int]]:
    model = models.tiny("llama")
    right = oracle.greedy(model, QUESTION, ANSWER)
    return driver.start(model, **options), right


def while_running(damage: content.Damage | None, **options: Any) -> dict[str, Any]:
    """The victim's first block is damaged after its third token."""
    content.install(damage, len(QUESTION) + 2)
    llm, right = _start(**options)
    jobs = [Job("victim", QUESTION, ANSWER), Job("bystander", prompt(13, 70), 2 * ANSWER)]
    return _outcome(right, driver.run(llm, jobs))


def while_cached(damage: content.Damage, **options: Any) -> dict[str, Any]:
    """A block is damaged in an idle engine, and then hit."""
    content.install()
    llm, right = _start(**options)
    driver.run(llm, [Job("writer", QUESTION, 2)])
    llm.collective_rpc(content.strike, args=(damage, "writer"))
    jobs = [Job("victim", QUESTION, ANSWER), Job("bystander", prompt(13, 70), ANSWER)]
    return _outcome(right, driver.run(llm, jobs))


def never_stored(layer: str | None, *, reused: bool = False, **options: Any) -> dict[str, Any]:
    """With `reused`, the victim's blocks hold other prompts, and not zeros."""
    llm, right = _start(**SMALL, **options)
    for n in range(6 if reused else 0):
        driver.run(llm, [Job(f"earlier-{n}", prompt(20 + n, 96), 1)])
    if layer is not None:
        llm.collective_rpc(content.stop_storing, args=(layer,))
    return _outcome(right, driver.run(llm, [Job("victim", QUESTION, ANSWER)]))


def same_bytes(**options: Any) -> dict[str, Any]:
    """Blocks are written again with what they held: all of it, or only the first layer's."""
    tight = {"num_gpu_blocks_override": 5, "max_model_len": 128, "enable_prefix_caching": False}
    llm, _ = _start(**tight, **options)
    tokens = {}
    for n in range(12):
        job = Job(f"request-{n}", prompt(n // 4, 32) + QUESTION[:64], 3)
        tokens[job.name] = driver.run(llm, [job])[job.name].tokens
    return {"tokens": tokens}


def damaged_in_store(connector: str, *, on_cpu: bool = True, **options: Any) -> dict[str, Any]:
    """Every load of one of vLLM's own offloading connectors brings a wrong first block."""
    if on_cpu:
        streams.install()
    loads: list[int] = []

    @patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
    def _(execute: Any, worker: Any, args: Any, kwargs: Any) -> Any:
        for new in args[0].scheduled_new_reqs:
            if new.num_computed_tokens and new.req_id.split("-")[0] in ("victim", "next"):
                loads.append(new.num_computed_tokens)
                content.overwrite(worker, new.block_ids[0][0])
        return execute(*args, **kwargs)

    config = streams.config()
    config.kv_connector = connector
    llm, right = _start(kv_transfer_config=config, **SMALL, **options)
    driver.run(llm, [Job("stock", QUESTION, 4)])
    results = {}
    for name in "victim", "next":
        stores.forget(llm)
        results |= driver.run(llm, [Job(name, QUESTION, ANSWER)], 10**5)
    return {**_outcome(right, results), "exercised": {"loads": len(loads)}}
