"""Posts JSON to a URL, any part of which may be a secret."""

import contextlib
import json
import logging
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Url, parse_url

from infersan import __version__

TIMEOUT_SECONDS = 5.0
PAUSE_SECONDS = 1.0  # Slack takes one message a second
PATIENCE_SECONDS = 10.0  # a longer Retry-After is left to the caller
_LONGEST_RETRY_AFTER = 3600.0
_TRANSIENT = {408, 429, *range(500, 600)}
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
# Any other answer may quote the URL.
_SLACK_ERRORS = (
    *("action_prohibited", "channel_is_archived", "channel_not_found", "invalid_blocks"),
    *("invalid_payload", "invalid_token", "no_active_hooks", "no_service", "no_service_id"),
    *("no_team", "no_text", "posting_to_general_channel_denied", "team_disabled"),
)

logging.getLogger("urllib3").propagate = False  # its lines quote the URL


class Failure(str):
    """Why a post did not arrive, in words that quote no part of the URL."""

    may_pass = True
    retry_after = 0.0


class _Retry(urllib3.Retry):
    """urllib3's own retries at once the first time, and sleeps through any Retry-After."""

    RETRY_AFTER_STATUS_CODES = frozenset()

    def get_backoff_time(self) -> float:
        return PAUSE_SECONDS * len(self.history)

    def get_retry_after(self, response: Any) -> float:
        try:
            return min(super().get_retry_after(response) or 0, _LONGEST_RETRY_AFTER)
        except (InvalidHeader, ValueError, OverflowError):
            return 0

    def increment(self, *args: Any, **kwargs: Any) -> Any:
        if "response" in kwargs and self.get_retry_after(kwargs["response"]) > PATIENCE_SECONDS:
            raise MaxRetryError(kwargs["_pool"], "")
        return super().increment(*args, **kwargs)


def post(url: str, body: Any) -> Failure | None:
    """Returns None once delivered, in at most three attempts."""
    retry = _Retry(2, allowed_methods=None, status_forcelist=_TRANSIENT, raise_on_status=False)
    headers = {"Content-Type": "application/json", "User-Agent": f"infersan/{__version__}"}
    try:
        parts = parse_url(url)
        with _manager(parts) as manager:
            response = manager.request(
                "POST",
                parts._replace(auth=None, fragment=None).url,
                body=json.dumps(body).encode(),
                headers=headers | urllib3.make_headers(basic_auth=_credentials(parts)),
                retries=retry,
                timeout=TIMEOUT_SECONDS,
                redirect=False,
                preload_content=False,
            )
            with response:
                return None if 200 <= response.status < 300 else _refusal(response, retry)
    except Exception as error:  # its text may quote the URL, so only its type is passed on
        return Failure(type(_root(error)).__name__)


def _manager(url: Url) -> urllib3.PoolManager:
    proxy = getproxies().get(url.scheme or "")
    # A proxy's loopback is not ours, and few people list localhost in no_proxy.
    if not proxy or url.host in _LOOPBACK or proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager()
    parts = parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=_credentials(parts))
    return urllib3.ProxyManager(parts.url, proxy_headers=headers)


def _credentials(url: Url) -> str | None:
    """urllib3 encodes them as Latin-1, so the URL's bytes arrive unchanged."""
    return url.auth and unquote(url.auth if ":" in url.auth else f"{url.auth}:", "latin-1")


def _refusal(response: Any, retry: _Retry) -> Failure:
    word = ""
    with contextlib.suppress(Exception):
        word = response.read(64).decode().strip()
    failure = Failure(f"HTTP {response.status}" + (f" ({word})" if word in _SLACK_ERRORS else ""))
    failure.may_pass = response.status in _TRANSIENT
    failure.retry_after = retry.get_retry_after(response) if failure.may_pass else 0
    return failure


def _root(error: BaseException) -> BaseException:
    inner = (each for each in (error.__cause__, *error.args) if isinstance(each, BaseException))
    return next(map(_root, inner), error)
