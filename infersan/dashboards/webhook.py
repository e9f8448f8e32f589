"""Posts JSON to a URL, any part of which may be a secret."""

import base64
import json
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit

from infersan import __version__

TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = (0.5, 2.0)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET that has lost the alert and kept the password."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def post(url: str, body: dict[str, Any]) -> str | None:
    """Returns None once delivered, or else why not, in words that quote no part of the URL."""
    for pause in (*RETRY_SECONDS, None):
        try:
            _send(url, body)
        except urllib.error.HTTPError as error:
            error.close()
            failure = f"HTTP {error.code}"
            if error.code < 500 and error.code not in (408, 429):
                break
        except Exception as error:  # its text may quote the URL, so only its type is passed on
            cause = getattr(error, "reason", None)
            failure = type(cause if isinstance(cause, Exception) else error).__name__
        else:
            return None
        if pause is not None:
            time.sleep(pause)
    return failure


def _send(url: str, body: dict[str, Any]) -> None:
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
