"""weights.content on several ranks, on an engine apart, and on a server that is idle."""

import json
import os
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import LLM

import infersan
from infersan.instrument.values.loading import _Writes
from lab import models
from lab.engines import driver, parallel
from lab.engines.disaggregated import eventually
from lab.engines.driver import Job
from lab.engines.versions import VLLM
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


CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}
FORMATS = {
    "fp8": {"activation_scheme": "dynamic"},
    "compressed-tensors": {
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": CHANNELS}},
    },
}
NO_KERNEL = pytest.mark.skipif(VLLM <= (0, 30), reason="vLLM has no kernel for it on a CPU")
CHECKPOINTS = "fp8", pytest.param("compressed-tensors", marks=NO_KERNEL)


def start_quantized(folder, way, without=""):
    """A model with biases and a tied head, in one of `FORMATS` or quantized as it is loaded."""

    def quantize(out, values, scale, *_):
        out.copy_((values / scale).clamp(-448, 448))

    torch.ops._C.static_scaled_fp8_quant = quantize  # the wheel has it only for CUDA
    config = transformers.AutoConfig.from_pretrained(
        models.tiny("llama"), attention_bias=True, tie_word_embeddings=True
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if way in FORMATS:
        tensors = load_file(folder / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            size = tensors[name].abs()
            scale = (size.amax() if way == "fp8" else size.amax(1, keepdim=True)) / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale
        tensors.pop(without, None)
        save_file(tensors, folder / "model.safetensors")
        settings = {"quantization_config": {"quant_method": way, **FORMATS[way]}}
        (folder / "config.json").write_text(json.dumps(config.to_dict() | settings))
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    return driver.start(str(folder), quantization=way, **options)


@pytest.mark.parametrize("way", [*CHECKPOINTS, "fp8_per_tensor", "fp8_per_channel"])
def test_a_quantized_model_is_silent_until_it_is_damaged(tmp_path, way):
    def scenario():
        llm, found = start_quantized(tmp_path, way), []
        model = llm.apply_model(lambda model: model)[0]
        for n, act in enumerate(
            [
                lambda: None,
                lambda: llm.collective_rpc("reload_weights"),
                lambda: weights.flip_bit(model, 0x01),
            ]
        ):
            act()
            driver.run(llm, [Job(f"request-{n}", prompt(n, 9), 2)])
            found.append([each["message"] for each in infersan.check(llm)])
        return found

    run = trial(scenario, "contain")
    assert run.value == [[], [], [f'"{weights.TENSOR}" changed on rank 0 without an update']]
    assert [gap for gap in run.report["not_covered"] if gap["invariant"] == RULE] == []


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_weight_that_a_quantized_checkpoint_lacks_is_named(tmp_path, way):
    def scenario():
        return infersan.check(start_quantized(tmp_path, way, without=weights.TENSOR))

    (found,) = trial(scenario, "1").value
    assert found["message"] == f'no load has written "{weights.TENSOR}" on rank 0'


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
