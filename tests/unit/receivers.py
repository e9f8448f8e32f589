"""A receiver of alerts on loopback, for the tests of what posts them."""

import json
import logging
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from infersan.dashboards.alerts import announcer as alerts
from infersan.dashboards.alerts import poster, webhook
from infersan.dashboards.alerts.announcer import Announcer
from tests.unit.traces import violation

PATIENCE = 30


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/hook"
        self.requests = []
        self.bodies = queue.Queue()
        self.statuses = []
        self.answer = b""
        self.retry_after = None
        self.responsive = threading.Event()
        self.responsive.set()

    def handle_error(self, *args):
        """A sender that has timed out is gone by the time of the answer."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, body))
        self.server.bodies.put(body)
        self.server.responsive.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/elsewhere")
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.responsive.set()
        server.shutdown()


class Log(logging.Logger):
    def __init__(self):
        super().__init__("test")
        self.lines = queue.Queue()

    def handle(self, record):
        self.lines.put(record.getMessage())

    def all(self):
        return list(self.lines.queue)


@pytest.fixture(autouse=True)
def only_events_pass_time(monkeypatch):
    monkeypatch.setattr(webhook, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1e4)
    monkeypatch.setattr(alerts, "REFILL_SECONDS", 1e9)
    monkeypatch.setattr(alerts, "SUMMARY_SECONDS", 1e4)
    monkeypatch.setattr(poster, "LATER_SECONDS", 1e4)
    monkeypatch.setattr(poster, "RESEND_SECONDS", 1e4)
    for name in ("ALERT_URL", "ALERT_FORMAT", "RUNBOOK_URL"):
        monkeypatch.delenv(f"INFERSAN_{name}", raising=False)
    monkeypatch.delenv("INFERSAN", raising=False)


def announce(url, *violations, **options):
    log = Log()
    announcer = Announcer(url, log, **options)
    for each in violations:
        announcer.announce(each)
    announcer.flush(PATIENCE)
    return log.all()


def distinct(count):
    """Violations of one cause, each of another request."""
    return [violation(f"v{n}", step=n, requests=[f"request-{n}"]) for n in range(count)]
