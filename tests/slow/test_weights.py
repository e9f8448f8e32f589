"""weights.content on several ranks, on an engine apart, and on a server that is idle."""

import os
import time

import pytest
import torch
import transformers
from vllm import LLM

import infersan
from infersan.instrument.vllm.worker.loading import _Writes
from lab import models
from lab.engines import driver, parallel
from lab.engines.disaggregated import eventually
from lab.engines.driver import Job
from lab.faults import weights
from lab.features import assert_silent
from lab.isolate import isolated
from lab.scenarios import weights as scenarios
from lab.scenarios.defects import prompt
from lab.trial import trial
from lab.watch import watching

RULE = "weights.content"


@pytest.mark.parametrize(("ranks", "damage"), [(1, "swap_rows"), (2, "flip_bit")])
@pytest.mark.parametrize("mode", ["1", "contain"])
def test_check_reaches_each_rank_of_an_engine_apart(mode, ranks, damage):
    def scenario():
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        os.environ.pop("VLLM_ALLOW_INSECURE_SERIALIZATION", None)
        weights.in_a_step(getattr(weights, damage), ranks - 1)
        llm = LLM(models.tiny("llama"), **driver.DEFAULTS, tensor_parallel_size=ranks)
        driver.run(llm, [Job("before", prompt(0, 9), 4)])
        found = [infersan.check(llm)]
        driver.run(llm, [Job("victim", prompt(1, 9), 4)])
        found.append(infersan.check(llm))
        llm.llm_engine.engine_core.shutdown()
        return found

    before, after = trial(scenario, mode, {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}).value
    (found,) = (each for each in after if each["invariant"] == RULE)
    assert before == []
    assert (found["ranks"], found["requests"]) == ([ranks - 1], ["victim"])
    assert weights.TENSOR in found["message"]


def test_the_patrol_of_a_busy_engine_fails_what_is_running():
    run = trial(lambda: scenarios.on_patrol(weights.zero_rows), "contain")
    (found,) = run.violations
    tokens, reason = run.value["long"]
    assert (found["invariant"], {*found["requests"]}) == (RULE, {"long", "victim"})
    assert reason == "error"
    assert 0 < found["tokens_escaped"] <= tokens + len(run.value["tokens"]["victim"])


@pytest.mark.parametrize("layout", [(), (parallel.TP,)], ids=["one", "two"])
def test_an_idle_server_finds_damage_and_fails_the_health_route(tmp_path, layout):
    signal = tmp_path / "strike"
    env = {"INFERSAN": "contain", "LAB_FAULT": "lab.faults.weights:at_a_signal"}
    with (
        parallel.engine(tmp_path, *layout, env=env | {weights.SIGNAL: str(signal)}) as engine,
        watching(engine.trace) as watch,
    ):
        assert not engine.wrong_answers()
        time.sleep(7)
        assert watch.health() == (200, "ok")
        signal.touch()
        found = parallel.first(engine.report, RULE)
        assert (found["requests"], found["tokens_escaped"]) == ([], 0)
        assert eventually(lambda: watch.health() == (503, "damaged"), 10)


@pytest.mark.parametrize("kind", [kind for kind in models.KINDS if kind not in ("gdn", "linear")])
def test_every_kind_of_model_is_loaded_whole(kind):
    def scenario():
        llm = driver.start(models.tiny(kind), enable_prefix_caching=False)
        return driver.run(llm, [Job("only", prompt(0, 9), 2)]) and infersan.check(llm)

    assert_silent(trial(scenario, "1").report, (RULE,))


@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}, {"dtype": "bfloat16"}], ids=str)
def test_tied_weights_and_dummy_loads_are_silent(tmp_path, options):
    def scenario():
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        config = transformers.Qwen3Config(
            **sizes, **heads, vocab_size=256, tie_word_embeddings=True
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        llm = driver.start(str(tmp_path), skip_tokenizer_init=True, **options)
        return driver.run(llm, [Job("only", prompt(0, 9), 2)]) and infersan.check(llm)

    report = trial(scenario, "1").report
    assert [each for each in report["violations"] if each["invariant"] == RULE] == []
    assert report["checks"][RULE]


def test_a_loader_may_call_compiled_code():
    def scenario():
        with _Writes():
            return torch.compile(lambda x: x.mul_(2), fullgraph=True, backend="eager")(
                torch.ones(1)
            )

    assert isolated(lambda: scenario().item()) == 2


def test_with_infersan_off_check_says_so():
    def scenario():
        llm = driver.start(models.tiny("llama"))
        with pytest.warns(UserWarning, match="INFERSAN is off"):
            return infersan.check(llm)

    assert isolated(scenario, env={"INFERSAN": "0"}) == []
    with pytest.raises(TypeError, match="LLM or LLMEngine"):
        infersan.check("a model")
