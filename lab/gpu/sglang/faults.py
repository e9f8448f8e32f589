"""Faults that one server of one rank must name."""

import contextlib
import json
import time
from collections.abc import Mapping

from lab.gpu.catalog import ON_CPU, PROGRESS, seconds_left
from lab.gpu.sglang.sides import CONTAIN, FAULTS, OFF, REFERENCE, Seen, findings, servers
from lab.models import prompt, wide
from lab.sglang import server
from lab.sglang.faults.layers import HICACHE
from lab.sglang.server import Server
from lab.waiting import eventually

_CANARY = "--kv-canary=log", "--kv-canary-real-data=partial", "--disable-prefill-cuda-graph"
_HICACHE = "--enable-hierarchical-cache", "--hicache-ratio=8"
_TIE = 0.1  # nats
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
    "sliced_text": "output.text",
    "flipped_kv": "kv.content",
    "flipped_weight": "weights.content",  # which fails every later request
}


def faults() -> Seen:
    """The same faults under `contain` and under SGLang's own canary."""
    sides = {"on": ((), CONTAIN | FAULTS), "canary": (_CANARY, OFF | FAULTS)}
    with servers(wide.llama(), **({"on": sides["on"]} if ON_CPU else sides)) as started:
        return struck(started["on"], _RULES, started.get("canary"))


def struck(on: Server, rules: Mapping[str, str], canary: Server | None = None) -> Seen:
    """Each fault's rule must name the victim, whose answer must be right or fail."""
    seen: Seen = {}
    for fault, rule in rules.items():
        before = len(on.report()["violations"])
        right, answer = _strike(on, fault)
        eventually(lambda before=before: on.report()["violations"][before:], 5)
        report = on.report()
        found = report["violations"][before:]
        is_named = any(
            each["invariant"] == rule and f"victim-{fault}" in each["requests"] for each in found
        )
        is_right = answer.tokens == right or (
            not answer.error and _is_tie(on, fault, right, answer)
        )
        is_safe = answer.error or is_right or fault.startswith("flipped")
        said = ["failed" if answer.error else answer.tokens == right or (is_right and "a tie")]
        said += findings(report | {"violations": found})
        said += [f"canary: {_sung(canary, fault)}"] if canary else []
        seen[fault] = is_named and bool(is_safe), said
        print(PROGRESS, fault, seen[fault], flush=True)
    return seen


def _strike(server: Server, fault: str) -> tuple[list[int], server.Reply]:
    """The victim's prompt and a neighbour's are cached first."""
    own, other = prompt(fault, 60), prompt(f"not {fault}", 60)
    server.generate("warm", own, 1)
    length = 300 if fault.startswith("flipped") else 24  # a patrol takes its time
    right = server.generate("twin", own, length).tokens
    with contextlib.ExitStack() as stack:
        neighbour = f"neighbour-{fault}", other
        if fault == "shared_state":  # it needs another row
            running = stack.enter_context(server.sent(*neighbour, 400, stream=True))
            running.getresponse().readline()
        else:
            server.generate(*neighbour, 1)
        return right, server.generate(f"victim-{fault}", own, length)


def _is_tie(server: Server, fault: str, right: list[int], answer: server.Reply) -> bool:
    """A request that is recomputed rounds in another way. By a cold prefill, each of its tokens
    must still be the likeliest, or nearly."""
    own = prompt(fault, 60)
    body = {"input_ids": own + answer.tokens, "sampling_params": {"max_new_tokens": 1}}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    status, text = server.call("/generate", body)
    if status != 200 or len(answer.tokens) != len(right):
        return False
    about = json.loads(text)["meta_info"]
    pairs = [*zip(about["input_token_logprobs"], about["input_top_logprobs"], strict=True)]
    return all(top[0][0] - chosen[0] < _TIE for chosen, top in pairs[len(own) :])


def _sung(canary: Server, fault: str) -> str:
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
            {"INFERSAN": "1", "LAB_FAULT": f"{model}:misread_weight", **REFERENCE},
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
    env, seen = CONTAIN | {"LAB_FAULT": "lab.sglang.faults.graphs:install"}, {}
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
            said = [
                answer.error or answer.tokens == right,
                findings(report | {"violations": found}),
            ]
            seen[fault] = is_named, said
    return seen


def host_tier() -> Seen:
    """An accessor that does not wait for its layer, while the copy stream is late."""
    layers = "lab.sglang.faults.layers"
    flags = *(HICACHE if ON_CPU else _HICACHE), "--max-total-tokens=512"
    late = {"INFERSAN": "1", "LAB_FAULT": f"{layers}:hicache" * ON_CPU}
    late |= {} if ON_CPU else {"SGLANG_TEST_HICACHE_H2D_DELAY_CYCLES": "1000000000"}  # a layer
    racing = late | {"LAB_FAULT": f"{late['LAB_FAULT']},{layers}:private_keys"}
    fixed = racing | {"INFERSAN_FIXES": "auto"}
    sides = {"healthy": (flags, late), "racing": (flags, racing), "fixed": (flags, fixed)}
    seen: Seen = {}
    with servers(wide.llama(), **sides) as started:
        for name, each in started.items():
            each.generate("warm", prompt(0, 200), 1)
            right = each.generate("twin", prompt(0, 200), 6).tokens
            for load in "first", "victim":  # the first loads kernels, for which the host waits
                for seed in range(4):
                    each.generate(f"filler-{seed}", prompt(f"{load}{seed}", 200), 2)
                answer = each.generate(load, prompt(0, 200), 6)
                if ON_CPU:
                    break
            report = each.report()
            rules = {found["invariant"] for found in report["violations"]}
            passed = "transfer.order" in rules if name == "racing" else not rules
            passed &= answer.cached > 100 and (answer.tokens == right) == (name != "racing")
            seen[name] = passed, [right, answer, findings(report)]
    return seen
