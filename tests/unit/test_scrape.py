"""The engines' own /metrics, while the trace folder hangs."""

import asyncio
import logging
import os
import threading
import time
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, generate_latest, make_asgi_app

from infersan.dashboards.metrics import scrape
from infersan.instrument.sglang import front_end as sglang
from infersan.instrument.vllm import front_end as vllm
from infersan.trace.follower import Follower
from infersan.trace.format import SUFFIX
from tests.unit.traces import start


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run with one step, whose reads hang while `answers` is clear."""
    writer, answers, reads, look = start(tmp_path), threading.Event(), [], Follower.look

    def hanging(follower):
        reads.append(threading.current_thread())
        answers.wait(30)
        return look(follower)

    def step():
        writer.counts[writer.counter("steps")] += 1

    def recover():
        answers.set()
        for thread in reads:
            thread.join()

    monkeypatch.setattr(Follower, "look", hanging)
    answers.set()
    step()
    settings, log = SimpleNamespace(directory=tmp_path), logging.getLogger("test")
    monitor = SimpleNamespace(settings=settings, run="run", log=log)
    yield SimpleNamespace(
        monitor=monitor, step=step, hang=answers.clear, recover=recover, reads=reads
    )
    recover()


def vllm_registry(monitor):
    vllm.Metrics(monitor).join(registry := CollectorRegistry())
    return registry


def vllm_route(monitor):
    registry = vllm_registry(monitor)
    return lambda: asyncio.to_thread(generate_latest, registry)


def sglang_route(monitor):
    async def stock(*_):
        return "200 OK", [], b""

    render = sglang.on_render(monitor)(stock)

    async def route():
        return (await render(None, "", "", {}))[2]

    return route


async def timed(route):
    """The page, its seconds, and the longest that the event loop was held meanwhile."""
    began, task, held = time.monotonic(), asyncio.ensure_future(route()), 0
    while not task.done():
        before = time.monotonic()
        await asyncio.sleep(0.005)
        held = max(held, time.monotonic() - before)
    return task.result(), time.monotonic() - began, held


@pytest.mark.parametrize("engine", [vllm_route, sglang_route])
def test_a_hung_folder_delays_one_scrape_and_leaves_the_last_values(run, engine, caplog):
    route = engine(run.monitor)
    assert b"infersan_steps_total 1.0" in asyncio.run(timed(route))[0]
    run.hang()
    run.step()
    for most in (scrape.PATIENCE_SECONDS + 0.8, 0.8, 0.8):
        page, seconds, held = asyncio.run(timed(route))
        assert b"infersan_steps_total 1.0" in page
        assert seconds < most and held < 0.8
    assert (len(run.reads), caplog.text.count("shows the last values")) == (2, 1)
    run.recover()
    assert b"infersan_steps_total 2.0" in asyncio.run(timed(route))[0]


def test_a_scrape_on_the_event_loop_never_waits_and_the_next_has_its_values(run):
    app = make_asgi_app(vllm_registry(run.monitor))

    async def route():
        sent, received = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request"})
        await app({"type": "http", "headers": []}, received.get, sent.put)
        return [sent.get_nowait() for _ in range(2)][1]["body"]

    run.hang()
    page, _, held = asyncio.run(timed(route))
    assert b"infersan_" not in page and held < 0.8
    while not run.reads:
        time.sleep(0.01)
    run.recover()
    assert b"infersan_steps_total 1.0" in asyncio.run(route())


def test_a_pipe_named_like_a_trace_is_passed_over(run, tmp_path):
    os.mkfifo(tmp_path / "run" / f"pipe{SUFFIX}")
    assert b"infersan_steps_total 1.0" in generate_latest(vllm_registry(run.monitor))
