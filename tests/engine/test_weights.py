"""weights.content and `infersan.check`, on an engine in the test's process."""

import pytest
import torch

import infersan
from infersan.instrument.kernels.weight_sums import BATCH_PARTS, Batch, parts
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import weights
from lab.isolate import isolated
from lab.scenarios import weights as scenarios
from lab.scenarios.defects import prompt
from lab.trial import trial


def sums(tensor):
    return [each.digest for each in Batch([("w", tensor, part) for part in parts(tensor)]).read()]


@pytest.mark.parametrize(("start", "end"), [(0, 64), (3, 1001), (5, 7), (8, 9)])
def test_each_byte_of_a_tensor_is_summed_and_no_other(start, end):
    def scenario():
        memory = torch.randint(256, (1024,), dtype=torch.uint8)
        before, noticed = sums(memory[start:end]), []
        for place in range(len(memory)):
            memory[place] ^= 1 << place % 8
            noticed += [place] * (sums(memory[start:end]) != before)
            memory[place] ^= 1 << place % 8
        return noticed

    assert isolated(scenario) == [*range(start, end)]


def test_a_batch_has_room_for_the_largest_parts():
    def scenario():
        tensor = torch.empty(1 << 23, dtype=torch.int64)
        (part,) = parts(tensor)
        return len(Batch([("w", tensor, part)] * BATCH_PARTS).read())

    assert isolated(scenario) == BATCH_PARTS


@pytest.mark.parametrize("mode", ["1", "contain"])
def test_a_damaged_weight_is_named_with_all_it_served_until_a_reload(runner, mode):
    run = trial(lambda: scenarios.damaged(weights.zero_rows), mode, runner.env)
    results, seen, right = (run.value[key] for key in ("results", "seen", "oracle"))
    assert seen["before"] == ([], "ok")
    (found,), status = seen["victim"]
    assert (found["invariant"], found["ranks"]) == ("weights.content", [0])
    assert weights.TENSOR in found["message"]
    assert (found["requests"], found["tokens_escaped"]) == (["victim"], scenarios.ANSWER)
    assert status == ("damaged" if mode == "contain" else "ok")
    (final,) = run.violations
    assert ([final], "ok") == seen["reloaded"]
    assert (final["requests"], final["victims"]) == (["victim", "later"], 2)
    assert final["tokens_escaped"] == len(results["victim"].tokens + results["later"].tokens)
    assert (results["later"].finish_reason == "error") == (mode == "contain")
    assert results["victim"].tokens != right == results["reloaded"].tokens


def test_updates_by_any_route_are_silent_and_a_lone_flipped_bit_is_none(runner):
    def scenario():
        llm, found = driver.start(models.tiny("llama"), enable_prefix_caching=False), []
        model = llm.apply_model(lambda model: model)[0]
        weight = model.get_parameter(weights.TENSOR)
        for n, route in enumerate(
            [
                lambda: llm.apply_model(weights.swap_rows),
                lambda: llm.collective_rpc(lambda worker: weights.swap_rows(worker.get_model())),
                lambda: model.load_weights([(weights.TENSOR, torch.randn(weight.shape))]),
                lambda: weight.data.neg_(),
                lambda: setattr(weight, "data", weight.data * 0.5),
                lambda: llm.collective_rpc("reload_weights"),
                lambda: weights.flip_bit(model),
            ]
        ):
            route()
            driver.run(llm, [Job(f"request-{n}", prompt(n, 9), 2)])
            found.append([v for v in infersan.check(llm) if v["invariant"] == "weights.content"])
        return found

    *updates, (flipped,) = trial(scenario, "1", runner.env).value
    assert updates == [[]] * 6
    assert (flipped["actual"], flipped["requests"]) == ("one bit has flipped", ["request-6"])


def findings(report):
    """The rule's violations, and whether it has declared a gap."""
    found, gaps = (
        [each for each in report[kind] if each["invariant"] == "weights.content"]
        for kind in ("violations", "not_covered")
    )
    return found, bool(gaps)


@pytest.mark.parametrize(
    ("damage", "verdict", "end"),
    [("scribble", "corruption", "error"), ("zero_rows", "hazard", "length")],
)
@pytest.mark.parametrize("has_call", [False, True], ids=["idle", "call"])
def test_wide_damage_to_an_idle_engine_is_named(has_call, damage, verdict, end):
    def scenario():
        llm = driver.start(models.tiny("llama"), enable_prefix_caching=False)
        model = llm.apply_model(lambda model: model)[0]
        driver.run(llm, [Job("before", prompt(0, 9), 2)])
        getattr(weights, damage)(model)
        if has_call:
            llm.collective_rpc(lambda worker: worker.rank)
        infersan.check(llm)
        return driver.run(llm, [Job("after", prompt(1, 9), 2)])["after"].finish_reason

    run = trial(scenario, "contain")
    (found,), _ = findings(run.report)
    assert (found["severity"], run.value) == (verdict, end)
    assert weights.TENSOR in found["message"]


def train(model, write):
    for weight in model.parameters():
        write(weight, weight + torch.randn_like(weight) * 1e-3)


UPDATES = {
    "data": lambda model: train(model, lambda weight, new: weight.data.copy_(new)),
    "one row": lambda model: model.get_parameter(weights.TENSOR).data[3].mul_(1.01),
    "parameter": lambda model: train(model, lambda weight, new: weight.copy_(new)),
    "pruning": lambda model: model.get_parameter(weights.TENSOR)[:48].zero_(),
    "load": lambda model: model.load_weights([(weights.TENSOR, torch.zeros(128, 256))]),
}


@pytest.mark.parametrize(
    ("routes", "has_gap"), [(["data", "one row"], True), (["parameter", "pruning", "load"], False)]
)
def test_a_trainer_may_write_while_requests_run(routes, has_gap):
    def scenario():
        llm = driver.start(models.tiny("llama"), enable_prefix_caching=False)
        model, step, due = llm.apply_model(lambda model: model)[0], llm.llm_engine.step, [*routes]

        def step_and_train():
            outputs = step()
            infersan.check(llm)
            if due:
                with torch.no_grad():
                    UPDATES[due.pop(0)](model)
            return outputs

        llm.llm_engine.step = step_and_train
        return driver.run(llm, [Job("rollout", prompt(0, 9), 8)])["rollout"].finish_reason

    run = trial(scenario, "contain")
    assert (run.value, findings(run.report)) == ("length", ([], has_gap))


def test_a_weight_that_the_loader_skips_is_named():
    name = "model.layers.0.input_layernorm.weight"

    def scenario():
        weights.never_loaded(name)
        return driver.run(driver.start(models.tiny("llama")), [Job("first", prompt(0, 9), 4)])

    run = trial(scenario, "contain")
    assert (run.value["first"].tokens, run.value["first"].finish_reason) == ([], "error")
    (found,) = run.violations
    assert (found["message"], found["requests"]) == (
        f'no load has written "{name}" on rank 0',
        ["first"],
    )
