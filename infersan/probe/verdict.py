"""One server's result, as the JSON shows it. Whatever could hide a fault is a doubt."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from infersan.dashboards.text import counted
from infersan.probe import drift, judgements, load, soak, statistics
from infersan.probe.counters import Counts
from infersan.probe.model import Abilities, Answer, Options, Traffic
from infersan.probe.vitals import Vitals

_MAX_UNJUDGED = 0.2


@dataclass(frozen=True)
class Evidence:
    url: str
    model: str
    can: Abilities
    traffic: Traffic
    counts: Counts | str
    seconds: float
    vitals: Vitals


def result(evidence: Evidence, options: Options, tolerance: float) -> dict[str, Any]:
    traffic, counts = evidence.traffic, evidence.counts
    tally = soak.judge(traffic) if options.soak else judgements.judge(traffic, tolerance)
    if evidence.vitals.dead and tally.clean:
        tally.unjudged["a dead model agrees with itself"] += tally.clean
        tally.clean = tally.flips = 0
    answers = list(_answers(traffic))
    judged = tally.clean + tally.corrupt
    seen = counts if isinstance(counts, Counts) else Counts(Counter(), Counter())
    found: dict[str, Any] = {
        "url": evidence.url,
        "model": evidence.model,
        "abilities": asdict(evidence.can),
        "seconds": round(evidence.seconds, 1),
        "requests": len(answers),
        "errors": dict(Counter(answer.error for answer in answers if answer.error)),
        # A server's message may quote the prompt, which is the user's to keep.
        "error_messages": {a.error: a.detail for a in answers if a.error and not options.prompts},
        "concurrency": {
            "asked": options.concurrency,
            "reached": load.reached(traffic.waves),
            "mean": load.mean(traffic.waves),
        },
        "unit": tally.unit,
        "judged": judged,
        "clean": tally.clean,
        "corrupt": tally.corrupt,
        "flips": tally.flips,
        "unjudged": dict(tally.unjudged),
        "interval": statistics.wilson(tally.corrupt, judged),
        "noise": None if options.soak else judgements.noise(traffic),
        "largest_accepted_drift": None if options.soak else tally.largest_drift,
        "tolerance": 0 if options.soak else tolerance,
        "checks": dict(+tally.checks),
        "not_covered": [*_gaps(evidence, options, tally), *traffic.notes],
        "dead": evidence.vitals.dead,
        "findings": [finding._asdict() for finding in tally.findings],
        "metrics_problem": counts if isinstance(counts, str) else None,
        "paths": dict(seen.paths),
        "missing_paths": [name for name in options.required if not seen.paths[name]],
        "server_violations": dict(seen.violations),
    }
    doubts = [*_doubts(found, options, traffic), *filter(None, [evidence.vitals.doubt])]
    found["doubts"] = [] if found["dead"] else doubts
    found["verdict"], found["exit_code"] = _verdict(found)
    found["rules_out"] = None if doubts or found["exit_code"] else statistics.ruled_out(judged)
    return found


def _answers(traffic: Traffic) -> list[Answer]:
    trials = [*traffic.alone.values(), *traffic.trials, *traffic.neighbours]
    return [trial.answer for trial in trials] + traffic.failed_prefills


def _gaps(evidence: Evidence, options: Options, tally: judgements.Tally) -> list[str]:
    can, gaps = evidence.can, []
    if not evidence.traffic.alone:
        return []
    if not (can.logprobs or can.chat_logprobs):
        gaps.append("logprobs: the server gives none, so only texts were compared")
    if not can.cache_salt:
        gaps.append("cold cache: the server has no cache_salt, so repeats may share cached blocks")
    if options.soak:
        return gaps
    if not can.prompt_logprobs:
        gaps.append(
            "prefill: the server gives no prompt logprobs (echo), so a fault that is the same "
            "alone and in a crowd would pass"
        )
    elif not tally.checks["prefill"] and not evidence.traffic.stopped:
        gaps.append("prefill: no answer could be sent back as the same tokens")
    if not tally.checks["secret"]:
        gaps.append("secret: these prompts hold no planted secret")
    return gaps


def _doubts(found: dict[str, Any], options: Options, traffic: Traffic) -> list[str]:
    doubts = [traffic.stopped] if traffic.stopped else []
    if not traffic.alone:
        return doubts or ["no request could be sent"]
    errors, unjudged = sum(found["errors"].values()), sum(found["unjudged"].values())
    reached, unit = found["concurrency"]["reached"], found["unit"]
    if errors > options.max_errors * found["requests"]:
        doubts.append(f"{errors} of {counted(found['requests'], 'request')} failed")
    if not found["judged"]:
        doubts.append(f"no {unit} could be judged")
    elif undecided := found["unjudged"].get(judgements.UNDECIDED):
        doubts.append(f"{counted(undecided, unit)} differed, and may be rounding or corruption")
    elif unjudged > _MAX_UNJUDGED * (unjudged + found["judged"]):
        doubts.append(f"only {found['judged']} of {unjudged + found['judged']} {unit}s were judged")
    if hushed := _hushed(traffic):
        doubts.append(f"{counted(hushed, 'answer')} came back empty, but not when alone")
    if reached is None and options.min_concurrency > 1 and found["judged"]:
        doubts.append(
            "nothing was streamed, so the concurrency is unknown (--min-concurrency 1 accepts that)"
        )
    elif reached is not None and reached < options.min_concurrency:
        doubts.append(
            f"only {reached} of {options.concurrency} requests ran at once; if that is the "
            "server's limit, lower --concurrency"
        )
    if (found["noise"] or 0) > drift.MAX_NOISE and options.tolerance is None:
        doubts.append(f"a usual answer drifts by {found['noise']:.2f} nats, too much for rounding")
    if found["metrics_problem"] and options.required:
        doubts.append(
            f"the required paths cannot be checked: {found['metrics_problem']}; start the server "
            "with INFERSAN=1, or give --metrics"
        )
    elif found["missing_paths"]:
        doubts.append(f"required, but never ran live: {', '.join(found['missing_paths'])}")
    return doubts


def _hushed(traffic: Traffic) -> int:
    spoke = {name for name, trial in traffic.alone.items() if not trial.answer.empty}
    answered = (trial for trial in traffic.trials if not trial.answer.error)
    return sum(trial.answer.empty and trial.case.name in spoke for trial in answered)


def _verdict(found: dict[str, Any]) -> tuple[str, int]:
    judged = counted(found["judged"], found["unit"])
    if found["dead"]:
        return f"The model is dead: {found['dead']}.", 1
    if found["corrupt"]:
        what = "Not batch-invariant" if found["unit"] == "round" else "Corruption"
        low, high = found["interval"]
        rate = f"{found['corrupt'] / found['judged']:.1%}; 95% interval {low:.1%} to {high:.1%}"
        return f"{what} in {found['corrupt']} of {judged} ({rate}).", 1
    if found["findings"]:
        return "Corruption in a request that ran alone.", 1
    if violations := sum(found["server_violations"].values()):
        return f"The server's infersan found {counted(violations, 'violation')} meanwhile.", 1
    if found["doubts"]:
        return f"No verdict: {'; '.join(found['doubts'])}.", 3
    bound = statistics.ruled_out(found["judged"])
    what = "bitwise difference" if found["unit"] == "round" else "corruption"
    return f"No {what} in {judged}. That rules out a rate above {bound:.1%}, at 95%.", 0
