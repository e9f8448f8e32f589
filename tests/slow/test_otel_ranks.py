import time

import pytest

from lab.collector import collector
from lab.engines import hosts, parallel
from lab.engines.disaggregated import eventually

ON = {"INFERSAN": "1", "OTEL_METRIC_EXPORT_INTERVAL": "300", "OTEL_TRACES_SAMPLER": "always_on"}


def test_a_forked_worker_sends_its_collective_violation_over_grpc(tmp_path):
    with collector(tmp_path) as otlp:
        env = ON | otlp.env("grpc") | {"INFERSAN_STALL_SECONDS": "3"}
        with parallel.engine(tmp_path, parallel.TP, env=env) as engine:
            engine.provoke("victim-skipped", "collective.stall")

            def culprits():
                spans = [span["attributes"] for span in otlp.received("infersan.violation")]
                return [s["infersan.ranks"] for s in spans if s["error.type"] == "collective.stall"]

            assert eventually(culprits, 30)[0] == [1]


def test_two_data_parallel_engines_send_one_set_of_metrics(tmp_path):
    if obstacle := hosts.obstacle():
        pytest.skip(obstacle)
    with hosts.alone() as host, host.entered(), collector(tmp_path) as otlp:
        env = ON | otlp.env("http/protobuf") | dict(host.env)
        with parallel.engine(tmp_path, *parallel.DP, env=env) as engine:
            assert engine.wrong_answers() == []
            time.sleep(1)
            steps = engine.report()["steps"]
            assert eventually(
                lambda: otlp.received("infersan.steps")[-1]["points"][0][1] == steps, 30
            )
        senders = {m["resource"]["service.instance.id"] for m in otlp.received("infersan.steps")}
    assert len(senders) == 1
