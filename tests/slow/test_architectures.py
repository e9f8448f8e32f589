"""What `python -m lab.architectures` found: defects of vLLM, and differences that are none."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from infersan.reference import differences, runner
from infersan.reference.settings import Choices, NotCoveredError
from infersan.reference.verdict import judge
from lab.architectures import comparison, tiny
from lab.engines.versions import VLLM
from lab.isolate import isolated

pytestmark = pytest.mark.skipif(VLLM < (0, 36), reason="older releases were not swept")


def serve(folder: Path) -> comparison.Served:
    return isolated(comparison.serve, folder, "float32", env={"INFERSAN": "0"})


def outcome(folder: Path, served: comparison.Served) -> str:
    scores = runner.score(folder, served.passages, Choices(dtype="float32"))
    return judge(served.logprobs, scores).outcome


@pytest.mark.parametrize(
    ("model_type", "architecture", "ignored"),
    [
        # `CPURouter` drops the bias of a softmax router that has no groups.
        ("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", "e_score_correction_bias"),
        # Only the multimodal class looks up these embeddings and passes them on.
        ("gemma3n_text", "Gemma3nForCausalLM", "embed_tokens_per_layer"),
    ],
)
def test_vllm_serves_as_if_a_weight_were_zero(model_type, architecture, ignored, tmp_path):
    tiny.write(tmp_path, model_type, architecture)
    served = serve(tmp_path)
    assert outcome(tmp_path, served) == "differs"

    weights = load_file(tmp_path / "model.safetensors")
    weights |= {name: torch.zeros_like(its) for name, its in weights.items() if ignored in name}
    save_file(weights, tmp_path / "model.safetensors")
    assert outcome(tmp_path, served) == "agrees"


@pytest.mark.parametrize(
    ("model_type", "architecture", "settings", "reason"),
    [
        ("cohere2", "Cohere2ForCausalLM", {"sliding_window": 8, "logit_scale": 1.0}, "wider"),
        ("deepseek_v2", "DeepseekV2ForCausalLM", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("llama4_text", "Llama4ForCausalLM", {"floor_scale": 4}, "scales attention"),
        ("llama", "LlamaForCausalLM", {"sliding_window": 48}, "sliding_window"),
    ],
)
def test_a_known_difference_is_not_covered_and_would_be_a_false_alarm(
    model_type, architecture, settings, reason, tmp_path, monkeypatch
):
    tiny.write(tmp_path, model_type, architecture, **settings)
    served = serve(tmp_path)
    with pytest.raises(NotCoveredError, match=reason):
        outcome(tmp_path, served)

    monkeypatch.setattr(differences, "check", lambda *_: None)
    assert outcome(tmp_path, served) == "differs"
