"""The module that `model.reference` names, in each family of models."""

import pytest

from lab.scenarios.departures import misplaced


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "impl"),
    [
        ("qwen3", "auto"),
        ("qwen2", "transformers"),
        ("gemma3_text", "auto"),
        ("gemma3_text", "transformers"),
        ("granite", "auto"),
        ("glm4", "auto"),
        ("glm4_moe", "auto"),
    ],
)
def test_a_wrong_weight_is_blamed_on_its_own_module(family, impl, dtype):
    wrong, tried = misplaced(family, impl, dtype)
    assert wrong == {} and tried > 20
