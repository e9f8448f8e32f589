"""Random traffic through vLLM's real scheduler, judged by an oracle and by infersan's report.

scripts/engine vllm-0.36 python -m lab.scenarios.traffic --seeds 0:1000
scripts/engine vllm-0.36 python -m lab.scenarios.traffic --mode fixed --seeds 10000: --steps 500000
"""

import argparse
import math
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from infersan.dashboards.report import summarize
from infersan.trace.reader import read
from lab.engines.versions import VLLM, runners
from lab.isolate import isolated
from lab.standin import Group, Setup
from lab.standin.client import DEFECTS, Client

# `report` and `contain` are played on traffic that meets vLLM's own preemption defect.
# `fixed` is played on traffic that provokes every known defect.
#   fixed, off: every answer is right, and there is no violation
#   report:     a violation names every request whose answer is wrong
#   contain:    every answer is right or ends in an error, which a violation explains
MODES = {
    "fixed": {"INFERSAN": "1", "INFERSAN_FIXES": "auto"},
    "report": {"INFERSAN": "1", "INFERSAN_FIXES": ""},
    "contain": {"INFERSAN": "contain", "INFERSAN_FIXES": ""},
    "off": {"INFERSAN": "0", "INFERSAN_FIXES": ""},
}
_SEEDS_PER_PROCESS = 100  # the first engine in a process takes ten times as long to start
_TIMEOUT = 1800  # for a process, which may be running at the lowest priority


@dataclass
class Result:
    """`problems` is empty when the mode's property held."""

    problems: list[str] = field(default_factory=list)
    seen: Counter[str] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)
    seeds: range = range(0)  # those played
    setups: set[Setup] = field(default_factory=set)


@dataclass
class _Played:
    """What the clients saw in one process. A client id is `SEED/NUMBER`."""

    wrong: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    crashes: list[str] = field(default_factory=list)
    setups: list[Setup] = field(default_factory=list)
    seen: Counter[str] = field(default_factory=Counter)


def random_setup(seed: int, contended: bool) -> Setup:
    """With `contended`, long prompts are prefilled in chunks beside requests that outrank them."""
    draw = random.Random(f"setup {seed}")
    size = draw.choice([2, 4] if contended else [2, 4, 8, 16])
    full, sliding = Group("full", size), Group("sliding", size, draw.randint(2, 5 * size))
    chunked, state = Group("chunked", size, size * draw.randint(1, 4)), Group("mamba", size)
    wide = (Group("full", 16), Group("mamba", 16))
    layouts = [
        (full,),
        (full,),
        (sliding,),
        (chunked,),
        (full, sliding),
        (Group("full", 2 * size), sliding),
        (full, state),
        wide,
    ]
    if not contended:
        longer = Group("sliding", size, sliding.span + size + 1)
        layouts += [(full, chunked), (sliding, longer), (sliding, state), (full, sliding, state)]
    groups = draw.choice(layouts)
    prefix_caching = draw.random() < 0.9 or contended
    partial_hits = groups is wide and prefix_caching

    runner = draw.choice(runners()).name
    drafts = draw.choice([0, 0, 1, 3])
    if chunked in groups and VLLM < (0, 35):
        drafts = 0  # 0.30 refuses EAGLE with chunked local attention
    async_scheduling = draw.random() < 0.6
    # Where there are two runners, only V1 has n-gram drafts, and only without async scheduling.
    has_ngram = len(runners()) == 1 or (runner == "v1" and not async_scheduling)

    depths = [1, 1, 1, 2] if contended else [1, 1, 1, 2, 1, 1, 2, 4]
    max_length = draw.choice([160, 256] if contended else [64, 96, 160])
    # vLLM refuses a pool too small for one request of the greatest length.
    one_request = sum(
        2 + drafts if group.kind == "mamba" else math.ceil(max_length / group.block_size) + 1
        for group in groups
    )
    return Setup(
        groups=groups,
        blocks=2 + int(one_request * draw.uniform(1, 1.6 if contended else 3)),
        max_length=max_length,
        token_budget=draw.choice([64, 256] if contended else [24, 64, 256]),
        max_sequences=draw.choice([4, 8] if contended else [2, 4, 8]),
        chunk_threshold=draw.choice([16, 32] if contended else [0, 0, 7, 16, 32]),
        prefix_caching=prefix_caching,
        hash_block_size=draw.choice([2, 4]) if partial_hits else None,
        dense_checkpoints=draw.random() < 0.5,
        reserve_prompt=draw.random() < (0.3 if contended else 0.6),
        policy="priority" if contended else draw.choice(["fcfs", "priority"]),
        async_scheduling=async_scheduling,
        pipeline_depth=draw.choice(depths) if async_scheduling or not drafts else 1,
        drafts=drafts,
        drafter="ngram" if has_ngram and draw.random() < 0.5 else "eagle",
        runner=runner,
        prefill_checkpoints=VLLM >= (0, 36) and draw.random() < 0.7,
    )


def check(
    mode: str, seeds: range, provoke: Collection[str] = (), steps: float = math.inf
) -> Result:
    """Plays seeds until they end or have made `steps`, and tests the mode's property.

    `provoke` holds names from `DEFECTS`.
    """
    result, contended = Result(), mode in ("report", "contain")
    provoke = tuple(DEFECTS) if mode == "fixed" else provoke
    for first in range(0, len(seeds), _SEEDS_PER_PROCESS):
        batch = seeds[first : first + _SEEDS_PER_PROCESS]
        with tempfile.TemporaryDirectory() as folder:
            env, left = {**MODES[mode], "INFERSAN_DIR": folder}, steps - result.seen["steps"]
            played = isolated(_play, batch, contended, provoke, left, env=env, timeout=_TIMEOUT)
            report = summarize([] if mode == "off" else read(folder))
        result.problems += played.crashes + _problems(mode, batch, played, report)
        result.seen += played.seen + Counter(violations=len(report["violations"]))
        result.checks += Counter(report["checks"])
        result.seeds = seeds[: first + len(played.setups)]
        result.setups.update(played.setups)
        # With no step made, an endless range would never reach `steps`.
        if result.seen["steps"] >= steps or not played.seen["steps"]:
            break
    return result


def _play(seeds: range, contended: bool, provoke: Collection[str], steps: float) -> _Played:
    played = _Played()
    for seed in seeds:
        if played.seen["steps"] >= steps:
            break
        played.setups.append(setup := random_setup(seed, contended))
        try:
            client = Client(setup, seed, 0 if contended or seed % 3 == 0 else 8, provoke)
            client.run()
        except Exception:
            played.crashes.append(f"seed {seed}: {setup}\n{traceback.format_exc(limit=-4)}")
            continue
        played.seen += client.seen + Counter(turn.end for turn in client.turns)
        played.failed |= {turn.client_id for turn in client.turns if turn.end == "failed"}
        played.wrong |= {turn.client_id for turn in client.turns if not turn.is_right(setup)}
    played.seen["wrong"] = len(played.wrong)
    return played


def _problems(mode: str, seeds: range, played: _Played, report: dict[str, Any]) -> list[str]:
    violations = report["violations"]
    named = {request for violation in violations for request in violation["requests"]}
    may_be_wrong = {"report": named, "contain": played.failed}.get(mode, set())
    may_fail = named if mode == "contain" else set()

    def where(requests: list[str]) -> str:
        if requests:
            return f"seed {requests[0].partition('/')[0]}"
        return f"seeds {seeds.start}:{seeds.stop}"

    problems = [f"{where([r])}: {r} is wrong" for r in sorted(played.wrong - may_be_wrong)]
    problems += [f"{where([r])}: {r} failed" for r in sorted(played.failed - may_fail)]
    if mode == "fixed":
        problems += [
            f"{where(v['requests'])}: {v['invariant']}: {v['message']}" for v in violations
        ]
    if mode != "off" and not played.crashes and report["steps"] != played.seen["steps"]:
        problems.append(f"{where([])}: {report['steps']} of {played.seen['steps']} steps checked")
    if report["internal_errors"]:
        problems.append(f"{where([])}: internal errors: {report['errors']}")
    return problems


def _seeds(text: str) -> range:
    first, last = text.split(":")
    return range(int(first), int(last or sys.maxsize))


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m lab.scenarios.traffic", description=__doc__.splitlines()[0]
    )
    parser.add_argument(
        "--seeds", type=_seeds, metavar="A:B", help="A to B-1, or from A on; default: 0:100"
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="stop with the seed that makes N steps with work"
    )
    parser.add_argument(
        "--mode", choices=MODES, action="append", help="may be repeated; default: all but off"
    )
    parser.add_argument(
        "--provoke",
        choices=DEFECTS,
        action="append",
        default=[],
        help="; ".join(f"{name} ({defect})" for name, defect in DEFECTS.items()),
    )
    options = parser.parse_args()
    seeds = options.seeds
    if seeds is None:
        seeds = range(sys.maxsize if options.steps else 100)
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    if seeds.stop == sys.maxsize and not options.steps:
        parser.error("seeds with no end need --steps")
    held = True
    for mode in options.mode or ["fixed", "report", "contain"]:
        began = _cpu_seconds()
        result = check(mode, seeds, options.provoke, options.steps or math.inf)
        print(
            f"{mode}: {result.seen['steps']} steps, {len(result.setups)} configurations"
            f" (seeds {result.seeds.start}:{result.seeds.stop}),"
            f" {result.seen['violations']} violations, {result.seen['wrong']} wrong answers,"
            f" {len(result.problems)} problems, in {_cpu_seconds() - began:.0f} CPU seconds",
            *result.problems,
            sep="\n  ",
        )
        print(f"  seen: {dict(result.seen)}\n  checks: {dict(result.checks)}", flush=True)
        held &= not result.problems
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
