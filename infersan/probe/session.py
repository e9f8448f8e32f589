"""A whole probe of one server, or of two in turn."""

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

from tqdm import tqdm

from infersan.errors import UsageError
from infersan.probe import (
    comparison,
    counters,
    discovery,
    judgements,
    pace,
    soak,
    traffic,
    verdict,
    vitals,
)
from infersan.probe.address import Target
from infersan.probe.client import Client
from infersan.probe.model import Abilities, Options, Traffic
from infersan.probe.server import Server


async def probe(targets: Sequence[Target], options: Options) -> dict[str, Any]:
    """Returns what `--json` prints. Raises UsageError."""
    async with contextlib.AsyncExitStack() as stack:
        clients = [Client(target, options.timeout) for target in targets]
        for client in clients:
            stack.push_async_callback(client.close)
        options, evidence = await _gather(clients, options)
    measured = max(judgements.measured_tolerance(each.traffic) for each in evidence)
    tolerance = measured if options.tolerance is None else options.tolerance
    results = [verdict.result(each, options, tolerance) for each in evidence]
    compared = comparison.compare(*results) if len(results) == 2 else None
    last = compared or results[0]
    words = last["verdict"]
    if options.fitted and not last["exit_code"]:
        words += (
            f"\nThat holds for a workload cut down to the server's speed: {options.fitted}. "
            "Raise --time-budget for more."
        )
    return {
        "format": 1,
        "seed": options.seed,
        "fitted": options.fitted,
        "servers": results,
        "comparison": compared,
        "verdict": words,
        "exit_code": last["exit_code"],
    }


async def _gather(
    clients: list[Client], options: Options
) -> tuple[Options, list[verdict.Evidence]]:
    servers, rooms, paces = [], [], []
    asked = options
    for client in clients:
        try:
            with _bar(client, "looking at ", bar_format="{desc}"):
                server, context = await discovery.discover(client)
                if pace.applies(asked):
                    paces.append(await pace.measure(server))
                    options = pace.fit(asked, pace.Pace(*map(max, zip(*paces, strict=True))))
                rooms.append(await discovery.room(server, context, options))
        except discovery.Unusable as error:
            return asked, [_nothing(each, error if each is client else None) for each in clients]
        servers.append(server)
    # Both get the same requests and the same judgements, so only what both can do is used.
    can = Abilities(*map(all, zip(*(astuple(server.can) for server in servers), strict=True)))
    if not (can.chat or can.completions):
        raise UsageError("one server has only completions and the other only chat")
    if not can.chat and any(isinstance(case.prompt, list) for case in options.prompts):
        raise UsageError("the prompts hold messages, but the server refuses chat requests")
    # In turn, because two servers often share a machine.
    room = min(rooms)
    return options, [await _drive(replace(each, can=can), options, room) for each in servers]


async def _drive(server: Server, options: Options, room: int) -> verdict.Evidence:
    client, start = server.client, time.monotonic()
    before = await counters.scrape(client)
    with _bar(client) as progress:
        sender = traffic.Sender(server, options, progress)
        try:
            if options.soak and not (server.can.logprobs or server.can.chat_logprobs):
                raise traffic.Stopped("a bitwise soak needs logprobs, and the server gives none")
            await (soak.run if options.soak else traffic.run)(sender, room)
        except traffic.Stopped as error:
            sender.traffic.stopped = str(error)
    after = before if isinstance(before, str) else await counters.scrape(client)
    # Last, so that it also finds a model that has died meanwhile.
    is_silent = sender.traffic.stopped and sender.traffic.alone
    signs = vitals.Vitals() if is_silent else await vitals.examine(server)
    return verdict.Evidence(
        client.target.address.api,
        client.shown(server.model),
        server.can,
        sender.traffic,
        counters.during(before, after),
        time.monotonic() - start,
        signs,
    )


def _nothing(client: Client, error: discovery.Unusable | None) -> verdict.Evidence:
    url, why = client.target.address.api, str(error or "nothing was sent")
    signs = vitals.Vitals(why if isinstance(error, discovery.Dead) else None)
    return verdict.Evidence(url, "", Abilities(), Traffic(stopped=why), "not read", 0, signs)


def _bar(client: Client, doing: str = "", **style: Any) -> Any:
    """Shown only on a terminal."""
    title = doing + client.target.address.origin
    return tqdm(desc=title, unit="request", file=sys.stderr, disable=None, leave=False, **style)
