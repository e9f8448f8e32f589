"""The cases of `scripts/gpu` with two ranks over NCCL. Each is a run of acts on one server: the
healthy control first, and last a fault that the server does not survive."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from lab.engines.disaggregated import reply
from lab.engines.parallel import EP, PP, TP
from lab.gpu import nodes
from lab.gpu.catalog import ON_CPU, PROGRESS
from lab.gpu.hangs import DEVICE, PROMISED, SEQUENCE, STALL, Outcome, described, freeze, judged, of
from lab.gpu.nodes import Nodes
from lab.models import wide
from lab.scenarios.defects import prompt
from lab.waiting import eventually

Violations = Callable[[], list[dict[str, Any]]]  # those since the act began
Act = Callable[[Nodes, Violations], Outcome]

_PATIENCE = 40
_MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
_OVERLAP = "--enable-dbo", "--dbo-decode-token-threshold=2", "--dbo-prefill-token-threshold=32"


def healthy(
    engine: Nodes, new: Violations, *, counts: Sequence[str] = ("model.replay",)
) -> Outcome:
    """Overlapping requests, and then more than the limit of idleness."""

    def ask(n: int) -> int:
        return engine.head.complete(f"healthy-{n}", prompt(0, 40) + prompt(n, 9 * n), 10).status

    with ThreadPoolExecutor(4) as pool:
        statuses = [ask(1), *pool.map(ask, range(2, 6))]
    time.sleep(PROMISED)
    wanted = SEQUENCE, STALL, "sampler.choice", *counts

    def missing() -> list[str]:
        report = engine.report()
        return [each for each in wanted if not (report["checks"] | report["paths"]).get(each)]

    is_covered = eventually(lambda: not missing(), _PATIENCE / 2)
    said = f"statuses {statuses}, unchecked {missing()}, {described(new())}"
    return {*statuses} == {200} and is_covered and not new(), said


def hang(name: str, word: str, engine: Nodes, new: Violations, rule: str = STALL) -> Outcome:
    """`word` must be in the message."""
    name, is_fatal = f"victim-{name}", name.startswith(("killed", "skipped", "mis_sized"))
    with engine.head.sent(name, prompt(len(name), 100), 6, cache_salt=name) as connection:
        eventually(lambda: of(new(), rule), _PATIENCE)
        is_served = is_fatal or reply(connection).status == 200
    if not (struck := engine.strike(name)):
        return False, "the fault did not strike"
    passed, said = judged(new(), rule, word, *struck)
    return passed and is_served, said


def frozen(engine: Nodes, new: Violations) -> Outcome:
    """From outside and in the middle of an answer, when both ranks have work queued."""
    with engine.head.sent("frozen", prompt(3, 20), 480, stream=True) as connection:
        connection.getresponse().readline()
        began = freeze(engine.servers[1].process.pid)
    time.sleep(2)
    return judged(new(), STALL, "frozen", 1, began)


def contained(rules: set[str], ranks: set[int], engine: Nodes, new: Violations) -> Outcome:
    """The faults that the ranks were started with strike the first victim."""
    right, answer = (
        engine.head.complete(name, prompt(5, 100), 8, cache_salt=name).tokens
        for name in ("twin", "victim")
    )
    eventually(lambda: {each["invariant"] for each in new()} >= rules, _PATIENCE / 2)
    found = new()
    passed = {each["invariant"] for each in found} == rules and answer == right and bool(right)
    passed &= all({*each["ranks"]} <= ranks and not each["tokens_escaped"] for each in found)
    return passed, f"{right} and {answer}; {described(found)}"


def audited(engine: Nodes, new: Violations) -> Outcome:
    for n in range(3):
        engine.head.complete(f"audited-{n}", prompt(n, 60), 16)
    eventually(new, _PATIENCE)
    return {each["invariant"] for each in new()} == {"model.replay"}, described(new())


def play(
    model: Callable[[], str],
    layout: str,
    acts: Mapping[str, Act | str],
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    faults: Sequence[str] = ("", ""),
    *,
    compiled: bool = False,
) -> dict[str, Any]:
    """An act that is a word is the `hang` of its name."""
    seen, passed = {}, True
    flags = *nodes.flags(compiled=compiled), *args
    with nodes.serve(model(), layout, flags, env or {}, faults) as engine:
        for name, act in acts.items():
            if ON_CPU and name.startswith("stuck"):  # there is no device
                continue
            known = {each["id"] for each in engine.report()["violations"]}

            def new(known: set[str] = known) -> list[dict[str, Any]]:
                time.sleep(0.3)  # reading traces takes a core from the ranks
                return [each for each in engine.report()["violations"] if each["id"] not in known]

            run = partial(hang, name, act) if isinstance(act, str) else act
            is_right, said = run(engine, new)
            seen[name] = f"{'passed' if is_right else 'FAILED'}, {said}"
            # A replay that a dying peer breaks off counts as an internal error.
            errors = not name.startswith("killed") and engine.report()["errors"]
            seen[name] += f"; FAILED with {errors}" * bool(errors)
            passed &= is_right and not errors
            print(PROGRESS, name, seen[name], flush=True)
    return {"tokens": {}, "passed": passed, "seen": seen}


_STAGES: dict[str, Act | str] = {
    "slow-decoding-on0": "slow",
    "slow-decoding-on1": "slow",
    "stuck-decoding-on0": DEVICE,
    "stuck-decoding-on1": DEVICE,
}
_PADDING = ",".join(
    f"lab.faults.device:{name}" for name in ("negative_length", "indexer", "dangling_index")
)
CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "nccl-tp": partial(
        play,
        wide.llama,
        TP,
        {
            "healthy": healthy,
            "contained": partial(contained, {"device.inputs"}, {1}),
            "frozen": frozen,
            **_STAGES,
            "stuck_inside-on1": DEVICE,
            "stuck_inside-decoding-on1": DEVICE,
            "skipped-on1": "skipped",
        },
        faults=("", "lab.faults.values:foreign_prompt_token"),
        compiled=True,
    ),
    "nccl-tp-deep": partial(
        play,
        wide.llama,
        TP,
        {
            "healthy": partial(healthy, counts=["collective.agreement"]),
            "mis_sized-on1": partial(hang, "mis_sized-on1", "left", rule=SEQUENCE),
        },
        env={"INFERSAN_DEEP": "1"},
    ),
    "nccl-past-the-communicator": partial(
        play,
        wide.llama,
        TP,
        {
            "healthy": healthy,
            "frozen": frozen,
            "slow-decoding-on1": "slow",
            "stuck_after-decoding-on1": DEVICE,
            "killed-decoding-on1": "dead",
        },
        env={"LAB_PAST_THE_COMMUNICATOR": "1"},
    ),
    "nccl-pp": partial(
        play,
        wide.llama,
        PP,
        {"healthy": healthy, "frozen": frozen, **_STAGES, "killed-decoding-on1": "dead"},
    ),
    "nccl-dp": partial(
        play,
        wide.experts,
        EP,
        {
            "healthy": partial(healthy, counts=["stage.sizes"]),
            "frozen": frozen,
            "slow-decoding": "slow",
            "stuck-decoding": DEVICE,
            "killed-decoding": "dead",
        },
    ),
    "nccl-overlap": partial(
        play,
        wide.llama,
        TP,
        {"healthy": partial(healthy, counts=["two-stage"]), "frozen": frozen},
        args=() if ON_CPU else _OVERLAP,
    ),
    "nccl-drafts": partial(
        play,
        wide.mla,
        TP,
        {
            "healthy": healthy,
            "slow_drafter-decoding-on1": "draft",
            "stuck-decoding-on1": DEVICE,
            "stuck_inside-decoding-on1": DEVICE,
        },
        args=[f"--speculative-config={_MTP}"],
    ),
    "nccl-padding": partial(
        play,
        wide.llama,
        TP,
        {
            "healthy": healthy,
            "contained": partial(contained, {"device.slots", "device.indices"}, {0, 1}),
        },
        faults=(_PADDING, _PADDING),
    ),
    "nccl-audit": partial(
        play, wide.llama, TP, {"audited": audited}, faults=("", "lab.faults.model:not_causal")
    ),
}
