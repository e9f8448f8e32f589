"""From a fault in `vllm serve` to a page, through real Prometheus and Alertmanager."""

import contextlib
import http.server
import json
import re
import subprocess
import threading
import time
from importlib.metadata import version
from urllib.parse import urlencode

import psutil
import pytest

from infersan.trace.reader import read
from lab import debian
from lab.engines import parallel
from lab.engines.disaggregated import eventually
from lab.engines.processes import free_port
from lab.scenarios.defects import prompt
from tests.unit.traces import start, violation

pytestmark = pytest.mark.skipif(version("vllm").startswith("0.30"), reason="one release is enough")

ENV = {
    "INFERSAN": "1",
    "INFERSAN_FIXES": "id-reuse",  # Prometheus drops an empty label
    "INFERSAN_STALL_SECONDS": "10",
    "INFERSAN_SKIP": "spec.rollback",  # so that the panel of gaps has something to show
    "LAB_FAULT": "lab.faults.worker:stale_position",
}
QUIET = (  # panels that leave out the zeros that this server has
    "Interventions of fixes since start-up",
    "Distance from the reference",
    "Records lost since start-up",
)
VARIABLES = {"$job": ".+", "$instance": ".+", "$__rate_interval": "1m", "$__range": "1h"}


@contextlib.contextmanager
def receiver():
    pages = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            pages.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", pages
        finally:
            server.shutdown()


@contextlib.contextmanager
def sidecar(trace):
    address = f"127.0.0.1:{free_port()}"
    with subprocess.Popen(["infersan", "watch", trace, "--listen", address]) as process:
        try:
            yield address
        finally:
            process.terminate()


@contextlib.contextmanager
def monitoring(assets, *targets):
    """Yields Prometheus's URL, once it has scraped every target, and the pages as they come."""
    with contextlib.ExitStack() as stack:
        hook, pages = stack.enter_context(receiver())
        routing = {
            "route": {"receiver": "pager", "group_by": ["..."], "group_wait": "0s"},
            "receivers": [{"name": "pager", "webhook_configs": [{"url": hook}]}],
        }
        manager = stack.enter_context(debian.alertmanager(routing)).removeprefix("http://")
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(assets / "infersan-rules.yml")],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [manager]}]}]},
            "scrape_configs": [{"job_name": "llm", "static_configs": [{"targets": targets}]}],
        }
        url = stack.enter_context(debian.prometheus(config))
        assert eventually(lambda: len(query(url, "infersan:target:up")) == len(targets), 60)
        yield url, pages


def api(url, route, **parameters):
    return json.loads(debian.get(f"{url}/api/v1/{route}?{urlencode(parameters)}"))["data"]


def query(url, expression):
    return api(url, "query", query=expression)["result"]


def filled(expression):
    return re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], expression)


def paged(pages):
    return [(page["labels"]["alertname"], page["labels"].get("rule")) for page in pages]


def assert_link_resolves(page, anchor):
    address, _, fragment = page["annotations"]["runbook_url"].partition("#")
    assert fragment == anchor
    assert f'<section id="{anchor}">' in debian.get(address).decode()


def assert_dashboard_has_data(url, dashboard):
    now = time.time()
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            expression = filled(target["expr"])
            if panel["title"] in QUIET:
                expression = expression.removesuffix(" > 0")
            span = {"start": now - 60, "end": now, "step": 1}
            route, times = ("query", {}) if target["instant"] else ("query_range", span)
            found = api(url, route, query=expression, **times)["result"]
            assert found, expression
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(found[0]["metric"])
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert api(url, f"label/{label}/values", **{"match[]": filled(series)})


@pytest.fixture
def assets(tmp_path):
    try:
        debian.program("prometheus"), debian.program("prometheus-alertmanager")
    except debian.Unavailable as error:
        pytest.skip(str(error))
    subprocess.run(["infersan", "assets", tmp_path / "assets"], check=True)
    return tmp_path / "assets"


def test_a_fault_that_breaks_three_rules_pages_once_and_another_fault_pages_too(tmp_path, assets):
    def keep(rule, **fields):
        writer.keep(violation(rule, invariant=rule, time=time.time_ns(), **fields))
        assert eventually(lambda: query(url, f'infersan:violations:new15m{{rule="{rule}"}}'), 60)

    writer = start(tmp_path / "trace")
    with sidecar(tmp_path / "trace") as watch, monitoring(assets, watch) as (url, pages):
        for rule in "kv.written", "device.finite", "output.text":
            keep(rule)
        keep("step.inputs", step=90, requests=["other"])
        assert eventually(lambda: len(pages) > 1, 60)
        rules = "kv.written", "step.inputs"
        assert paged(pages) == [("InfersanCorruption", rule) for rule in rules]
        assert len(query(url, "max_over_time(ALERTS[1h])")) == 2


def test_a_fault_pages_once_with_a_link_that_works_and_health_pages_nobody(tmp_path, assets):
    corruption = ("InfersanCorruption", "step.inputs")

    with parallel.engine(tmp_path, env=ENV) as engine, sidecar(engine.trace) as watch:
        vllm = engine.server.url.removeprefix("http://")
        with monitoring(assets, vllm, watch) as (url, pages):
            assert engine.wrong_answers() == []
            # Idle for longer than the stall limit, which is no stall.
            assert eventually(lambda: query(url, "min(infersan_last_step_age_seconds) > 12"), 60)
            assert len(query(url, "infersan_steps_total > 0")) == 2
            assert (query(url, "max_over_time(ALERTS[1h])"), pages) == ([], [])

            victim = prompt(8, 100)
            assert engine.complete("victim", victim, 12).tokens != engine.right(victim, 12)
            assert eventually(lambda: len(query(url, "infersan:violations:new15m")) == 2, 60)
            assert eventually(lambda: paged(pages), 60) == [corruption]
            assert pages[0]["labels"]["severity"] == "critical"
            assert_link_resolves(pages[0], "step.inputs")
            dashboard = json.loads((assets / "infersan-dashboard.json").read_text())
            assert_dashboard_has_data(url, dashboard)

            # This Prometheus never sees the counter at zero, and scrapes no sidecar.
            with monitoring(assets, vllm) as (_, late):
                assert eventually(lambda: paged(late), 60) == [corruption]
                assert vllm in late[0]["annotations"]["runbook_url"]
                assert_link_resolves(late[0], "step.inputs")

            (run,) = read(engine.trace)
            for pid in {engine.server.process.pid, *(each.info["pid"] for each in run.processes)}:
                psutil.Process(pid).suspend()
            assert eventually(lambda: len(pages) > 1, 60)
            assert paged(pages) == [corruption, ("InfersanStalled", None)]
            assert watch in pages[1]["annotations"]["runbook_url"]
            assert_link_resolves(pages[1], "InfersanStalled")
            assert {rule["health"] for rule in api(url, "rules")["groups"][0]["rules"]} == {"ok"}
