"""Parts requests from cache entries that cannot be removed, by a suffix on their `extra_key`."""

from typing import Any


def move(request: Any, namespace: str) -> None:
    """Only while it holds nothing of the cache."""
    request._infersan_key = own_key(request)
    request.extra_key = f"{request.extra_key or ''}|infersan-{namespace}"


def own_key(request: Any) -> str | None:
    key: str | None = getattr(request, "_infersan_key", request.extra_key)
    return key
