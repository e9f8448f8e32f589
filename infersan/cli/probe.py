"""Test a live OpenAI-compatible server for corrupt answers, or compare two."""

import argparse
import json
import math
import os
import re
import secrets
from typing import Any

from infersan import catalog
from infersan.cli.numbers import real, whole
from infersan.errors import UsageError
from infersan.probe import address, prompts, workloads
from infersan.probe.model import Options


def configure(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, kind: Any, unit: str, text: str, default: int | None = None) -> None:
        add(flag, type=kind, metavar=unit, help=text, default=default)

    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="the server, such as localhost:8000; two to compare")
    add("--model", help="default: the first that the server lists")
    add("--json", action="store_true", help="print JSON")
    add(
        "--require",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help=f"must run live: {', '.join(catalog.PATHS)}",
    )
    add("--metrics", metavar="URL", help="infersan's metrics (default: the server's /metrics)")

    add = parser.add_argument_group("workload").add_argument
    add("--workloads", metavar="A,B", help=f"default: {', '.join(workloads.NAMES)}")
    add("--prompts", metavar="FILE", help="your own instead, as text or JSON Lines; - for stdin")
    number("--soak", whole(1, 10_000), "N", "instead, N rounds that must be bitwise equal")
    number("--concurrency", whole(1, 512), "N", "default: 8", 8)
    number("--rounds", whole(1, 1000), "N", "crowds to send (default: 3)")
    number("--max-tokens", whole(2, 4096), "N", "of an answer (default: 24)")
    text = "of the longest prompt (default: 1024, or what fits)"
    number("--prompt-tokens", whole(32, 200_000), "N", text)
    text = "on a slow server, lower those three defaults to take about this long (default: 120)"
    number("--time-budget", real(1, 86_400, "s"), "SECONDS", text, 120)
    add("--priorities", action="store_true", help="give requests in a crowd random priorities")
    add("--seed", type=int, metavar="N", help="repeat the workload of an earlier run")

    add = parser.add_argument_group("judging").add_argument
    text = "the drift of a logprob that counts as rounding (default: measured)"
    number("--tolerance", real(0, 100), "NATS", text)
    text = "that must be reached (default: three quarters of --concurrency)"
    number("--min-concurrency", whole(1, 512), "N", text)
    text = "of requests that may fail (default: 0)"
    number("--max-errors", real(0, 100, "%"), "PERCENT", text, 0)

    add = parser.add_argument_group("access").add_argument
    add("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY; only for the first server")
    add("--api-key-env", metavar="NAME", help="the variable that holds the key")
    number("--timeout", real(0.001, 86_400, "s"), "SECONDS", "for each request (default: 120)", 120)

    add = parser.add_argument_group("comparison").add_argument
    add("--compare", metavar="URL", help="the second server")
    add("--second-model", metavar="MODEL", help="default: as --model")
    add("--second-metrics", metavar="URL", help="as --metrics")
    add("--second-api-key-env", metavar="NAME", help="default: no key")
    parser.epilog = (
        "Exit codes: 0 clean; 1 corruption or a dead model; 2 bad usage or unreachable; 3 no "
        "verdict: requests failed, too little was judged, the load was not reached, or a required "
        "path never ran."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    import asyncio

    from infersan.probe import counters, session, summary

    # In `--require full localhost:8000`, argparse hands the URL to --require.
    strays = [word for word in args.require if re.search(r"[:./]|^localhost$|^\d+$", word)]
    required = counters.path_names([word for word in args.require if word not in strays])
    targets = _targets(args, [*args.urls, *strays, *filter(None, [args.compare])])
    outcome = asyncio.run(session.probe(targets, _options(args, required)))
    text = json.dumps(outcome, indent=2) if args.json else summary.render(outcome)
    return text, outcome["exit_code"]


def _targets(args: argparse.Namespace, urls: list[str]) -> list[address.Target]:
    if len(urls) not in (1, 2):
        raise UsageError("give one URL, or two to compare: infersan probe localhost:8000")
    second_key = _key(_variable(args.second_api_key_env))
    sides = [
        (args.model, args.metrics, api_key(args)),
        (args.second_model or args.model, args.second_metrics, second_key),
    ]
    return [
        address.Target(address.parse(url), model, address.parse(metrics) if metrics else None, key)
        for url, (model, metrics, key) in zip(urls, sides, strict=False)
    ]


def api_key(args: argparse.Namespace) -> str | None:
    return _key(args.api_key or _variable(args.api_key_env) or os.environ.get("OPENAI_API_KEY"))


def _variable(name: str | None) -> str | None:
    if name is not None and not os.environ.get(name.lstrip("$")):
        # Not quoted: it may be the key itself, given by mistake.
        raise UsageError("the variable that should hold the API key is not set; give its name")
    return name and os.environ[name.lstrip("$")]


def _key(typed: str | None) -> str | None:
    key = (typed or "").strip().strip("\"'").removeprefix("Bearer ")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the API key holds a character that cannot be sent in a header")
    return key or None


def _options(args: argparse.Namespace, required: tuple[str, ...]) -> Options:
    from infersan.probe.pace import DEFAULTS

    sizes = {name: getattr(args, name) or size for name, size in DEFAULTS.items()}
    names = tuple((args.workloads or "").lower().replace(",", " ").split())
    if unknown := [name for name in names if name not in workloads.NAMES]:
        raise UsageError(f"no workload {unknown[0]!r}; choose from {', '.join(workloads.NAMES)}")
    if args.soak and (names or args.tolerance is not None or args.priorities):
        raise UsageError("--soak takes none of --workloads, --tolerance and --priorities")
    if args.soak and args.concurrency < 2:
        raise UsageError("--soak needs neighbours: give a --concurrency of 2 or more")
    if (args.min_concurrency or 0) > args.concurrency:
        raise UsageError(f"--min-concurrency is above --concurrency, {args.concurrency}")
    own = prompts.read(args.prompts) if args.prompts is not None else ()
    return Options(
        workloads=names or (() if own else workloads.NAMES),
        prompts=own,
        concurrency=args.concurrency,
        min_concurrency=args.min_concurrency or math.ceil(args.concurrency * 3 / 4),
        rounds=sizes["rounds"],
        soak=args.soak or 0,
        max_tokens=sizes["max_tokens"],
        prompt_tokens=sizes["prompt_tokens"],
        priorities=args.priorities,
        tolerance=args.tolerance,
        max_errors=args.max_errors / 100,
        required=required,
        timeout=args.timeout,
        seed=secrets.randbelow(10**9) if args.seed is None else args.seed,
        time_budget=args.time_budget,
        adjustable=tuple(name for name in sizes if getattr(args, name) is None),
    )
