"""`model.replay` in servers of several processes, and with vLLM's features."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import models
from lab.engines import disaggregated, driver, hosts, parallel
from lab.engines.disaggregated import Options, eventually
from lab.engines.driver import Job
from lab.engines.parallel import DP, EP, PP, TP, first
from lab.engines.versions import runners
from lab.faults import model as faults
from lab.features import unchanged
from lab.models import adapters, encoders
from lab.scenarios.audits import ANSWER, crowd, served
from lab.trial import trial
from lab.watch import scrape

V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
ON = {**V2, "INFERSAN": "contain", "INFERSAN_AUDIT": "20%"}
RULE = "model.replay"
NGRAM = pytest.mark.skipif(not runners()[0].has_ngram, reason="the V2 runner lacks it")
LAYOUTS = {
    "alone": ("llama", []),
    "tp": ("llama", [TP]),
    "pp": ("llama", [PP]),
    "dp": ("llama", DP),
    "ep": ("moe", [*DP, EP]),
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    kind, args = LAYOUTS[request.param]
    if DP[0] not in args:
        yield kind, args
    elif hosts.obstacle():
        pytest.skip(hosts.obstacle())
    else:
        with hosts.alone() as host, host.entered():
            yield kind, args


def wave(engine, tag):
    """Returns whether every answer was right."""
    jobs = crowd(tag)
    right = [engine.right(job.prompt, ANSWER) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        replies = pool.map(lambda job: engine.complete(job.name, job.prompt, ANSWER), jobs)
        return [reply.tokens for reply in replies] == right


def audited(side, least):
    def look():
        time.sleep(0.3)
        return side.report()["audits"]["clean"] >= least

    return eventually(look, 60)


def test_a_healthy_server_is_audited_while_it_serves(layout, tmp_path):
    kind, args = layout
    with parallel.engine(tmp_path, *args, kind=kind, env=ON) as engine:
        for waves in range(1, 31):  # ranks that share experts replay only when busy
            assert wave(engine, f"{waves}")
            if waves >= 4 and (EP not in args or engine.report()["audits"]["clean"] >= 4):
                break
        assert audited(engine, 4)
        series = scrape(engine.server.url)
        assert engine.metric("vllm:request_success_total") == 4 * waves
        assert engine.stop() is not None
    report = engine.report()
    assert (report["violations"], report["internal_errors"]) == ([], 0)
    assert report["audits"]["busy_seconds"] > 0 and not report["audits"]["inconclusive"]
    assert series["audits_total{clean}"] >= 4 and series["audit_rules_out"] < 0.75
    assert series["audit_error_total{eager}"] / series["audited_tokens_total{eager}"] < 1e-5


def test_a_decode_kernel_that_is_off_is_traced_to_its_layer(layout, tmp_path):
    kind, args = layout
    env = {**ON, "INFERSAN": "1", "LAB_FAULT": "lab.faults.model:decode_kernel"}
    with parallel.engine(tmp_path, *args, kind=kind, env=env) as engine:
        for n in range(30 if EP in args else 1):  # ranks that share experts replay only when busy
            if not engine.report()["violations"]:
                wave(engine, f"{n}")
        violation = first(engine.report, RULE)
    assert "first differ in model.layers.1.self_attn" in violation["details"][0]


@pytest.mark.parametrize("seconds", [0.5, 3600], ids=["slow", "hung"])
def test_an_idle_servers_replay_is_a_stall_only_if_a_step_of_it_hangs(tmp_path, seconds):
    env = {**ON, "INFERSAN_STALL_SECONDS": "3", "LAB_FAULT_SECONDS": str(seconds)}
    env["LAB_FAULT"] = f"{faults.__name__}:slow_replays"
    with parallel.engine(tmp_path, env=env) as engine:
        engine.complete("one", models.prompt(1, 400), 8)
        if seconds < 3:
            assert audited(engine, 1) and engine.report()["violations"] == []
        else:
            assert first(engine.report, "step.progress", 15)["requests"] == []
            engine.kill()


def test_an_idle_server_audits_on_no_budget_and_a_pause_does_not_wait(tmp_path):
    env = {**ON, "INFERSAN_AUDIT": "1e-9", "VLLM_SERVER_DEV_MODE": "1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with parallel.engine(tmp_path, env=env) as engine:

        def post(route):
            with direct.open(f"{engine.server.url}/{route}", b"", timeout=20) as response:
                return json.loads(response.read() or "{}")

        engine.complete("one", models.prompt(1, 400), ANSWER)
        assert audited(engine, 1) and engine.report()["audits"]["busy_seconds"] < 0.1
        with engine.sent("cut", models.prompt(2, 100), 400):
            steps = engine.report()["steps"]
            assert eventually(lambda: engine.report()["steps"] > steps + 5)
            post("pause?mode=abort")
        post("reset_prefix_cache")
        post("resume")
        assert wave(engine, "after") and audited(engine, 4)
    report = engine.report()
    assert (report["violations"], report["internal_errors"]) == ([], 0)


@pytest.mark.parametrize("is_sound", [True, False], ids=["sound", "not-causal"])
def test_a_decode_server_audits_what_was_transferred(is_sound, tmp_path):
    """The producer has no infersan, so only a replay can tell that its KV is wrong."""
    fault = {} if is_sound else {"LAB_FAULT": "lab.faults.model:not_causal"}
    producer = Options(env={"INFERSAN": "0", **fault})
    with disaggregated.pair(tmp_path, env={**V2, "INFERSAN": "1"}, prefill=producer) as pair:
        for job in crowd(count=3):
            assert pair.ask(job.name, models.prompt(job.name, 100), ANSWER).status == 200
        if is_sound:
            assert audited(pair.consumer, 3) and pair.violations() == []
            assert pair.consumer.report()["audits"]["tokens"]["transfer"] == 3 * ANSWER
        else:
            violation = first(pair.consumer.report, RULE)
            assert violation["message"].endswith("on the path eager, transfer")
            assert "it lay in the request's cache" in violation["details"][0]


@pytest.mark.parametrize(
    "options",
    [
        *({"kind": kind} for kind in models.KINDS if kind not in ("gdn", "linear")),
        {"kind": "hybrid", "enable_prefix_caching": False},
        pytest.param({"kind": "hybrid", "speculative_config": driver.ngram(3)}, marks=NGRAM),
        pytest.param({"speculative_config": driver.ngram(3)}, marks=NGRAM),
        {"dtype": "bfloat16"},
        {"kind": "moe", "dtype": "bfloat16"},
        {"async_scheduling": False, "enable_prefix_caching": False},
    ],
    ids=lambda options: "-".join(f"{value}"[:12] for value in options.values()),
)
def test_healthy_models_pass(options):
    def scenario():
        rest = {name: value for name, value in options.items() if name != "kind"}
        model = models.tiny(options.get("kind", "llama"))
        llm = driver.start(model, max_num_batched_tokens=96, **rest)
        return [served(llm, crowd(f"{n}")) for n in range(2)]

    audits = unchanged(scenario, {**V2, "INFERSAN_AUDIT": "100%"}, (RULE,)).report["audits"]
    assert audits["clean"] >= 6 and audits["worst_score"] < 0.5


def test_a_request_is_replayed_with_its_own_adapter_unless_that_was_replaced(tmp_path):
    model = models.tiny("llama")
    paths = {seed: adapters.write(model, tmp_path / str(seed), seed) for seed in (1, 2)}

    def scenario():
        from vllm.lora.request import LoRARequest

        from lab.scenarios.audits import auditor_of

        llm = driver.start(model, enable_lora=True, max_loras=2, max_lora_rank=adapters.RANK)
        one, two = (LoRARequest(f"adapter-{n}", n, paths[n]) for n in (1, 2))
        served(llm, [*crowd("one", 2, lora=one), *crowd("two", 2, lora=two)])
        auditor_of(llm).due = float("inf")
        driver.run(llm, crowd("stale", 1, lora=one))
        llm.llm_engine.remove_lora(1)
        llm.llm_engine.add_lora(LoRARequest("adapter-1", 1, paths[2]))
        served(llm, [])

    run = trial(scenario, "1", V2)
    audits = run.report["audits"]
    assert run.violations == [] and audits["tokens"]["adapter"] == 4 * ANSWER
    assert (audits["clean"], audits["dropped"]) == (4, {"its adapter has changed": 1})


@pytest.mark.parametrize("is_sound", [True, False], ids=["sound", "faulty"])
def test_a_request_is_replayed_with_its_own_images(is_sound):
    text = [*encoders.words(1, 40), encoders.IMAGE_TOKEN, *encoders.words(2, 12)]

    def scenario():
        if not is_sound:
            faults.decode_kernel()
        llm = driver.start(encoders.llava())
        served(llm, [Job(f"{n}", encoders.prompt(text, n % 2 + 1), ANSWER) for n in range(3)])

    run = trial(scenario, "1", V2)
    assert run.report["audits"]["tokens"]["media"] == 3 * ANSWER
    assert [each["invariant"] for each in run.violations] == [RULE] * (not is_sound)


def test_a_request_is_replayed_with_its_own_embeddings():
    def scenario():
        import torch

        llm = driver.start(models.tiny("llama"), enable_prompt_embeds=True)
        rows = torch.randn(50, 128, generator=torch.Generator().manual_seed(0)) / 10
        return served(llm, [Job("embedded", {"prompt_embeds": rows}, ANSWER)])

    assert unchanged(scenario, V2, (RULE,)).report["audits"]["clean"] == 1
