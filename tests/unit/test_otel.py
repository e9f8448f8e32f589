import json
import logging
import os
import socket
import subprocess
import sys
from array import array
from unittest.mock import Mock

import pytest

from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.checker.telemetry import Telemetry
from infersan.dashboards.otel import config
from infersan.events import (
    Admission,
    BatchUpdate,
    CacheGroup,
    CacheLayout,
    Delivered,
    Identity,
    Origin,
    Schedule,
)
from infersan.events.process import NewScheduler
from infersan.events.reports import Sampled
from infersan.settings import Mode, Settings
from lab.collector import collector

OTLP = "OTEL_EXPORTER_OTLP_"
ON = {f"{OTLP}ENDPOINT": "http://collector:4318"}
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
PROGRAM = f"""
import sys
from array import array
import infersan
from infersan import plugin
from infersan.events import *
from infersan.events.reports import RankReport, Sampled
from infersan.instrument.links import SchedulerLink
infersan.attach()
recorder = plugin._attached["torch"].open("engine core")
layout = CacheLayout((CacheGroup("unknown", 4),), 64, 0, False)
link = SchedulerLink(recorder, 0, layout, None, [], relayed=True)
headers = {{"good": "00-{TRACE}-1111111111111111-01", "bad": "00-zz", "odd\\0": ""}}
origins = [Origin(name, None, None, traceparent=header) for name, header in headers.items()]
admissions = [Admission(each.name, each, array("i", [1]), 0, ([],)) for each in origins]
update = BatchUpdate((), (), admissions, {{}})
link.send(Schedule([], [], [], dict.fromkeys(headers, 1), {{}}, None, update, 1))
recorder.sync()
print([name for name in sys.modules if name in ("opentelemetry", "grpc")], flush=True)
finding = Finding("kv.written", [*headers], "wrong", "this", "that")
link.gate(Sampled(1, [*headers], [[2]] * 3, [RankReport(1, [finding])]))
"""


def run(folder, env, program=PROGRAM):
    own = {name: value for name, value in os.environ.items() if "INFERSAN" not in name}
    own |= {"INFERSAN": "1", "INFERSAN_DIR": str(folder / "trace")}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=own | env, capture_output=True, text=True, timeout=60)


def where(env):
    found, warnings = config.read(env)
    assert warnings == []
    return [
        [(each, found.variables.get(f"{OTLP}{signal}_ENDPOINT")) for each in protocols]
        for signal, protocols in (("TRACES", found.traces), ("METRICS", found.metrics))
    ]


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"OTEL_SERVICE_NAME": "x", f"{OTLP}ENDPOINT": " "},
        ON | {"OTEL_SDK_DISABLED": "True"},
        ON | {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "None"},
    ],
)
def test_it_is_off_unless_asked_for(env):
    assert not config.is_wanted(env)
    assert config.read(env) == (None, [])


def test_a_signals_own_variables_come_before_the_general_ones():
    http = "http/protobuf"
    assert where(ON | {f"{OTLP}TRACES_ENDPOINT": "https://t/in"}) == [
        [(http, "https://t/in")],
        [(http, "http://collector:4318/v1/metrics")],
    ]
    assert where({f"{OTLP}ENDPOINT": "http://c:4317/", f"{OTLP}METRICS_PROTOCOL": http}) == [
        [("grpc", "http://c:4317")],
        [(http, "http://c:4317/v1/metrics")],
    ]
    assert where({"OTEL_TRACES_EXPORTER": "otlp, console"}) == [
        [(http, None), ("console", None)],
        [],
    ]


@pytest.mark.parametrize(
    ("sampler", "argument", "share"),
    [
        ("", "", 0.01),
        ("always_off", "0.5", 0),
        ("parentbased_always_on", "", 1),
        ("traceidratio", "", 1),
        ("traceidratio", "10", 0.01),
        ("", "1e-3", 0.001),
        ("ParentBased_TraceIdRatio", " 0.25", 0.25),
    ],
)
def test_the_sampler_sets_the_share_of_steps(sampler, argument, share):
    env = ON | {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": argument}
    assert config.read(env)[0].share == share


@pytest.mark.parametrize(
    "name",
    [
        f"{OTLP}ENDPOINT",
        f"{OTLP}PROTOCOL",
        f"{OTLP}TIMEOUT",
        f"{OTLP}COMPRESSION",
        "OTEL_TRACES_EXPORTER",
        "OTEL_TRACES_SAMPLER",
        "OTEL_TRACES_SAMPLER_ARG",
        "OTEL_BSP_MAX_QUEUE_SIZE",
        "OTEL_METRIC_EXPORT_INTERVAL",
    ],
)
def test_a_wrong_value_gets_one_warning_that_does_not_quote_it(name):
    (warning,) = config.read(ON | {name: "http://host:s3cret"})[1]
    assert warning.startswith(name) and "s3cret" not in warning


@pytest.mark.parametrize(("given", "seconds"), [("99", "99"), ("2500", "2.5"), (" ", "")])
def test_a_timeout_from_100_up_is_in_milliseconds(given, seconds):
    variables = config.read(ON | {f"{OTLP}TIMEOUT": given})[0].variables
    assert config.option(variables, "METRICS", "TIMEOUT") == seconds


def test_a_missing_sdk_gets_one_warning(tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ImportError")
    done = run(tmp_path, ON | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr.count("otel extra")) == (0, 1)
    assert done.stderr.count("kv.written") >= 1


def test_off_imports_none_of_the_sdk(tmp_path):
    (tmp_path / "opentelemetry.py").write_text("print('imported', flush=True)")
    assert run(tmp_path, {"PYTHONPATH": str(tmp_path)}).stdout == "[]\n"


@pytest.fixture(scope="module")
def otlp(tmp_path_factory):
    with collector(tmp_path_factory.mktemp("otlp")) as started:
        yield started


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_strict_sends_the_violation_before_it_exits_whatever_the_sampler(otlp, tmp_path, protocol):
    env = otlp.env(protocol) | {
        "INFERSAN": "strict",
        "OTEL_TRACES_SAMPLER": "always_off",
        "OTEL_SERVICE_NAME": "chat",
        "OTEL_RESOURCE_ATTRIBUTES": "zone=a",
        f"{OTLP}HEADERS": "x-key=a%20b,s3cret",
        f"{OTLP}COMPRESSION": "gzip" if protocol == "grpc" else "",
        f"{OTLP}TRACES_COMPRESSION": "none",
        # The SDK raises on each of these.
        "OTEL_BSP_MAX_QUEUE_SIZE": "10",
        "OTEL_METRIC_EXPORT_INTERVAL": "0",
    }
    env[f"{OTLP}ENDPOINT"] = env[f"{OTLP}ENDPOINT"].replace("//", "//ada:s3cret@")
    done = run(tmp_path, env)
    assert done.returncode == 1
    assert "s3cret" not in done.stderr and done.stderr.count(f"{OTLP}HEADERS") == 1
    got = {item["name"]: item for item in otlp.received() if item["protocol"] == protocol}
    span = got["infersan.violation"]
    assert (span["links"], span["is_error"]) == ([TRACE], True)
    assert span["attributes"]["infersan.ranks"] == [1]
    assert (span["resource"]["service.name"], span["resource"]["zone"]) == ("chat", "a")
    assert span["headers"]["x-key"] == "a b"
    assert span["headers"]["authorization"] == "Basic YWRhOnMzY3JldA=="
    labels = {"rule": "kv.written", "severity": "corruption"}
    assert [labels, 1] in got["infersan.violations"]["points"]
    assert got["infersan.stalled"]["points"] == [[{}, 0]]


def test_a_dead_collector_gets_one_line_a_signal_and_no_secret(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/s3cret"
        done = run(tmp_path, {f"{OTLP}ENDPOINT": url, f"{OTLP}TIMEOUT": "200"})
    assert done.returncode == 0 and "s3cret" not in done.stderr
    assert done.stderr.count("could not export") == 2


def test_the_global_providers_are_left_alone(tmp_path):
    check = """
recorder.flush()
from opentelemetry import metrics, trace
print(type(trace.get_tracer_provider()).__name__, type(metrics.get_meter_provider()).__name__)
"""
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "console"}
    out = run(tmp_path, env, PROGRAM + check).stdout
    assert json.dumps("infersan.violation") in out
    assert out.startswith("[]") and "ProxyTracerProvider _ProxyMeterProvider" in out


def start(folder, env):
    monitor = Monitor(Settings(Mode.REPORT, folder), "run", {}, logging.getLogger("test"))
    return monitor, Telemetry(monitor, config.read(ON | env)[0], "test")


def test_one_process_exports_a_runs_metrics_and_another_takes_over(tmp_path):
    first, second = start(tmp_path, {})[1], start(tmp_path, {})[1]
    assert first._sample() and not second._sample()
    first._resign()
    assert second._sample()


def test_steps_are_sampled_and_only_recent_ended_requests_keep_their_trace(tmp_path):
    monitor, telemetry = start(tmp_path, {"OTEL_TRACES_SAMPLER_ARG": "0.25"})
    layout = CacheLayout((CacheGroup("unknown", 4),), 64, 0, False)
    monitor.telemetry = telemetry
    new = NewScheduler(Identity("run", "replica", 0, True), layout, [], True)
    handlers = Scheduler(monitor, new, Mock(), None).handlers()
    for number in range(2000):
        name, ended = str(number), [str(number - 1)] if number > 1 else []
        origin = Origin(name, None, None, traceparent=f"of {name}")
        admission = Admission(name, origin, array("i", [1, 2]), 0, ([],))
        batch_update = BatchUpdate(ended, (), [admission], {})
        step = number + 1
        handlers[Schedule](Schedule([], [], [], {name: 2}, {}, None, batch_update, step))
        handlers[Sampled](Sampled(step, [name], [[3]], None))
        handlers[Delivered](Delivered(step, []))
    assert 380 < len(telemetry.steps) < 620
    assert telemetry.parents[0]({"0", "1", "1900"}) == {"0": "of 0", "1900": "of 1900"}
