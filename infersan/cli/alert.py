"""Send one test alert, and say whether it arrived."""

import argparse
import os
import time

from infersan import settings
from infersan.errors import UsageError
from infersan.records import Violation

_HINTS = {
    "ConnectionRefusedError": "Nothing listens at that host and port.",
    "gaierror": "The host's name does not resolve.",
    "TimeoutError": "No answer came in time.",
    "SSLCertVerificationError": "Its certificate is not trusted; SSL_CERT_FILE names a private CA.",
    "SSLError": "The TLS handshake failed; the receiver may expect http.",
    "HTTP 3": "Redirects are not followed; give the final URL.",
    "HTTP 400": "The receiver refused the body; check the format.",
    "HTTP 401": "Check the credentials in the URL.",
    "HTTP 403": "Check the credentials in the URL.",
    "HTTP 404": "Check the URL's path.",
    "HTTP 405": "Check the URL's path.",
    "HTTP 422": "The receiver refused the body; check the format.",
    "HTTP 429": "The receiver is limiting the rate; try later.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    # Both are checked in `run`, since argparse's own errors would quote a misplaced URL.
    parser.add_argument(
        "url", nargs="*", metavar="URL", help="one receiver (default: INFERSAN_ALERT_URL)"
    )
    parser.add_argument(
        "--format",
        help="json, alertmanager or slack (default: INFERSAN_ALERT_FORMAT, or told from the URL)",
    )
    parser.epilog = "Exit codes: 0 the receiver accepted it; 1 it did not; 2 bad usage."


def run(args: argparse.Namespace) -> tuple[str, int]:
    from infersan.dashboards.alerts import receivers, webhook
    from infersan.dashboards.alerts.notice import TEST_RULE, Notice, Origin

    if len(args.url) > 1:
        raise UsageError("give one URL, in quotes if it holds spaces or &")
    url = (
        settings.alert_url({"the URL": args.url[0]}, "the URL")
        if args.url
        else settings.alert_url()
    )
    given = () if args.format is None else ({"--format": args.format}, "--format")
    name = settings.alert_format(*given)
    origin = Origin(settings.directory(), settings.runbook_url())
    if not url:
        raise UsageError("no receiver: give a URL, or set INFERSAN_ALERT_URL")
    url, form = receivers.choose(url, name)
    # An id of its own, or Alertmanager would take a second test for the first.
    identifier = f"test-{os.urandom(3).hex()}"
    violation = Violation(
        id=identifier,
        revision=0,
        time=time.time_ns(),
        invariant=TEST_RULE,
        severity="hazard",
        run=identifier,
        engine=0,
        step=0,
        requests=[],
        ranks=[],
        message="TEST alert, sent by `infersan alert`. Nothing is wrong.",
        expected="",
        actual="",
    )
    failure = webhook.post(url, form.body(Notice(violation, origin)))
    if failure is None:
        return f"The test alert {identifier} arrived: the receiver accepted it as {form.name}.", 0
    hint = next((f" {hint}" for start, hint in _HINTS.items() if failure.startswith(start)), "")
    return f"The test alert, as {form.name}, did not arrive: {failure}.{hint}", 1
