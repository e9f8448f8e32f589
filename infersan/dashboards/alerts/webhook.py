"""Posts JSON to a URL, any part of which may be a secret."""

import base64
import contextlib
import email.utils
import json
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit

from infersan import __version__

TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = (0.5, 2.0)
PATIENCE_SECONDS = 10.0  # a longer Retry-After is left to the caller
_LONGEST_RETRY_AFTER = 3600.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Any other answer may quote the URL.
_SLACK_ERRORS = (
    *("action_prohibited", "channel_is_archived", "channel_not_found", "invalid_blocks"),
    *("invalid_payload", "invalid_token", "no_active_hooks", "no_service", "no_service_id"),
    *("no_team", "no_text", "posting_to_general_channel_denied", "team_disabled"),
)


class Failure(str):
    """Why a post did not arrive, in words that quote no part of the URL."""

    may_pass = True
    retry_after = 0.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET that has lost the alert and kept the password."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def post(url: str, body: Any, *, spacing: float = 0.0) -> Failure | None:
    """Returns None once delivered. Attempts are at least `spacing` seconds apart."""
    for pause in (*RETRY_SECONDS, None):
        try:
            _send(url, body)
        except urllib.error.HTTPError as error:
            with contextlib.closing(error):
                failure = _refusal(error)
        except Exception as error:  # its text may quote the URL, so only its type is passed on
            cause = getattr(error, "reason", None)
            failure = Failure(type(cause if isinstance(cause, Exception) else error).__name__)
        else:
            return None
        if pause is None or not failure.may_pass or failure.retry_after > PATIENCE_SECONDS:
            break
        time.sleep(max(pause, spacing, failure.retry_after))
    return failure


def _refusal(error: urllib.error.HTTPError) -> Failure:
    word = ""
    with contextlib.suppress(Exception):
        word = error.read(64).decode().strip()
    failure = Failure(f"HTTP {error.code}" + (f" ({word})" if word in _SLACK_ERRORS else ""))
    failure.may_pass = error.code >= 500 or error.code in (408, 429)
    if failure.may_pass:
        asked = _seconds(error.headers.get("Retry-After", "").strip())
        failure.retry_after = min(max(asked, 0.0), _LONGEST_RETRY_AFTER)
    return failure


def _seconds(retry_after: str) -> float:
    """HTTP allows a number of seconds or a date."""
    try:
        if retry_after.isdigit():
            return float(retry_after)
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _send(url: str, body: Any) -> None:
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": f"infersan/{__version__}"}
    if credentials:
        pair = unquote_to_bytes(credentials if ":" in credentials else credentials + ":")
        headers["Authorization"] = "Basic " + base64.b64encode(pair).decode()
    path, query = (quote(part, safe="%/:=&?+,;@!$'()*[]") for part in (parts.path, parts.query))
    target = urlunsplit((parts.scheme, host, path, query, ""))
    # A proxy's loopback is not ours, and few people list localhost in no_proxy.
    proxies = urllib.request.ProxyHandler({} if parts.hostname in _LOOPBACK else None)
    request = urllib.request.Request(target, json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(proxies, _NoRedirects)
    opener.open(request, timeout=TIMEOUT_SECONDS).close()
