"""The yardstick of replays, and the search for the first module that departs."""

import numpy as np
import pytest

from infersan.events.replay import NewAuditor, Readings, Replayed
from infersan.invariants.model.departure import compare_modules
from infersan.invariants.model.tolerance import LIMIT, SPIKE, Tolerance, errors

STATES = np.random.default_rng(0).normal(size=(32, 32))
MODULES = ["embed_tokens"] + [
    f"layers.{n}{role}" for n in range(3) for role in (".input_layernorm", ".mlp", "")
]


def tolerance(*, has_choices=False):
    return Tolerance(NewAuditor(0, "bfloat16", has_choices, False, False, None))


def test_an_error_is_the_larger_of_the_states_and_the_logprobs():
    served = Readings(5, STATES, np.array([-np.inf, np.nan, -3.0, *[0.0] * 29]))
    replayed = Readings(5, STATES[:4] / 1.1, np.array([-np.inf, -1.0, -8.0, 0.0]))
    assert errors(served, replayed) == pytest.approx([0.1, 2, 0.5, 0.1])


def test_single_tokens_count_only_where_no_expert_can_have_moved_them():
    apart = np.full(32, 0.01)
    apart[[3, 9, 20]] = 0.9, 1.2, 0.8
    assert tolerance(has_choices=True).suspect(apart) is None
    assert tolerance().suspect(apart)[:2] == ([9], SPIKE)
    apart[20:] = 0.06
    assert tolerance(has_choices=True).suspect(apart).limit == LIMIT


def test_the_noise_is_capped_and_then_frozen():
    wild, calm = tolerance(), tolerance()
    for _ in range(4):
        wild.calibrate("rechunked", [0.9])
        calm.calibrate("rechunked", [0.02])
    for _ in range(20):
        calm.calibrate("rechunked", [0.04])
    assert (wild.noise, calm.noise) == (wild.cap, 0.02)


@pytest.mark.parametrize(
    ("error", "own_noise", "is_confirmed"),
    [(0.1, 0.01, True), (0.1, 0.03, False), (0.3, 0.2, False), (0.3, 0.1, True), (1.0, 0.9, True)],
)
def test_a_suspect_is_excused_by_its_own_noise_but_not_by_any(error, own_noise, is_confirmed):
    assert tolerance().exceeds(error, LIMIT, own_noise) == is_confirmed


@pytest.mark.parametrize(
    ("scales", "since", "blamed"),
    [
        ({}, "layers.1.mlp", "layers.1.mlp; the last that agrees is layers.1.input_layernorm"),
        ({}, "embed_tokens", "embed_tokens"),
        ({}, "", "the output head; the last that agrees is layers.2"),
        # These are scaled on the other side of their ends, which is no fault.
        ({"embed_tokens": 11, ".mlp": 4}, "layers.2.input_layernorm", "layers.2.input_layernorm;"),
    ],
)
def test_the_first_module_to_depart_is_blamed(scales, since, blamed):
    def output(index, name):
        scale = next((its for end, its in scales.items() if name.endswith(end)), 1)
        return (STATES * scale * (1.1 if since in MODULES[: index + 1] else 1))[:, None]

    engine = {f"language_model.model.{n}": output(i, n) for i, n in enumerate(MODULES)}
    replayed = Replayed(1, "as loaded", None, engine, dict.fromkeys(engine, 8), None, False, True)
    exact = {f"model.{name}": STATES for name in MODULES}
    rounded = dict.fromkeys(exact, STATES * 1.004)
    assert compare_modules(replayed, exact, rounded, dict.fromkeys(exact, 8)).blamed.startswith(
        blamed
    )


def blame(engine, exact):
    """Each maps a module's name to its output's scale, or to its output."""
    ours, theirs = (
        {name: its if np.ndim(its) else STATES * its for name, its in side.items()}
        for side in (engine, exact)
    )
    modules = {name: its[:, None] for name, its in ours.items()}
    replayed = Replayed(1, "as loaded", None, modules, dict.fromkeys(ours, 8), None, False, True)
    return compare_modules(replayed, theirs, theirs, dict.fromkeys(theirs, 8)).blamed


@pytest.mark.parametrize(
    ("embedded", "blamed"),
    [
        (1, "embed_tokens; the first layer gets it at 0.1 times"),
        (10, "layers.0.norm"),
    ],
)
def test_the_embeddings_scale_is_judged_where_the_first_layer_gets_them(embedded, blamed):
    engine = {"embed_tokens": 1, "layers.0, ahead of norm": embedded, "layers.0.norm": 2}
    exact = {"embed_tokens": 10, "embedded": 10, "layers.0.norm": 1}
    assert blame(engine, exact).startswith(blamed)


def test_a_module_of_other_meaning_is_excused_in_a_layer_that_is_late_or_faulty():
    exact = dict.fromkeys([*MODULES[:-2], "layers.2.mlp.gate", "layers.2.mlp", "layers.2.post"], 1)
    engine = exact | {"layers.2.mlp.gate": STATES[:, ::-1], "layers.2.post": 1.1}
    assert blame(engine, exact).startswith("layers.2.post;")
    assert blame(engine | {"layers.2.mlp": 1.1}, exact).startswith("layers.2.mlp.gate;")
