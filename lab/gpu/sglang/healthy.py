"""Healthy traffic, with infersan on and off."""

import itertools
import time
from collections.abc import Mapping, Sequence

from lab.gpu.catalog import ON_CPU, PROGRESS, seconds_left
from lab.gpu.sglang.faults import struck
from lab.gpu.sglang.sides import CONTAIN, FAULTS, OFF, REFERENCE, Seen, findings, servers
from lab.models import prompt
from lab.sglang import sampling


def healthy(
    model: str, flags: Sequence[str] = (), rules: Mapping[str, str] | None = None, *patches: str
) -> Seen:
    """Requests that run alone must keep their tokens, and crowds be silent. Then come the faults
    that only such a server can have, with their `rules`. Verifying random samples takes
    FlashInfer, so only a plain server gets those, and the reference."""
    is_plain, flags = not flags, ("--chunked-prefill-size=64", *flags)
    env = {"SGLANG_SWA_EVICTION_INTERVAL": "4"}
    if rules:
        env |= FAULTS | {"LAB_FAULT": ",".join([FAULTS["LAB_FAULT"], *patches])}
    checked = env | (CONTAIN | REFERENCE if is_plain else CONTAIN)
    with servers(model, off=(flags, env | OFF), on=(flags, checked)) as both:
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
        awaited = "reference_ratio" if is_plain else "clean"
        # The reference turns away what comes during a pass, and its first may have too few tokens.
        deadline, seeds = time.time() + min(90, seconds_left()), itertools.count()
        while time.time() < deadline and not both["on"].report()["audits"][awaited]:
            both["on"].together({f"late-{n}": prompt(next(seeds), 30) for n in range(3)}, 48)
            time.sleep(1)
        report = both["on"].report()
        print(PROGRESS, off == on, findings(report), report["audits"], flush=True)
        faults = struck(both["on"], rules or {})
    return {
        "the same tokens on and off": (off == on and all(on), len(prompts)),
        "crowds are served": (statuses == {200}, statuses),
        "silence": (not (report["violations"] or report["errors"]), findings(report)),
        "checks": (bool(report["checks"]), report["checks"]),
        "paths": (ON_CPU or "full" in report["paths"], report["paths"]),
        "audits": (bool(report["audits"][awaited]), report["audits"]),
        "gaps": (True, [f"{gap['invariant']}: {gap['reason']}" for gap in report["not_covered"]]),
        **faults,
    }
