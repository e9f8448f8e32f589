"""Each of vLLM's options is run by a test, reported as a gap, or known to change nothing."""

import dataclasses
import importlib
import pkgutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tomllib

from infersan.instrument.options import Option, lookup
from infersan.instrument.vllm import options
from lab import features, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import device
from lab.gpu.device import CROWD
from lab.isolate import isolated
from lab.models import oracle
from lab.scenarios.defects import prompt
from lab.trial import trial

ROOT = Path(__file__).parents[2]
CLASSIFIED = tomllib.loads(Path(__file__).with_name("options.toml").read_text())
NEWEST = pytest.mark.skipif(VLLM < (0, 36), reason="some of these options are newer")


def fields():
    import vllm.config
    import vllm.envs

    for found in pkgutil.iter_modules(vllm.config.__path__):
        module = importlib.import_module(f"vllm.config.{found.name}")
        for cls in vars(module).values():
            if dataclasses.is_dataclass(cls) and cls.__module__ == module.__name__:
                yield from ((cls.__name__, field.name) for field in dataclasses.fields(cls))
    names = vllm.envs.environment_variables
    yield from (("envs", name.removeprefix("VLLM_")) for name in names if name.startswith("VLLM_"))


def test_every_option_of_this_release_is_classified():
    known = {each.name.rpartition(".")[2].removeprefix("VLLM_") for each in options.TABLE}
    known.update(CLASSIFIED["run"].split(), CLASSIFIED["probed"].split())
    whole = (CLASSIFIED["tuning"] + CLASSIFIED["unrelated"]).split()
    every = isolated(lambda: [*fields()], env={"INFERSAN": "0"})
    unknown = [
        f"{owner}.{name}"
        for owner, name in every
        if owner not in whole
        and name not in {*known, *CLASSIFIED["harmless"].get(owner, "").split()}
    ]
    assert len(every) > 500 and unknown == []


def test_an_option_that_is_said_to_run_is_set_somewhere():
    text = "".join(
        path.read_text() for top in ("tests", "lab") for path in (ROOT / top).rglob("*.py")
    )
    assert [name for name in CLASSIFIED["run"].split() if name not in text.replace("-", "_")] == []


def configured():
    from vllm import EngineArgs
    from vllm.model_executor.models import registry

    with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        arguments = EngineArgs(models.tiny("llama"), speculative_config=driver.ngram(2))
        return arguments.create_engine_config()


@NEWEST
def test_every_row_of_the_table_names_a_real_option():
    def missing():
        from vllm import envs
        from vllm.config import ECTransferConfig

        config = configured()
        config.ec_transfer_config = ECTransferConfig()
        for option in options.TABLE:
            path, _, name = option.name.rpartition(".")
            owner = lookup(config, path) if path else envs if name.isupper() else config
            if not hasattr(owner, name):
                yield option.name

    assert isolated(lambda: [*missing()], env={"INFERSAN": "0"}) == []


def reviewed(changes):
    """The rules that are off, and those with a gap, on a sparse model with graphs."""
    config, monitor = configured(), mock.Mock()
    monitor.settings.skip, monitor.settings.deep = (), 0.0
    config.device_config.device_type, config.model_config.enforce_eager = "cuda", False
    config.compilation_config.mode, config.model_config.hf_text_config.index_topk = 0, 2048
    config.speculative_config = None
    config.compilation_config.cudagraph_mode = SimpleNamespace(name="FULL")
    for name, value in changes.items():
        setattr(config.parallel_config, name, value)
    off = options.review(monitor, config)
    return set(off), {rule for call in monitor.not_covered.call_args_list for rule in call.args[0]}


@NEWEST
def test_a_rule_is_off_or_partly_blind_only_where_the_option_affects_it():
    layouts = [{}, {"tensor_parallel_size": 2, "world_size": 2}, {"enable_dbo": True}]
    default, split, overlapped = isolated(lambda: [*map(reviewed, layouts)], env={"INFERSAN": "0"})
    assert default == (set(), set())
    assert split == (set(), {"collective.sequence", "collective.stall", "device.indices"})
    assert overlapped == (
        {"device.indices", "graph.shadow", "collective.agreement", "state.continuity"}
        | {"model.replay", "model.reference"},
        {"device.indices", "graph.batch", "model.replay", "model.reference"},
    )


@pytest.mark.parametrize("effect", ["off", "blind"])
def test_a_rule_that_is_off_is_silent_and_one_that_is_partly_blind_still_fires(effect):
    def scenario():
        rules = {effect: ["device.slots"]}
        options.TABLE.append(Option("cache_config.enable_prefix_caching", "a test", **rules))
        device.wrong_slot()
        jobs = [Job(job.name, job.prompt, 7) for job in CROWD[:2]]
        driver.run(driver.start(models.tiny("llama")), jobs)

    run = trial(scenario, "1")
    (gap,) = run.report["not_covered"]
    assert (gap["invariant"], gap["reason"].startswith("off")) == ("device.slots", effect == "off")
    named = [each for each in run.violations if each["invariant"] == "device.slots"]
    assert bool(named) == bool(run.report["checks"].get("device.slots")) == (effect != "off")
    assert run.report["checks"]["device.finite"]


SCHEDULING = {
    "async_scheduling_depth": 4,
    "cache_aware_admission_window": 4,
    "cache_aware_admission_threshold": 0.0,
    "long_prefill_token_threshold": 48,
    "max_num_active_seqs": 2,
    "prefill_schedule_interval": 3,
    "prefix_caching_hash_algo": "sha256_cbor",
    "watermark": 0.1,
}
SAMPLING = {
    "enable_trace_replay": True,
    "logprobs_mode": "processed_logprobs",
    "masked_token_ids": [0],
    "watermark_config": {"key": 7},
}
DRAFTING = {
    **driver.ngram(3),
    "num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 8, 1)],
    "rejection_sample_method": "block",
}


@NEWEST
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", SCHEDULING),
        ("llama", SAMPLING),
        ("llama", {"speculative_config": DRAFTING, "async_scheduling_depth": 3}),
        ("mixed", {"disable_hybrid_kv_cache_manager": True, "enable_chunked_prefill": False}),
        ("hybrid", {"prefix_match_unit": 16, "prefix_cache_retention_interval": 0}),
    ],
    ids=["scheduling", "sampling", "drafting", "one-group", "fine-hits"],
)
def test_options_that_change_the_steps_are_silent_and_leave_no_gap(kind, settings):
    model, shared = models.tiny(kind), prompt(1, 50)
    jobs = [Job(str(n), shared + prompt(n + 2, 9 * n + 1), 6, wait=n) for n in range(3)]

    def scenario():
        llm = driver.start(model, **settings)
        interpretable = SimpleNamespace(isnan=lambda values: values != values)
        with mock.patch("vllm.v1.worker.gpu.metrics.logits.libdevice", interpretable):
            results = driver.run(llm, jobs)
        return [results[job.name].tokens for job in jobs]

    run = trial(scenario, "contain", {"VLLM_COMPUTE_NANS_IN_LOGITS": "1"})
    features.assert_silent(run.report)
    assert run.value == [oracle.greedy(model, job.prompt, job.tokens) for job in jobs]
