"""A whole run: find the checkpoint, ask the server, and score its answers."""

import asyncio
import contextlib
import time
from typing import Any

from infersan.probe import discovery, symptoms, vitals
from infersan.probe.address import Target
from infersan.probe.client import TIMED_OUT, Client
from infersan.reference.settings import NotCoveredError
from infersan.verify import local, progress, served, values, verdict, workload
from infersan.verify.model import ALONE, CROWD, Evidence, Exchange, NoVerdict, Options
from infersan.verify.tokens import Vocabulary


def verify(target: Target, options: Options) -> dict[str, Any]:
    """Returns what `--json` prints. Raises UsageError."""
    start, evidence = time.monotonic(), Evidence(target.address.api)
    try:
        checkpoint = asyncio.run(_gather(target, options, evidence))
        _identify(checkpoint.vocabulary, evidence)
        # Outside the event loop, where Ctrl-C would wait for the reference to finish.
        if not (evidence.foreign or evidence.dead):
            evidence.values = values.compare(checkpoint, evidence, options)
    except discovery.Dead as error:
        evidence.dead = str(error)
    except (NoVerdict, discovery.Unusable) as error:
        evidence.stopped = str(error)
    except NotCoveredError as error:
        evidence.stopped = f"the reference cannot run this checkpoint: {error}"
    return verdict.outcome(evidence, options) | {"seconds": round(time.monotonic() - start, 1)}


async def _gather(target: Target, options: Options, evidence: Evidence) -> local.Local:
    async with contextlib.AsyncExitStack() as stack:
        client = Client(target, options.timeout)
        stack.push_async_callback(client.close)
        listing = await served.listing(client)
        evidence.model, evidence.listed_path = map(client.shown, (listing.name, listing.path))
        folder = local.locate(listing, options)
        evidence.checkpoint, evidence.adapter = str(folder), local.adapter(listing, options)
        dialect = await served.dialect(client, listing.name)
        with progress.stage("loading the tokenizer"):
            checkpoint = local.load(folder, options)
        config = checkpoint.config
        evidence.dtype = str(config.get("dtype") or config.get("torch_dtype") or "")
        evidence.has_code = "auto_map" in config
        completions = dialect.server.can.completions
        evidence.exchanges, evidence.not_tested = workload.plan(
            checkpoint, listing.context, completions, dialect.chat_problem, options
        )
        await _send(dialect, evidence.exchanges, options)
    return checkpoint


async def _send(dialect: served.Dialect, exchanges: list[Exchange], options: Options) -> None:
    hung = False

    async def send(exchange: Exchange, seats: asyncio.Semaphore) -> None:
        nonlocal hung
        async with seats:
            if hung:  # or each of the rest would wait as long
                exchange.answer.error = "not sent after another timed out"
            else:
                exchange.answer = await dialect.ask(exchange.case, options.max_tokens)
                hung |= exchange.answer.error == TIMED_OUT
        bar.update()

    with progress.stage(f"sending {len(exchanges):,} requests", len(exchanges)) as bar:
        for phase, count in (ALONE, 1), (CROWD, options.concurrency):
            seats = asyncio.Semaphore(count)
            await asyncio.gather(*(send(each, seats) for each in exchanges if each.phase == phase))


def _identify(vocabulary: Vocabulary, evidence: Evidence) -> None:
    """Finds the tokens that the server's model read and wrote.

    The server's own prompt is taken where it is given, so that a wrong template is not blamed on
    the model as well.
    """
    for each in evidence.exchanges:
        answer = each.answer
        if symptoms.blames_nan(answer):
            evidence.dead = vitals.nan_in(answer)
        if answer.error:
            continue
        given = answer.prompt_ids
        if any(not 0 <= token < vocabulary.size for token in given + answer.ids):
            evidence.foreign = f"the server uses token ids beyond its {vocabulary.size:,}"
            return
        if given:
            each.prompt = given
        elif each.expected and answer.prompt_length in (None, len(each.expected)):
            each.prompt = each.expected
        if each.prompt:
            each.decoded = vocabulary.decoded(answer, each.prompt, each.is_chat)
    garbled = [
        vocabulary.is_unrelated(each.expected, each.answer.prompt_ids)
        for each in evidence.exchanges
        if each.expected and each.answer.prompt_ids and not each.is_chat
    ]
    if sum(garbled) > len(garbled) / 2:
        evidence.foreign = "the server's token ids spell other words in its vocabulary"
