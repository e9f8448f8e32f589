import json
import socket
import time
import urllib.request

import pytest

from lab.collector import collector
from lab.engines import parallel
from lab.engines.disaggregated import eventually
from lab.scenarios.defects import prompt

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
FAULTY = {
    "INFERSAN": "contain",
    "LAB_FAULT": "lab.faults.worker:stale_position",
    "OTEL_TRACES_SAMPLER": "always_on",
    "OTEL_METRIC_EXPORT_INTERVAL": "500",
    "OTEL_BSP_SCHEDULE_DELAY": "200",
}


def ask(engine, name, tokens):
    body = {"request_id": name, "prompt": tokens, "max_tokens": 8, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    headers = {"Content-Type": "application/json", "traceparent": f"00-{TRACE}-{'1' * 16}-01"}
    url = f"{engine.server.url}/v1/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=90) as response:
        return json.load(response)["choices"][0]["token_ids"]


@pytest.mark.parametrize(("protocol", "vllm_traces"), [("grpc", False), ("http/protobuf", True)])
def test_a_served_fault_arrives_linked_to_its_request(tmp_path, protocol, vllm_traces):
    with collector(tmp_path) as otlp:
        # vLLM's own spans go over gRPC, and it puts that endpoint into its children's variables.
        flags = [f"--otlp-traces-endpoint={otlp.endpoints['grpc']}"] if vllm_traces else []
        with parallel.engine(tmp_path, *flags, env=FAULTY | otlp.env(protocol)) as engine:
            before = time.time_ns()
            ask(engine, "victim", prompt(8, 100))

            def counted():
                metrics = otlp.received("infersan.violations")
                return [p for metric in metrics for p in metric["points"] if p[1]]

            labels = {"rule": "step.inputs", "severity": "corruption"}
            assert eventually(counted, 30)[0] == [labels, 1]
            (span,) = eventually(lambda: otlp.received("infersan.violation"), 30)
            step = eventually(lambda: otlp.received("infersan.step"), 30)[0]
            if vllm_traces:
                assert eventually(lambda: otlp.received("llm_request"), 30)[0]["trace"] == TRACE
            report = engine.report()
        ours = [item for item in otlp.received() if item["name"].startswith("infersan.")]
        assert (ours != otlp.received()) == vllm_traces
    assert {item["protocol"] for item in ours} == {protocol}
    assert (span["links"], span["is_error"]) == ([TRACE], True)
    assert span["attributes"]["infersan.requests"] == report["violations"][0]["requests"]
    assert span["attributes"]["infersan.action"] == "recomputed"
    assert before < step["start"] < step["end"] < span["start"]
    facts = [step["attributes"][f"infersan.{name}"] for name in ("phase", "rows", "tokens")]
    assert facts == ["prefill", 1, 100]
    assert report["internal_errors"] == 0


def test_a_collector_that_never_answers_does_no_harm(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = FAULTY | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://ada:s3cret@127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        }
        with parallel.engine(tmp_path, env=env) as engine:
            tokens = ask(engine, "victim", prompt(8, 100))
            assert engine.stop() == 0
            assert tokens == engine.right(prompt(8, 100), 8)
            assert engine.report()["internal_errors"] == 0
    log = engine.server.log.read_text()
    assert "s3cret" not in log
    assert log.count("OpenTelemetry collector") <= 3
