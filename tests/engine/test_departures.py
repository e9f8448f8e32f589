"""The module that `model.reference` names. `tests/slow` has more families of models."""

from lab.scenarios.departures import misplaced


def test_each_weight_of_a_mixture_of_experts_is_blamed_on_its_own_module():
    assert misplaced("glm4_moe", "auto", "bfloat16") == ({}, 25)
