"""`infersan probe` against dead models, and against healthy ones that look a little like them."""

import json
import math
import zlib

import pytest

from infersan.cli import main
from tests.unit.openai_server import score, serving

SMALL = "--rounds=1", "--max-tokens=3", "--prompt-tokens=200", "--concurrency=2", "--seed=1"
NOT_JSON = "Out of range float values are not JSON compliant"
IGNORES = "does not depend on its input"


@pytest.fixture
def probe(capsys):
    def run(*arguments):
        code = main(["probe", "--json", "--min-concurrency=1", *SMALL, *arguments])
        outcome = json.loads(capsys.readouterr().out)
        return code, outcome["servers"][0] | outcome

    return run


def uniform(logprob):
    return lambda _: dict.fromkeys("!abcd", logprob)


def on_logprobs(status, message):
    return lambda body, _: body.get("logprobs") and (status, message)


def reciting(text):
    """Says the text whatever it is asked, though its runner-up depends on the context."""

    def model(context):
        said = max(n for n in range(len(text)) if context.endswith(text[:n]))
        return {text[said]: -0.01, "~": -5 - zlib.crc32(context.encode()) % 100 / 10}

    return model


def thinking(context):
    opening = "<Okay, so"
    return score(context) if opening in context else reciting(opening)(context)


STUCK = uniform(math.nan)
DEAD = {
    "uniform": ({"model": uniform(-5.5)}, "uniform"),
    "uniform, in chats": ({"model": uniform(-5.5), "completions": False}, "uniform"),
    "NaN": ({"model": STUCK}, "NaN or infinite"),
    "null": ({"model": uniform(None)}, "NaN or infinite"),
    "clamped": ({"model": uniform(-9999.0)}, "NaN or infinite"),
    "500": ({"model": STUCK, "fails": on_logprobs(500, "oops")}, "logprobs fails (HTTP 500)"),
    "400": ({"model": STUCK, "fails": on_logprobs(400, NOT_JSON)}, "logits are NaN or"),
    "400 that says NaN": ({"fails": on_logprobs(400, f"{NOT_JSON}: nan")}, "logits are NaN"),
    "always failing": ({"fails": lambda *_: (500, "NaN in the logits")}, "logits are NaN"),
    "no logprobs": ({"model": STUCK, "logprobs": False}, "one token, repeated"),
    "a long token": ({"model": lambda _: {" the": 0}, "logprobs": False}, "one token, repeated"),
    "a stuck sampler": ({"model": lambda text: {"!": -9.0} | score(text)}, "one token, repeated"),
    "no attention": ({"model": lambda text: score(text[-1:])}, "same tokens and logprobs"),
    "one answer": ({"model": reciting("Sorry, no."), "logprobs": False}, IGNORES),
}


@pytest.mark.parametrize("name", DEAD)
def test_a_dead_model_fails_and_the_cause_is_named(probe, name):
    settings, cause = DEAD[name]
    with serving(**settings) as fake:
        code, found = probe(fake.url, "--workloads=short")
    assert (code, found["clean"], found["rules_out"]) == (1, 0, None)
    assert found["verdict"].startswith("The model is dead") and cause in found["verdict"]


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_dead_model_is_not_batch_invariant(probe, logprobs):
    with serving(model=uniform(-5.5), logprobs=logprobs) as fake:
        code, found = probe(fake.url, "--soak=1")
    assert code == 1 and found["dead"]


def test_a_comparison_names_the_server_whose_model_is_dead(probe):
    with serving() as first, serving(**DEAD["500"][0]) as second:
        code, found = probe(first.url, second.url, "--workloads=short")
    assert code == 1 and found["verdict"].startswith("The second server's model is dead")


def test_a_model_that_dies_during_the_probe_is_found(probe):
    def is_dead():
        return "Once upon" in fake.prompts

    def fails(body, _):
        return is_dead() and body.get("logprobs") and (500, "oops")

    with serving(model=lambda text: (STUCK if is_dead() else score)(text), fails=fails) as fake:
        code, found = probe(fake.url, "--workloads=short")
    assert code == 1 and found["errors"] and "one token, repeated" in found["dead"]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": lambda text: (uniform(-5.5) if "Paris" in text else score)(text)},
        {"fails": lambda _, prompt: "Paris" in prompt and (500, f"{NOT_JSON}: nan")},
    ],
    ids=["uniform", "NaN"],
)
def test_a_model_that_is_dead_for_one_prompt_is_corrupt(probe, settings):
    with serving(**settings) as fake:
        code, found = probe(fake.url, "--workloads=short")
    assert code == 1 and found["corrupt"] and found["clean"]
    named = {each["request"] for each in found["findings"] if each["judgement"] == "degenerate"}
    assert named == {"short-6"}


HEALTHY = {
    "refuses logprobs": {"fails": on_logprobs(400, "logprobs are not supported")},
    "fails on logprobs": {"fails": on_logprobs(500, "Internal Server Error")},
    "cannot send -inf": {"fails": on_logprobs(500, f"{NOT_JSON}: -inf")},
    "echoes a NaN": {"fails": lambda body, _: body.get("echo") and (500, f"{NOT_JSON}: nan")},
    "one opening": {"model": thinking, "completions": False, "logprobs": False},
    "one label": {"model": reciting("safe."), "completions": False},
    "repeats its prompt's end": {"model": lambda text: {text[-1]: 0}, "logprobs": False},
    "logprobs after sampling": {"model": lambda text: {next(iter(score(text))): 0, "~": -9999}},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_is_not_taken_for_a_dead_one(probe, name):
    with serving(**HEALTHY[name]) as fake:
        code, found = probe(fake.url, "--workloads=short")
    assert (code, found["dead"]) == (0, None), found


@pytest.mark.parametrize(
    ("settings", "doubt"),
    [
        ({"fails": on_logprobs(500, NOT_JSON)}, "NaN or infinite"),
        ({"fails": lambda *_: (500, "out of memory")}, "completes neither"),
        ({"model": reciting("safe."), "completions": False, "logprobs": False}, "same answer"),
    ],
)
def test_what_may_be_dead_or_healthy_gets_no_verdict(probe, settings, doubt):
    with serving(**settings) as fake:
        code, found = probe(fake.url, "--workloads=short")
    assert code == 3 and doubt in found["verdict"], found


def test_an_error_that_quotes_the_prompt_is_no_nan(probe, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("Hello\n" + "Is a float NaN? " * 50)
    with serving() as fake:
        code, found = probe(fake.url, "--prompts", str(path))
    assert code == 3 and not found["findings"]
