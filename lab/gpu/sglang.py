"""One run of `scripts/gpu` with SGLang: python -m lab.gpu.sglang CASE RESULT_FILE.

A stock server beside the others says what is right.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lab import models
from lab.engines import hosts
from lab.gpu.catalog import ON_CPU, PROGRESS, seconds_left
from lab.models import prompt, wide
from lab.sglang import sampling, server, speculation
from lab.sglang.faults.layers import HICACHE
from lab.sglang.server import Server
from lab.waiting import eventually

Seen = dict[str, tuple[bool, object]]
Side = tuple[Sequence[str], Mapping[str, str]]  # a server's flags and variables

_OFF, _CONTAIN = {"INFERSAN": "0"}, {"INFERSAN": "contain"}
_REFERENCE = {"INFERSAN_REFERENCE": "auto"}  # its default, which the lab overrides
_CANARY = "--kv-canary=log", "--kv-canary-real-data=partial", "--disable-prefill-cuda-graph"
_FAULTS = {
    "LAB_FAULT": "lab.sglang.faults.kv:install,lab.sglang.faults.values:install",
    # SGLang's own count of free slots would end the server at its next idle moment.
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0",
}
# With the rule that must name the victim.
_RULES = {
    "foreign_hit": "kv.identity",
    "shifted_hit": "kv.written",
    "stale_position": "device.slots",
    "stray_write": "device.slots",
    "nan_in_cache": "device.finite",
    "altered_token": "step.inputs",
    "foreign_sample": "sampler.choice",
    "foreign_input": "device.inputs",
    "dead_model": "device.finite",
    "early_free": "kv.ownership",
    "flipped_kv": "kv.content",
    "flipped_weight": "weights.content",  # which fails every later request
}


@contextlib.contextmanager
def servers(model: str, **sides: Side) -> Iterator[dict[str, Server]]:
    """Started side by side. Only the canary's may fail to start, and is then left out."""
    folder = Path(os.environ["INFERSAN_DIR"]).parent
    with hosts.like_a_pod(), contextlib.ExitStack() as stack:  # a store listens on every address
        started = {
            name: stack.enter_context(
                server.serve(folder / name, *flags, model=model, env=env, wait=False)
            )
            for name, (flags, env) in sides.items()
        }
        for name, each in [*started.items()]:
            try:
                each.wait_until_healthy(min(400, seconds_left()))
            except server.ServerFailed:
                if name != "canary":
                    raise
                del started[name]
        yield started


def healthy(model: str, flags: Sequence[str] = (), *, is_plain: bool = False) -> Seen:
    """Requests that run alone must keep their tokens, and crowds be silent. Verifying random
    samples takes FlashInfer, so only a plain server gets those, and the reference."""
    flags, env = (
        ("--chunked-prefill-size=64", *flags),
        _CONTAIN | _REFERENCE if is_plain else _CONTAIN,
    )
    with servers(model, off=(flags, _OFF), on=(flags, env)) as both:
        prompts = [prompt(0, 48) + prompt(n + 1, 1 + 23 * n) for n in range(2 if ON_CPU else 6)]
        off, on = (
            [each.generate(f"alone-{n}", its, 16).tokens for n, its in enumerate(prompts)]
            for each in both.values()
        )
        statuses = set()
        for wave in range(1 if ON_CPU else 6):
            crowd = {f"{wave}-{n}": prompts[0] + prompt(wave + n, 3 + 17 * n) for n in range(7)}
            replies = [*both["on"].together(crowd, 24).values()]
            replies += sampling.crowd(both["on"], wave) if is_plain else []
            statuses |= {each.status for each in replies}
            if seconds_left() < 20:
                break
        awaited = "reference_ratio" if is_plain else "worst_score"
        eventually(lambda: both["on"].report()["audits"][awaited], min(30, seconds_left()))
        report = both["on"].report()
    return {
        "the same tokens on and off": (off == on and all(on), len(prompts)),
        "crowds are served": (statuses == {200}, statuses),
        "silence": (not (report["violations"] or report["errors"]), _found(report)),
        "checks": (bool(report["checks"]), report["checks"]),
        "paths": (ON_CPU or "full" in report["paths"], report["paths"]),
        "audits": (bool(report["audits"][awaited]), report["audits"]),
        "gaps": (True, [f"{gap['invariant']}: {gap['reason']}" for gap in report["not_covered"]]),
    }


def faults() -> Seen:
    """The same faults under `contain` and under SGLang's own canary."""
    sides = {"on": ((), _CONTAIN | _FAULTS), "canary": (_CANARY, _OFF | _FAULTS)}
    seen: Seen = {}
    with servers(wide.llama(), **({"on": sides["on"]} if ON_CPU else sides)) as started:
        on, canary = started["on"], started.get("canary")
        for fault, rule in _RULES.items():
            before = len(on.report()["violations"])
            right, answer = _strike(on, fault)
            eventually(lambda before=before: on.report()["violations"][before:], 5)
            report = on.report()
            found = report["violations"][before:]
            is_named = any(
                each["invariant"] == rule and f"victim-{fault}" in each["requests"]
                for each in found
            )
            said = [_found(report | {"violations": found}), f"canary: {_sung(canary, fault)}"]
            is_safe = answer.error or answer.tokens == right or fault.startswith("flipped")
            seen[fault] = (
                is_named and bool(is_safe),
                ["failed" if answer.error else answer.tokens == right, *said],
            )
            print(PROGRESS, fault, seen[fault], flush=True)
    return seen


def _strike(server: Server, fault: str) -> tuple[list[int], server.Reply]:
    """The victim's prompt and a neighbour's are cached first."""
    own, other = prompt(fault, 60), prompt(f"not {fault}", 60)
    server.generate("warm", own, 1)
    length = 300 if fault.startswith("flipped") else 12  # a patrol takes its time
    right = server.generate("twin", own, length).tokens
    server.generate(f"neighbour-{fault}", other, 1)
    return right, server.generate(f"victim-{fault}", own, length)


def _sung(canary: Server | None, fault: str) -> str:
    if canary is None:
        return "did not start"

    def warnings() -> int:
        return canary.log.read_text(errors="replace").count("kv_canary violation")

    before = warnings()
    try:
        _strike(canary, fault)
        canary.generate("later", prompt(1, 9), 8)  # it reads its findings a few steps late
    except OSError:
        return "its server is gone"
    return f"{warnings() - before} warnings"


def audits() -> Seen:
    """A decode kernel that is off, and a weight that is misread."""
    model, seen = "lab.sglang.faults.model", {}
    sides = {
        "model.replay": ((), {"INFERSAN": "1", "LAB_FAULT": f"{model}:decode_off"}),
        "model.reference": (
            (),
            {"INFERSAN": "1", "LAB_FAULT": f"{model}:misread_weight", **_REFERENCE},
        ),
    }
    with servers(wide.llama(), **sides) as started:
        for each in started.values():
            each.together({f"audited-{n}": prompt(n, 40) for n in range(8)}, 24)
        for rule, each in started.items():
            found = eventually(
                lambda each=each: each.report()["violations"], min(60, seconds_left())
            )
            said = [[v["message"], *v["details"]] for v in found] or each.report()["audits"]
            seen[rule] = {v["invariant"] for v in found} == {rule}, said
    return seen


def graphs() -> Seen:
    """A graph of too few rows, and then a weight that moves, which no later graph survives."""
    env, seen = _CONTAIN | {"LAB_FAULT": "lab.sglang.faults.graphs:install"}, {}
    with servers(wide.llama(), on=((), env)) as started:
        on = started["on"]
        for fault, rule in ("small_graph", "graph.batch"), ("moved_weight", "graph.addresses"):
            on.generate("warm", prompt(fault, 30), 1)
            right, before = on.generate("twin", prompt(fault, 30), 40).tokens, on.report()
            time.sleep(0.5)  # every weight is looked at only a few times a second
            crowd = {"other": prompt(1, 30), f"victim-{fault}": prompt(fault, 30)}
            answer = on.together(crowd, 40)[f"victim-{fault}"]
            time.sleep(1)
            found = (report := on.report())["violations"][len(before["violations"]) :]
            is_named = rule in {each["invariant"] for each in found}
            is_named &= bool(before["checks"].get(rule))
            said = [answer.error or answer.tokens == right, _found(report | {"violations": found})]
            seen[fault] = is_named, said
    return seen


def host_tier() -> Seen:
    """An accessor that does not wait for its layer, while the copy stream is late."""
    layers = "lab.sglang.faults.layers"
    late = f"{layers}:{'hicache' if ON_CPU else 'late_copies'}"
    flags, racing = (*HICACHE, "--max-total-tokens=512"), f"{late},{layers}:private_keys"
    sides = {
        "healthy": (flags, {"INFERSAN": "1", "LAB_FAULT": late}),
        "racing": (flags, {"INFERSAN": "1", "LAB_FAULT": racing}),
        "fixed": (flags, {"INFERSAN": "1", "LAB_FAULT": racing, "INFERSAN_FIXES": "auto"}),
    }
    seen: Seen = {}
    with servers(wide.llama(), **sides) as started:
        for name, each in started.items():
            each.generate("warm", prompt(0, 200), 1)
            right = each.generate("twin", prompt(0, 200), 6).tokens
            for seed in range(1, 5):
                each.generate(f"filler-{seed}", prompt(seed, 200), 2)
            answer, report = each.generate("victim", prompt(0, 200), 6), each.report()
            rules = {found["invariant"] for found in report["violations"]}
            passed = "transfer.order" in rules if name == "racing" else not rules
            passed &= answer.cached > 100 and (answer.tokens == right) == (name != "racing")
            seen[name] = passed, [right, answer, _found(report)]
    return seen


def _found(report: Mapping[str, Any]) -> list[object]:
    said = (f"{v['invariant']} {v['action']}: {v['message']}" for v in report["violations"][:4])
    return [*said, *report["errors"]]


CASES: dict[str, Callable[[], Seen]] = {
    "sglang-healthy": lambda: healthy(wide.llama(), is_plain=True),
    "sglang-window": lambda: healthy(models.tiny("mixed"), [server.WINDOW]),
    "sglang-drafts": lambda: healthy(models.tiny("llama"), speculation.standalone()),
    "sglang-audits": audits,
    "sglang-faults": faults,
    "sglang-graphs": graphs,
    "sglang-host-tier": host_tier,
}


def main(case: str, result_file: str) -> None:
    seen = CASES[case]()
    said = {name: f"{'passed' if ok else 'FAILED'}, {what}" for name, (ok, what) in seen.items()}
    passed = all(ok for ok, _ in seen.values())
    Path(result_file).write_text(json.dumps({"passed": passed, "seen": said, "report": None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
