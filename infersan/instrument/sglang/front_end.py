"""Adds our metrics to the page that SGLang's `/metrics` gets from its helper process."""

import asyncio
import functools
import gzip
from typing import Any

from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.patches import Call, Wrapper, around


def on_render(recorder: Recorder) -> Wrapper:
    guard = Guard(recorder, "the metrics", [])

    @functools.cache
    def registry() -> Any:
        from prometheus_client import CollectorRegistry

        from infersan.dashboards.metrics.scrape import RunCollector

        ours = CollectorRegistry()
        ours.register(RunCollector(recorder.settings.directory / recorder.run, guard, recorder.log))
        return ours

    def joined(page: Any, accept: str, accept_encoding: str, params: Any) -> Any:
        from prometheus_client.exposition import choose_encoder

        status, headers, body = page
        names = params.get("name[]")
        ours = choose_encoder(accept)[0](
            registry().restricted_registry(names) if names else registry()
        )
        ours = ours.removesuffix(b"# EOF\n")  # SGLang's part has that
        if any(name.lower() == "content-encoding" for name, _ in headers):
            return status, headers, gzip.compress(ours + gzip.decompress(body))
        return status, headers, ours + body

    async def render(call: Call, process: Any, /, *args: Any, **kwargs: Any) -> Any:
        page = await call(process, *args, **kwargs)
        return await asyncio.to_thread(guard, lambda: joined(page, *args, **kwargs)) or page

    return around(render)
