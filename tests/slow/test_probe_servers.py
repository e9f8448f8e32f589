"""`infersan probe` on real servers. Run with -s to see each result."""

import pytest

from lab import probing
from lab.faults import unnamed
from lab.probing import probe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF = "--rounds=1", "--max-tokens=12"
SHORT = *BRIEF, "--workloads=short"


def shown(title, found):
    facts = ("seconds", "flips", "noise", "largest_accepted_drift", "tolerance", "not_covered")
    kinds = sorted({each["judgement"] for each in found["findings"]})
    print(f"\n{title}: {found['verdict']}", kinds, {key: found[key] for key in facts}, flush=True)
    return found


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with probing.server(tmp_path_factory.mktemp("probe")) as started:
        yield started


def test_a_healthy_server_passes_twenty_runs_of_twenty(server):
    assert [shown("healthy", probe(server.url))["exit_code"] for _ in range(20)] == [0] * 20


@pytest.mark.parametrize("fault", unnamed.NAMES)
def test_a_fault_is_found_from_outside(server, fault):
    with server.fault(fault):
        found = shown(fault, probe(server.url, "--seed=1", "--time-budget=900"))
    assert found["exit_code"] == 1
    assert bool(found["dead"]) == (fault in unnamed.DEAD)
    assert fault != "stale_position" or found["corrupt"] > found["clean"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_trained_model_passes_with_tool_calls(tmp_path, dtype):
    flags = f"--dtype={dtype}", "--enable-auto-tool-choice", "--tool-call-parser=hermes"
    with probing.server(tmp_path, *flags, model=SMOL) as smol:
        found = shown(dtype, probe(smol.url, *BRIEF, "--prompt-tokens=128", "--timeout=600"))
    assert found["exit_code"] == 0 and found["abilities"]["tools"], found


def test_a_required_path_must_have_run_during_the_probe(tmp_path):
    flags = "--num-gpu-blocks-override=18", "--max-model-len=256"
    with probing.server(tmp_path, *flags, env={"INFERSAN": "1"}) as tight:
        crowded = "--workloads=lengths", "--rounds=2", "--min-concurrency=2"
        ran = shown("preemption", probe(tight.url, *crowded, "--require", "Preemption,", "eager"))
        # The counter is above zero now, but these requests are too small to move it.
        idle = shown("no preemption", probe(tight.url, *SHORT, "--require=preemption,full graph"))
    assert ran["exit_code"] == 0 and ran["paths"]["preemption"], ran
    assert (idle["exit_code"], idle["missing_paths"]) == (3, ["preemption", "full"])


def test_no_path_can_be_required_of_a_server_without_infersan(server):
    found = probe(server.url, *SHORT, "--require=eager")
    assert found["exit_code"] == 3 and "has no infersan metrics" in found["verdict"]


@pytest.mark.parametrize("limit", ["--max-num-queued-reqs=3", "--max-num-seqs=2"])
def test_a_limited_server_gets_no_verdict_in_a_comparison(server, tmp_path, limit):
    with probing.server(tmp_path, limit) as limited:
        found = shown(limit, probe(server.url, limited.url, *SHORT))
    assert found["exit_code"] == 3 and "the loads differ" in found["verdict"]
    assert found["comparison"]["difference"] is None


def test_equal_servers_get_a_verdict(server):
    found = shown("equal", probe(server.url, server.url, *SHORT))
    assert found["exit_code"] == 0 and found["comparison"]["difference"]


def test_the_soak_sees_that_a_cpu_is_not_batch_invariant(server):
    found = shown("soak", probe(server.url, "--soak=3"))
    assert found["exit_code"] == 1 and found["checks"]["bitwise"]
