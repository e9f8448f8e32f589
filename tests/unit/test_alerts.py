import base64
import json
import logging
import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from infersan.dashboards import alerts, webhook
from infersan.dashboards.alerts import Announcer
from infersan.dashboards.text import as_json, describe
from tests.unit.traces import violation

PATIENCE = 30


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/hook"
        self.requests = []
        self.statuses = []
        self.responsive = threading.Event()
        self.responsive.set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, body))
        self.server.responsive.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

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
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1e4)
    monkeypatch.setattr(alerts, "REFILL_SECONDS", 1e9)
    monkeypatch.setattr(alerts, "SUMMARY_SECONDS", 1e4)


def announce(url, *violations):
    log = Log()
    announcer = Announcer(url, log)
    for each in violations:
        announcer.announce(each)
    announcer.flush(PATIENCE)
    return log.all()


def test_a_violation_is_logged_once_and_posted_once(receiver):
    found = violation(message="100%s wrong")
    assert announce(receiver.url, found) == [describe(found)]
    ((path, headers, body),) = receiver.requests
    assert (path, headers["Content-Type"], body) == ("/hook", "application/json", as_json(found))


def test_no_thread_starts_until_there_is_something_to_say():
    before = set(threading.enumerate())
    assert announce(None) == []
    assert set(threading.enumerate()) <= before


def test_credentials_in_the_url_become_basic_auth(receiver):
    announce(f"http://ada:p%40ss@{receiver.host}/hé?token=a%2Fb", violation())
    ((path, headers, _),) = receiver.requests
    assert path == "/h%C3%A9?token=a%2Fb"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"ada:p@ss").decode()


@pytest.mark.parametrize(
    ("statuses", "attempts", "failure"),
    [([503, 429], 3, None), ([500] * 9, 3, 500), ([404], 1, 404), ([302], 1, 302)],
)
def test_only_passing_failures_are_retried(receiver, statuses, attempts, failure):
    receiver.statuses += statuses
    complaints = [line for line in announce(receiver.url, violation()) if "could not" in line]
    assert len(receiver.requests) == attempts
    assert [line[-8:] for line in complaints] == ([f"HTTP {failure}"] if failure else [])


def test_a_dead_receiver_is_reported_briefly_and_without_secrets():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://ada:s3cret@127.0.0.1:{deaf.getsockname()[1]}/s3cret?key=s3cret"
        lines = announce(url, *[violation()] * 10)
    first, rest = (line for line in lines if "could not" in line)
    assert "ConnectionRefusedError" in first
    assert "9 more alerts" in rest
    assert "s3cret" not in "".join(lines)


def test_a_silent_receiver_times_out(receiver, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.05)
    receiver.responsive.clear()
    assert "timeout" in "".join(announce(receiver.url, violation())).lower()


def test_a_stuck_receiver_holds_up_neither_the_caller_nor_the_log(receiver, monkeypatch):
    monkeypatch.setattr(alerts, "QUEUE_LENGTH", 3)
    receiver.responsive.clear()
    log = Log()
    announcer = Announcer(receiver.url, log)
    for number in range(20):
        announcer.announce(violation(step=number))
        assert f"(step {number}," in log.lines.get(timeout=PATIENCE)
    announcer.flush(0)
    assert "not yet posted" in log.lines.get_nowait()

    receiver.responsive.set()
    announcer.flush(PATIENCE)
    assert len(receiver.requests) <= 4
    assert f"could not post {20 - len(receiver.requests)} more alerts" in log.lines.get_nowait()


def test_a_flood_is_held_back_and_counted_and_hides_no_other_rule(receiver):
    other = violation(invariant="step.inputs")
    *logged, summary = announce(receiver.url, *[violation()] * (alerts.BURST + 900), other)
    assert len(logged) == len(receiver.requests) == alerts.BURST + 1
    assert logged[-1] == describe(other)
    assert "held back 900 more violations" in summary


def test_what_was_held_back_is_summed_up_without_a_flush(monkeypatch):
    monkeypatch.setattr(alerts, "BURST", 0)
    monkeypatch.setattr(alerts, "SUMMARY_SECONDS", 0.01)
    log = Log()
    Announcer(None, log).announce(violation())
    assert "held back 1 more violation " in log.lines.get(timeout=PATIENCE)
