"""Random traffic through vLLM's real scheduler, judged by an oracle and by infersan's report.

scripts/engine vllm-0.35 python -m lab.traffic --seeds 0:1000
"""

import argparse
import math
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
from lab.isolate import isolated
from lab.standin import Group, Setup
from lab.standin.client import DEFECTS, Client
from lab.versions import VLLM, runners

# `report` and `contain` are played on traffic that meets vLLM's own preemption defect.
#   fixed, off: every answer is right, and there is no violation
#   report:     a violation names every request whose answer is wrong
#   contain:    every answer is right or ends in an error, which a violation explains
MODES = {
    "fixed": {"INFERSAN": "1", "INFERSAN_FIXES": "preemption-cache"},
    "report": {"INFERSAN": "1", "INFERSAN_FIXES": ""},
    "contain": {"INFERSAN": "contain", "INFERSAN_FIXES": ""},
    "off": {"INFERSAN": "0", "INFERSAN_FIXES": ""},
}
_CHAINED_COPY = "is copied at the start of the step"
_SEEDS_PER_PROCESS = 20  # the first engine in a process takes ten times as long to start


@dataclass
class Result:
    """`problems` is empty when the mode's property held."""

    problems: list[str] = field(default_factory=list)
    seen: Counter[str] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)


@dataclass
class _Played:
    """What the clients saw in one process. A client id is `SEED/NUMBER`."""

    wrong: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    crashes: list[str] = field(default_factory=list)
    seen: Counter[str] = field(default_factory=Counter)


def random_setup(seed: int, contended: bool) -> Setup:
    """With `contended`, long prompts are prefilled in chunks beside requests that outrank them."""
    draw = random.Random(f"setup {seed}")
    size = draw.choice([2, 4] if contended else [2, 4, 8, 16])
    full, sliding = Group("full", size), Group("sliding", size, draw.randint(2, 5 * size))
    layouts = [
        (full,),
        (full,),
        (sliding,),
        (Group("chunked", size, size * draw.randint(1, 4)),),
        (full, sliding),
        (Group("full", 2 * size), sliding),
        (full, Group("mamba", size)),
        (Group("full", 16), Group("mamba", 16)),
    ]
    groups = draw.choice(layouts)
    prefix_caching = draw.random() < 0.9 or contended
    partial_hits = groups is layouts[-1] and prefix_caching

    runner = draw.choice(runners()).name
    drafts = draw.choice([0, 0, 1, 3])
    if groups[0].kind == "chunked" and VLLM < (0, 35):
        drafts = 0  # 0.30 refuses EAGLE with chunked local attention
    async_scheduling = draw.random() < 0.6
    # Where there are two runners, only V1 has n-gram drafts, and only without async scheduling.
    has_ngram = len(runners()) == 1 or (runner == "v1" and not async_scheduling)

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
        pipeline_depth=draw.choice([1, 1, 1, 2]) if async_scheduling or not drafts else 1,
        drafts=drafts,
        drafter="ngram" if has_ngram and draw.random() < 0.5 else "eagle",
        runner=runner,
    )


def check(mode: str, seeds: range, provoke: Collection[str] = ()) -> Result:
    """Plays each seed and tests the mode's property. `provoke` holds names from `DEFECTS`."""
    result = Result()
    for first in range(0, len(seeds), _SEEDS_PER_PROCESS):
        batch = seeds[first : first + _SEEDS_PER_PROCESS]
        with tempfile.TemporaryDirectory() as folder:
            env = {**MODES[mode], "INFERSAN_DIR": folder}
            played = isolated(_play, batch, mode in ("report", "contain"), provoke, env=env)
            report = summarize([] if mode == "off" else read(folder))
        result.problems += played.crashes + _problems(mode, batch, played, report)
        result.seen += played.seen + Counter(violations=len(report["violations"]))
        result.checks += Counter(report["checks"])
    return result


def _play(seeds: range, contended: bool, provoke: Collection[str]) -> _Played:
    played = _Played()
    for seed in seeds:
        setup = random_setup(seed, contended)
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

    if mode == "fixed":
        # vLLM can copy a block that the same step fills. That has no fix, so it need only be named.
        chained = [v for v in violations if any(_CHAINED_COPY in line for line in v["details"])]
        struck = tuple(v["requests"][0].partition("/")[0] + "/" for v in chained)
        may_be_wrong = {request for request in named if request.startswith(struck)}
        violations = [v for v in violations if may_be_wrong.isdisjoint(v["requests"])]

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
    if report["internal_errors"]:
        problems.append(f"{where([])}: internal errors: {report['errors']}")
    return problems


def _seeds(text: str) -> range:
    first, last = text.split(":")
    return range(int(first), int(last))


def main() -> int:
    parser = argparse.ArgumentParser("python -m lab.traffic", description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=_seeds, default=range(100), metavar="A:B", help="A to B-1")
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
    held = True
    for mode in options.mode or ["fixed", "report", "contain"]:
        result = check(mode, options.seeds, options.provoke)
        print(f"{mode}: {len(result.problems)} problems", *result.problems, sep="\n  ")
        print(f"  seen: {dict(result.seen)}\n  checks: {dict(result.checks)}", flush=True)
        held &= not result.problems
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
