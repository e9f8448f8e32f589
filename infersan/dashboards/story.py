"""One request's story, for people and for programs."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from infersan import catalog
from infersan.dashboards import text
from infersan.dashboards.text import counted, describe, printable
from infersan.records import Audit, Transfer, Victim, Violation
from infersan.trace.affected import response_id
from infersan.trace.story import Story

_ENDINGS = {
    "stop": "it reached a stop token",
    "length": "it reached its limit of tokens",
    "abort": "it was aborted",
    "error": "it ended in an error",
    "repetition": "the engine stopped it for repeating itself",
    "": "the engine was told to drop it, as after a stop string or when a client leaves",
}
_TRANSFERS = {"credited": "was taken as over", "read": "was first read", "issued": "was issued"}
_Line = tuple[int, str]  # a time, or 0, and what happened


def summarize(story: Story) -> dict[str, Any]:
    summary = story.summary
    facts = asdict(summary) if summary else {}
    return facts | {
        "id": response_id(story.name, story.run.info("engine")),
        "request": story.name,
        "run": story.run.id,
        "engine": story.engine,
        "outcome": _ending(story),
        "sources": [
            {"request": name or None, "end": end} for name, end in facts.get("sources", ())
        ],
        "admissions": [
            {"step": stay.admitted.step, "tokens": stay.admitted.known}
            | {"cached": stay.admitted.cached, "left_at_step": stay.left and stay.left[0]}
            for stay in story.stays
        ],
        "paths": dict(story.paths),
        "transfers": [*map(asdict, story.transfers)],
        "audits": [*map(asdict, story.audits)],
        "harm": [*map(asdict, story.victims)],
        "violations": [*map(text.as_json, violations(story))],
        "not_checked": [*not_checked(story)],
    }


def render(story: Story) -> str:
    run, summary = story.run, story.summary
    where = (
        f"run {run.id}, engine {story.engine}, {run.info('engine')} {run.info('engine_version')}"
    )
    lines = [printable(f'Request "{story.name}"  ({where.strip(", ")})', 2000)]
    if summary and summary.settings:
        lines.append(printable(f"settings: {', '.join(map(_setting, summary.settings.items()))}"))
    for time, said in sorted(_events(story), key=lambda line: line[0] or 1 << 64):
        lines.append(f"{text.timestamp(time, 'milliseconds') or 'now':<24}  {printable(said)}")
    ran = ", ".join(f"{counted(n, 'step')} {path}" for path, n in story.paths.most_common())
    lines.append(printable(f"paths: {ran or 'not known, since the trace has none of its steps'}"))
    gaps = ["Not checked for it", *map(printable, not_checked(story))]
    blocks = ["\n  ".join(lines), *map(describe, violations(story)), "\n  ".join(gaps)]
    return "\n\n".join(blocks if len(gaps) > 1 else blocks[:-1])


def violations(story: Story) -> list[Violation]:
    """Those that name it, and those that every request of its engine suffers from."""
    general = (
        v
        for v in story.run.violations
        if v.engine == story.engine and v not in story.violations
        if (rule := catalog.RULES.get(v.invariant)) and rule.reach == "all"
    )
    return [*story.violations, *general]


def not_checked(story: Story) -> Iterator[str]:
    run = story.run
    compared = {each.invariant for each in story.audits if each.outcome in ("clean", "mismatched")}
    counters = run.counters
    for name, rule in catalog.RULES.items():
        if rule.reach == "named" or name in compared:
            continue
        if name.startswith("model."):
            yield f"{name}: it was not among the requests that were compared"
        elif counters[f"checks/{name}"]:
            yield f"{name}: it checks a sample, and the trace does not say which"
    gaps = {f"{gap.invariant}: {gap.reason}": gap.invariant for gap in run.gaps}
    yield from gaps
    if idle := [n for n in run.rules if not counters[f"checks/{n}"] and n not in gaps.values()]:
        yield f"these have made no check in this run: {', '.join(idle)}"


def _setting(item: tuple[str, float | bool | str]) -> str:
    name, value = item
    if isinstance(value, bool):
        return name
    return f'{name} "{value}"' if isinstance(value, str) else f"{name} {value:.10g}"


def _events(story: Story) -> Iterator[_Line]:
    summary, stays = story.summary, story.stays
    if summary:
        if summary.arrived:
            yield summary.arrived, "arrived"
        hit = _hit(summary.cached, summary.sources)
        said = f"admitted with {counted(summary.prompt, 'token')}; {hit}"
        yield summary.first_time, f"step {summary.first_step}: {said}"
    for stay in stays:
        its = stay.admitted
        if not summary or its.step > summary.first_step:
            verb = "admitted" if stay is stays[0] and not summary else "resumed"
            said = f"{verb} with {counted(its.known, 'token')}, {its.cached:,} of them cached"
            yield min(stay.steps.values(), default=0), f"step {its.step}: {said}"
        if stay.left and stay is not stays[-1]:
            yield stay.left[1], f"step {stay.left[0]}: {_departure(story, stay.left[0])}"
    yield from map(_transfer, story.transfers)
    yield from map(_audit, story.audits)
    yield from map(_harm, story.victims)
    if summary:
        done = [f"{counted(summary.generated, 'token')} generated"]
        done += [counted(summary.preemptions, "restart")] * bool(summary.preemptions)
        yield summary.last_time, f"step {summary.last_step}: {_ending(story)}; {', '.join(done)}"
    else:
        yield 0, _ending(story)


def _hit(cached: int, sources: list[tuple[str, int]]) -> str:
    whose = [
        f'"{name}" up to {end:,}' if name else f"a load up to {end:,}" for name, end in sources
    ]
    if not cached:
        return "no cache hit" + (f" at first, and later from {', '.join(whose)}" if whose else "")
    return f"{cached:,} were cached" + (f", from {', '.join(whose)}" if whose else "")


def _departure(story: Story, step: int) -> str:
    is_ours = any(v.action == "recomputed" and 0 <= step - v.step <= 2 for v in story.victims)
    return "taken out of the batch, to be recomputed" if is_ours else "preempted"


def _ending(story: Story) -> str:
    if any(each.action == "failed" and each.role == "hurt" for each in story.victims):
        return "infersan failed it, and its client got an error"
    if not story.summary:
        if not story.stays:
            return "the trace has none of its steps: it was never admitted, or they have expired"
        return "it has not ended" if story.run.live else "its end is not in the trace"
    if not (story.summary.finished or story.summary.ending):
        return "its end was not seen"
    if not story.summary.settings and not story.summary.ending:  # which older traces lack
        return "it ended"
    return _ENDINGS.get(story.summary.ending, story.summary.ending)


def _transfer(t: Transfer) -> _Line:
    what = f"{t.direction} {t.transfer} of positions {t.start}-{t.end - 1}"
    peer = f" {'from' if t.direction == 'load' else 'to'} {t.peer}" * bool(t.peer)
    rank = f" on rank {t.rank}" * (t.rank >= 0)
    return t.time, f"step {t.step}: {what}{peer} {_TRANSFERS.get(t.event, t.event)}{rank}"


def _audit(audit: Audit) -> _Line:
    said = f"{audit.invariant}: {audit.outcome}" + f" ({audit.detail})" * bool(audit.detail)
    if audit.errors:
        error = max(audit.errors.values())
        said += (
            f", over {counted(audit.tokens, 'token')}; error {error:.2g}, limit {audit.limit:.2g}"
        )
    return audit.time, said


def _harm(v: Victim) -> _Line:
    if v.role == "exposed":
        return v.time, f"{v.invariant}: another request read its data (violation {v.violation})"
    start = "" if v.position is None else f" from position {v.position}"
    sent = f"{'at least ' * v.counting}{counted(v.tokens_escaped, 'suspect token')} sent"
    return v.time, f"{v.invariant}: hurt{start}; {sent}; {v.action} (violation {v.violation})"
