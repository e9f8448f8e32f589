"""The reference runner against plain `from_pretrained`."""

import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from infersan.reference import attention, head
from infersan.reference.checkpoint import cost, locate
from infersan.reference.runner import score
from infersan.reference.settings import Choices, NotCoveredError, Passage
from infersan.reference.tensors import ALL, Tensors
from infersan.reference.verdict import judge
from lab import models
from lab.models import adapters, checkpoints

LONG, SHORT = Passage(models.prompt(1, 150), 20), Passage(models.prompt(2, 9), 0)
FLOAT32 = Choices(dtype="float32")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "deepseek_v3": checkpoints.MLA,
    "llama": {"tie_word_embeddings": True, "shard": "200KB"},
    "gemma2": {"head_dim": 32, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granitemoe": EXPERTS | {"logits_scaling": 4.0},  # stacked experts
    "gpt_oss": EXPERTS | {"head_dim": 32, "sliding_window": 16},  # sinks, and experts with biases
    "llama4_text": EXPERTS | {"head_dim": 32, "intermediate_size_mlp": 64},  # all experts at once
    "gpt2": {},
    "phi": {},  # a head with a bias
    "modernbert-decoder": {
        "pad_token_id": 0,
        "bos_token_id": 0,
    },  # a head that is named the decoder
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a tiny model crosses the boundaries that a real one does."""
    monkeypatch.setattr(attention, "_SCORES_AT_A_TIME", 40_000)
    monkeypatch.setattr(head, "_WORDS_AT_A_TIME", 100)
    monkeypatch.setattr(head, "_ROWS_AT_A_TIME", 50)


@pytest.fixture
def llama() -> Path:
    return Path(models.tiny("llama"))


def assert_scores_like(folder, oracle, choices=FLOAT32, **options):
    scores = score(Path(folder), [LONG, SHORT], choices)
    for passage, one in zip((LONG, SHORT), scores, strict=True):
        expected = checkpoints.logprobs(oracle, passage.tokens, passage.start, **options)
        numpy.testing.assert_allclose(one.exact.logprobs, expected, atol=1e-4)
    return scores[0]


def yardstick(scores) -> float:
    return float(numpy.abs(scores.rounded.logprobs - scores.exact.logprobs).mean())


@pytest.mark.parametrize("kind", [kind for kind in models.KINDS if kind != "linear"])
def test_lab_models_score_as_in_transformers(kind):
    assert (
        1e-3 < yardstick(assert_scores_like(models.tiny(kind), models.tiny(kind), Choices())) < 0.2
    )


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_score_as_in_transformers(kind, tmp_path):
    folder = checkpoints.write(tmp_path, kind, **ARCHITECTURES[kind])
    assert 1e-4 < yardstick(assert_scores_like(folder, folder, Choices())) < 0.2


def test_block_fp8_is_dequantized_and_its_activations_are_rounded(tmp_path):
    source = checkpoints.write(tmp_path / "source", "deepseek_v3", **checkpoints.MLA)
    assert yardstick(assert_scores_like(*checkpoints.fp8_blocks(source, tmp_path, 32))) > 0.01


@pytest.mark.parametrize(
    ("preset", "layout", "rounds_activations"),
    [
        ("FP8", "float-quantized", True),
        ("FP8_DYNAMIC", "float-quantized", True),
        ("W8A8", "int-quantized", True),
        ("W4A16", "pack-quantized", False),
        ("W4A16_ASYM", "pack-quantized", False),
        ("NVFP4", "nvfp4-pack-quantized", True),
    ],
)
def test_compressed_tensors_are_dequantized(preset, layout, rounds_activations, tmp_path):
    pair = checkpoints.compressed(Path(models.tiny("moe")), tmp_path, preset, layout)
    size = yardstick(assert_scores_like(*pair))
    assert 0.005 < size < 1 if rounds_activations else size == 0


def test_each_passage_gets_its_own_adapter(llama, tmp_path):
    folders = [adapters.write(str(llama), tmp_path / f"adapter{seed}", seed) for seed in (1, 2)]
    merged = [adapters.merge(str(llama), tmp_path / f"merged{seed}", seed) for seed in (1, 2)]
    scores = score(llama, [Passage(SHORT.tokens, 0, one) for one in (*folders, "")], FLOAT32)
    for one, oracle in zip(scores, (*merged, llama), strict=True):
        expected = checkpoints.logprobs(oracle, SHORT.tokens, 0)
        numpy.testing.assert_allclose(one.exact.logprobs, expected, atol=1e-4)
        assert yardstick(one) == 0


def test_an_adapter_that_cannot_be_applied_in_full_is_not_covered(llama, tmp_path):
    passage = Passage(SHORT.tokens, 0, adapters.write(str(llama), tmp_path, 1))
    file = tmp_path / "adapter_model.safetensors"
    save_file(
        load_file(file) | {"base_model.model.lm_head.lora_A.weight": torch.ones(8, 128)}, file
    )
    with pytest.raises(NotCoveredError, match="lm_head"):
        score(llama, [passage], FLOAT32)


def test_the_yardstick_has_the_chosen_rounding_and_no_other(llama):
    def size(**choices):
        return yardstick(assert_scores_like(llama, llama, Choices(**choices)))

    assert size(dtype="float32") == 0
    assert 0 < 4 * size(dtype="float16") < size(dtype="bfloat16")
    assert size(dtype="float32", kv_cache_dtype="fp8") > 2 * size(dtype="bfloat16")
    assert size(dtype="float32", quantization="fp8") > 2 * size(dtype="bfloat16")


def test_plain_bfloat16_agrees_and_a_wrong_weight_differs(llama, tmp_path):
    scores = score(llama, [LONG], Choices(dtype="bfloat16"))
    wrong = {"model.layers.1.input_layernorm.weight": torch.full([128], 1.2)}
    for folder, outcome in (
        (llama, "agrees"),
        (checkpoints.rewrite(llama, tmp_path / "wrong", wrong), "differs"),
    ):
        served = checkpoints.logprobs(folder, LONG.tokens, LONG.start, dtype=torch.bfloat16)
        assert judge([served], scores).outcome == outcome


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 500.0},
    ],
)
def test_a_rotary_override_applies_to_both_runs(llama, overrides):
    rotary = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    choices = Choices(dtype="float32", overrides=overrides)
    assert yardstick(assert_scores_like(llama, llama, choices, rope_parameters=rotary)) == 0


def test_modules_come_in_the_order_in_which_they_ended(llama):
    (scores,) = score(llama, [LONG], FLOAT32, reduce=lambda rows: rows[:, :3].numpy())
    network = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    expected = {}
    for name, module in network.named_modules():
        if name.startswith("model.") and "rotary" not in name:
            module.register_forward_hook(lambda _, __, out, n=name: expected.update({n: out}))
    network.model.layers[0].register_forward_pre_hook(lambda _, x: expected.update(embedded=x))
    with torch.no_grad():
        network(torch.tensor([LONG.tokens]))
    assert list(scores.exact.modules) == list(scores.rounded.modules) == list(expected)
    for name, output in expected.items():
        rows = (output[0] if isinstance(output, tuple) else output)[0, LONG.start : -1, :3]
        numpy.testing.assert_allclose(scores.exact.modules[name], rows, atol=1e-4)
    numpy.testing.assert_array_equal(scores.exact.hidden, scores.exact.modules["model.norm"])


def test_each_weight_is_read_once_and_an_idle_expert_never(tmp_path, monkeypatch):
    folder = checkpoints.write(tmp_path, "deepseek_v3", **checkpoints.MLA)
    reads, read, stages = Counter(), Tensors.read, []

    def counted(self, name, rows=ALL):
        reads[name] += ".layers." in name
        return read(self, name, rows)

    monkeypatch.setattr(Tensors, "read", counted)
    score(folder, [LONG, SHORT, SHORT], Choices(), progress=lambda *stage: stages.append(stage))
    assert max(reads.values()) == 1
    assert stages == [(0, 3), (1, 3), (2, 3), (3, 3)]
    reads.clear()
    score(folder, [Passage([1, 2], 0)], FLOAT32)
    assert sum(".experts." in name for name in reads) == 2 * 3


@pytest.mark.parametrize(
    ("kind", "tensors", "settings", "reason"),
    [
        ("llama", {"model.norm.weight": None}, {}, "lacks model.norm.weight"),
        ("llama", {"lm_head.weight": None}, {}, "lacks lm_head.weight"),
        ("moe", {"model.layers.1.block_sparse_moe.experts.2.w1.weight": None}, {}, "missing"),
        ("moe", {"model.layers.1.block_sparse_moe.experts.2.w2.weight": None}, {}, "shape"),
        ("llama", {"model.norm.weight": torch.full([128], torch.nan)}, {}, "not finite"),
        ("llama", {}, {"intermediate_size": 64}, "shape"),
        ("llama", {}, {"tie_word_embeddings": True}, "two different tensors"),
        ("llama", {}, {"vocab_size": 8}, "vocabulary"),
        ("llama", {}, {"model_type": "unheard"}, "does not know the model type unheard"),
        ("llama", {}, {"hidden_act": "unheard"}, "could not build"),
        ("llama", {}, {"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ("llama", {}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "by design"),
        ("llama", {}, {"prefix_lm": True}, "not causal"),
        ("llama", {}, {"sliding_window": 8}, "beyond 8 tokens, transformers ignores"),
        ("llama", {}, {"logit_scale": 0.25}, "ignores the config's logit_scale"),
        ("llama", {}, {"final_logit_softcapping": 30.0}, "ignores the config's final_logit"),
        ("llama", {}, {"architectures": ["GraniteForCausalLM"]}, "names GraniteForCausalLM"),
        ("llama", {"model.layers.1.self_attn.q_proj.bias": torch.ones(128)}, {}, "has no use"),
    ],
)
def test_what_cannot_be_run_is_not_covered(kind, tensors, settings, reason, tmp_path):
    folder = checkpoints.rewrite(Path(models.tiny(kind)), tmp_path / "model", tensors, **settings)
    with pytest.raises(NotCoveredError, match=reason):
        score(folder, [SHORT], Choices())


def test_what_no_implementation_reads_leaves_a_model_covered(llama, tmp_path):
    tensors = {
        "model.layers.2.eh_proj.weight": torch.ones(4, 4),  # a drafter's
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.0.self_attn.k_scale": torch.ones(1),
    }
    settings = {"architectures": ["LLaMAForCausalLM"], "logit_scale": 1, "sliding_window": 150}
    assert_scores_like(checkpoints.rewrite(llama, tmp_path / "model", tensors, **settings), llama)


def test_a_mistral_whose_layers_differ_in_their_windows_is_run_as_such(tmp_path):
    mixed = Path(models.tiny("mixed"))
    settings = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    assert_scores_like(checkpoints.rewrite(mixed, tmp_path / "model", {}, **settings), mixed)


@pytest.mark.parametrize("choice", ["dtype", "kv_cache_dtype", "quantization"])
def test_an_unknown_rounding_is_not_covered(llama, choice):
    with pytest.raises(NotCoveredError, match="unheard"):
        score(llama, [SHORT], Choices(**{choice: "unheard"}))


def test_remote_code_runs_only_when_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = checkpoints.rewrite(llama, tmp_path / "own", {}, model_type="own", auto_map=classes)
    (folder / "own.py").write_text(
        "import transformers\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(NotCoveredError, match="not trusted"):
        score(folder, [SHORT], Choices())
    assert not (tmp_path / "ran").exists()
    assert_scores_like(folder, llama, Choices(trust_remote_code=True))


def test_an_interrupted_call_leaves_nothing_behind(llama):
    def interrupt(done, _):
        if done:
            raise KeyboardInterrupt

    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        score(llama, [LONG, SHORT], Choices(), progress=interrupt)
    assert threading.active_count() == before
    assert_scores_like(llama, llama)


def test_a_hub_name_is_found_in_the_local_cache_only(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--lab--llama" / "snapshots" / ("a" * 40)
    shutil.copytree(llama, snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    assert locate("lab/llama") == locate("lab/llama", snapshot.name) == snapshot
    for name, revision in (("lab/llama", "v2"), ("lab/other", None), ("/no/such/folder", None)):
        with pytest.raises(NotCoveredError, match="neither a folder nor"):
            locate(name, revision)
    weights = snapshot / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(NotCoveredError, match="cut short"):
        locate("lab/llama")


def test_locating_and_costing_import_no_torch(llama):
    program = (
        "import sys, infersan.reference.verdict, infersan.reference.checkpoint as c\n"
        "c.cost(c.locate(sys.argv[1]), 100)\n"
        "try: c.locate('lab/absent')\n"
        "except c.NotCoveredError: print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, llama], text=True) == "set()\n"
    assert cost(llama, 100).read_bytes == sum(
        tensor.nbytes for tensor in load_file(llama / "model.safetensors").values()
    )
