"""`infersan probe` against a real `vllm serve` that has infersan off. tests/slow has the rest."""

import pytest

from lab import probing
from lab.engines.versions import VLLM
from lab.probing import probe

pytestmark = pytest.mark.skipif(VLLM < (0, 35), reason="tests/slow probes the older releases")

SHORT = "--rounds=1", "--max-tokens=7", "--prompt-tokens=300", "--concurrency=4", "--seed=1"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with probing.server(tmp_path_factory.mktemp("probe")) as started:
        yield started


def test_a_healthy_server_passes_every_judgement(server):
    found = probe(server.url, *SHORT, "--workloads=prefixes", "--min-concurrency=2")
    assert found["exit_code"] == 0, found
    assert set(found["checks"]) == {"alone", "prefill", "secret", "degenerate", "markup"}
    assert [name for name, can in found["abilities"].items() if not can] == ["tools"]


def test_a_colliding_prefix_hash_is_found_from_outside(server):
    with server.fault("colliding_hashes"):
        found = probe(server.url, *SHORT, "--workloads=prefixes")
    assert found["exit_code"] == 1, found
    assert "alone" in {each["judgement"] for each in found["findings"]}


@pytest.mark.parametrize(("fault", "cause"), [("zero_logits", "uniform"), ("nan_logits", "NaN")])
def test_a_dead_model_fails_and_the_cause_is_named(server, fault, cause):
    with server.fault(fault):
        found = probe(
            server.url, *SHORT, "--workloads=short", "--max-tokens=2", "--prompt-tokens=32"
        )
    assert found["exit_code"] == 1 and cause in found["dead"] and not found["clean"], found
