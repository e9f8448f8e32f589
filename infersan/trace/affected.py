"""The responses that a set of runs' violations have touched."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from infersan import catalog
from infersan.records import Action, Role, Victim, Violation
from infersan.trace.format import REQUESTS
from infersan.trace.reader import Run

# These routes of vLLM number each prompt of a response, even if it has only one.
_ROUTES = "cmpl|embd|pool|pooling|score|rerank|classify|generative-scoring|decision"
_NUMBERED = re.compile(rf"((?:{_ROUTES})-.+)-\d+", re.DOTALL)
_PART = re.compile(r"(\w+-.+?)(?:-[0-9a-f]{16,32}-beam|-prompt-\d+-chunk)-\d+", re.DOTALL)
# These number only several, so an id is not taken apart unless vLLM made it up.
_BATCHED = re.compile(r"((?:chatcmpl-|resp_|transcribe-|translate-)(?:[0-9a-f]{16}){1,2})[_-]\d+")
_ACTIONS: list[Action] = ["reported", "repaired", "recomputed", "failed"]


@dataclass
class Response:
    id: str  # as its client got it
    time: int
    rule: str
    role: Role
    position: int | None  # the first bad one, counting the prompt
    tokens_escaped: int | None  # None if that is not known, or not yet
    tokens_escaped_so_far: int
    action: Action
    violation: str
    incident: str
    run: str
    engine: int
    requests: list[str]  # the engine's ids for it
    last: int  # the time of the latest finding, if its client has used the id again


class Listing(NamedTuple):
    responses: list[Response]  # oldest first, and once for each incident and role
    lost: int  # at least so many are missing
    sampled: list[str]  # rules that fired, and look at only some responses
    doubts: list[str]  # why an unknown number may be missing

    @property
    def is_complete(self) -> bool:
        return not (self.lost or self.doubts)


def response_id(request: str, engine: str) -> str:
    forms = (_PART, _NUMBERED, _BATCHED) if engine == "vllm" else ()
    return next((found[1] for form in forms if (found := form.fullmatch(request))), request)


def affected(runs: Iterable[Run], only: str = "") -> Listing:
    """`only` is the id of a violation, or of an incident."""
    responses: list[Response] = []
    missing, sampled = 0, dict[str, None]()
    doubts: list[str] = []
    for run in runs:
        violations = run.violations
        if not all(process.complete for process in run.processes):
            doubts.append(f"some traces of run {run.id} cannot be read")
        if any(gap.invariant == "checker" for gap in run.gaps):
            doubts.append(f"run {run.id} was without a checker for a while")
        if not (violations or run.counters["violations"]):
            continue
        incidents = {v.id: each.id for each in run.incidents for v in each.violations}
        victims, gone = run.victims()
        missing += _lost(run, victims, gone)
        if only:
            violations = [v for v in violations if only in (v.id, incidents[v.id])]
            victims = [v for v in victims if only in (v.violation, incidents.get(v.violation))]
        victims += _unrecorded(violations, victims)
        for violation in violations:
            if _reach(violation) == "all":
                victims += _everyone(run, violation)
                missing += max(0, run.counters[REQUESTS] - sum(1 for _ in run.requests()))
                doubts += [f"run {run.id} still serves a wrong model"] * run.live
            elif _reach(violation) == "a sample":
                sampled[violation.invariant] = None
        responses += _merged(run, victims, incidents)
    return Listing(sorted(responses, key=lambda each: each.time), missing, [*sampled], doubts)


def lost(run: Run) -> int:
    """At least so many affected requests are no longer in the trace."""
    return _lost(run, *run.victims()) if run.violations or run.counters["violations"] else 0


def _lost(run: Run, victims: list[Victim], gone: int) -> int:
    violations = run.violations
    named = _unrecorded(violations, victims)
    unlisted = _unkept(run, victims) + _shortfall(violations, [*victims, *named])
    return max(unlisted, gone - len(named))


def _reach(violation: Violation) -> str:
    rule = catalog.RULES.get(violation.invariant)
    return rule.reach if rule and violation.severity == "corruption" else "named"


def _unrecorded(violations: list[Violation], victims: list[Victim]) -> list[Victim]:
    """Those that only a violation lists: a stall's, or those of a step that never ended."""
    known, found = {(each.violation, each.request, each.role) for each in victims}, []
    for v in violations:
        role: Role = "stalled" if v.severity == "stall" else "hurt"
        listed: dict[Role, list[str]] = {role: v.requests, "exposed": v.exposed}
        for role, names in listed.items() if v.severity != "hazard" else ():
            for name in (name for name in names if (v.id, name, role) not in known):
                victim = Victim(v.engine, v.step, v.time, v.id, name, 0, v.invariant, role)
                victim.action = v.action
                if v.request_count == 1 or v.escaped == 0:
                    victim.tokens_escaped, victim.counting = v.tokens_escaped, v.escaped is None
                found.append(victim)
    return found


def _shortfall(violations: list[Violation], victims: list[Victim]) -> int:
    listed = Counter(each.violation for each in victims if each.role != "exposed")
    harmful = (v for v in violations if v.severity != "hazard")
    return sum(max(0, v.request_count - listed[v.id]) for v in harmful)


def _unkept(run: Run, victims: list[Victim]) -> int:
    """Violations that found no room, and of whose victims there is no record either."""
    counters, kept = run.counters, run.violations
    hazards = sum(n for name, n in counters.items() if re.fullmatch("violations/.*/hazard", name))
    unkept = counters["violations"] - hazards - sum(v.severity != "hazard" for v in kept)
    return max(0, unkept - len({each.violation for each in victims} - {v.id for v in kept}))


def _everyone(run: Run, v: Violation) -> Iterator[Victim]:
    """For a fault that has been there from start-up on."""
    for serial, r in enumerate((r for r in run.requests() if r.engine == v.engine), 1):
        who = r.engine, r.first_step, r.first_time, v.id, r.request, serial, v.invariant
        yield Victim(*who, "hurt", 0, r.generated, not r.finished)


def _merged(run: Run, victims: list[Victim], incidents: dict[str, str]) -> Iterator[Response]:
    engine, rules = run.info("engine"), {v.id: v.invariant for v in run.violations}
    parts: defaultdict[tuple[str, str, Role], list[Victim]] = defaultdict(list)
    for each in sorted(victims, key=lambda each: each.time):
        incident = incidents.get(each.violation, each.violation)
        parts[response_id(each.request, engine), incident, each.role].append(each)
    for (name, incident, role), own in parts.items():
        exact = {each.request for each in own if each.serial}
        own = [each for each in own if each.serial or each.request not in exact]
        first, sent = own[0], dict[tuple[str, int], int]()
        for each in own:  # two violations may have counted the same tokens
            key = each.request, each.serial
            sent[key] = max(sent.get(key, 0), each.tokens_escaped)
        total = sum(sent.values()) if role == "hurt" else 0
        is_final = role == "hurt" and not any(each.counting for each in own)
        yield Response(
            name,
            first.time,
            first.invariant or rules.get(first.violation, ""),
            role,
            min((each.position for each in own if each.position is not None), default=None),
            total if is_final else None,
            total,
            max((each.action for each in own), key=_ACTIONS.index),
            first.violation,
            incident,
            run.id,
            first.engine,
            list(dict.fromkeys(each.request for each in own)),
            own[-1].time,
        )
