"""HTTP to one server: bounded in time and size, with no redirect and no proxy."""

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from infersan import __version__
from infersan.dashboards.text import printable
from infersan.probe.address import Target
from infersan.probe.model import Answer
from infersan.probe.replies import Reader, complaint

MAX_REPLY = 16 << 20
TIMED_OUT, NO_CONNECTION, TOO_LONG = "timed out", "connection failed", "prompt too long"
_ABOUT_LENGTH = re.compile(r"context|too long|maximum.{0,30}(length|tokens)|max_model_len", re.I)
_FAILURES = (aiohttp.ClientError, asyncio.TimeoutError, OSError, OverflowError, ValueError)


class Client:
    def __init__(self, target: Target, timeout: float) -> None:
        self.target, self._timeout = target, timeout
        self._session = aiohttp.ClientSession(
            # A reused connection that the server has just closed would count as its error.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=min(timeout, 10)),
            headers={"User-Agent": f"infersan/{__version__}"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def get(self, url: str) -> bytes | Answer:
        """The body, or an answer that holds the error."""
        try:
            async with self._request("GET", url) as response:
                if response.status != 200:
                    return await self._refusal(response)
                return await _whole(response)
        except _FAILURES as error:
            return self._failure(error)

    async def post(self, route: str, body: dict[str, Any]) -> Answer:
        """Never raises: whatever goes wrong is in the answer."""
        reader = Reader(echoed=bool(body.get("echo")))
        try:
            async with self._request(
                "POST", f"{self.target.address.api}/{route}", body
            ) as response:
                if response.status != 200:
                    return await self._refusal(response)
                if response.content_type == "text/event-stream":
                    answer = reader.end(await _follow(response, reader))
                else:
                    reader.add(await _whole(response))
                    answer = reader.end(True)
        except _FAILURES as error:
            return self._failure(error)
        answer.detail = self.shown(answer.detail)
        return answer

    def shown(self, text: str) -> str:
        """The server's words, fit to print. Some servers quote the key that they were sent."""
        return printable(text.replace(self.target.key, "[key]") if self.target.key else text, 240)

    def _request(self, method: str, url: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Content-Type": "application/json"} if body else {}
        if self.target.key and url.startswith(f"{self.target.address.origin}/"):
            headers["Authorization"] = f"Bearer {self.target.key}"
        data = json.dumps(body).encode() if body else None
        return self._session.request(method, url, data=data, headers=headers, allow_redirects=False)

    async def _refusal(self, response: aiohttp.ClientResponse) -> Answer:
        status, detail = response.status, complaint(await _whole(response))
        kind = f"HTTP {status}"
        if 300 <= status < 400:
            where = response.headers.get("Location", "").partition("?")[0]
            detail = f"it redirects to {where}, and infersan follows no redirect"
        elif status in (429, 503):
            kind = f"turned away (HTTP {status})"
        elif status == 413 or (status in (400, 422) and _ABOUT_LENGTH.search(detail)):
            kind = TOO_LONG
        return Answer(error=kind, status=status, detail=self.shown(detail))

    def _failure(self, error: Exception) -> Answer:
        if isinstance(error, asyncio.TimeoutError):
            kind, detail = TIMED_OUT, f"no complete answer in time (--timeout {self._timeout:g})"
        elif isinstance(error, OverflowError):
            kind, detail = "reply too large", f"more than {MAX_REPLY >> 20} MiB"
        elif isinstance(error, ConnectionError | aiohttp.ClientError | OSError):
            plain = type(error) is aiohttp.ClientConnectorError and (error.errno or 0) > 0
            number = getattr(error, "errno", 0)
            kind, detail = NO_CONNECTION, os.strerror(number) if plain else str(error)
        else:
            kind, detail = "unreadable reply", f"not the OpenAI format: {error}"
        return Answer(error=kind, status=0, detail=self.shown(detail))


async def _pieces(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for piece in response.content.iter_any():
        size += len(piece)
        if size > MAX_REPLY:
            raise OverflowError
        yield piece


async def _whole(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([piece async for piece in _pieces(response)])


async def _follow(response: aiohttp.ClientResponse, reader: Reader) -> bool:
    """Feeds the events to the reader, and says whether the stream marked its end."""
    rest = bytearray()
    async for piece in _pieces(response):
        arrived = time.monotonic()
        rest += piece
        if b"\n" not in piece:
            continue
        *lines, rest = rest.split(b"\n")
        for line in lines:
            data = line[5:].strip() if line.startswith(b"data:") else b""
            if data == b"[DONE]":
                return True
            if data:
                reader.add(bytes(data), arrived)
    return False
