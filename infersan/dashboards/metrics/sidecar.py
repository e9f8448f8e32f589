"""The routes of `infersan watch`."""

import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from infersan.dashboards import runbook
from infersan.dashboards.metrics import health, series
from infersan.dashboards.metrics.prometheus import TraceCollector
from infersan.trace.follower import Follower


class Sidecar(ThreadingHTTPServer):
    """Each request takes its own look at the traces, so no answer is stale."""

    def __init__(self, host: str, port: int, follower: Follower) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.follower = follower
        self.registry = CollectorRegistry()
        self.registry.register(TraceCollector(lambda: series.sample(follower)))
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's would wait for a DNS lookup of its own name

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is not worth a traceback."""


class _Handler(BaseHTTPRequestHandler):
    server: Sidecar
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0].rstrip("/"))
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, route: str) -> tuple[int, str, bytes]:
        if route in ("/health", "/healthz"):
            verdict = health.judge(self.server.follower.look()[0])
            body = json.dumps({"status": verdict.status, "reason": verdict.reason}) + "\n"
            return 200 if verdict.status == "ok" else 503, "application/json", body.encode()
        if route == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            return 200, kind, encode(self.server.registry)
        if route == "/infersan/runbook":
            return 200, "text/html; charset=utf-8", runbook.page().encode()
        return 404, "text/plain", b"The routes are /health, /metrics and /infersan/runbook.\n"

    def log_message(self, format: str, *args: Any) -> None:
        """Standard output is for violations."""
