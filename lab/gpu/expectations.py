"""What each run of `scripts/gpu` must show, and how it is told."""

from dataclasses import dataclass
from typing import Any

from lab.gpu.catalog import (
    AUDITED,
    DEFECTS,
    HARMLESS,
    MISMATCHES,
    OFFLOADING,
    ON_CPU,
    PROGRESS,
    RACES,
    RANDOM,
    SERVED,
)


@dataclass(frozen=True)
class Run:
    case: str
    mode: str
    sync_checked: bool
    seconds: float
    log: str
    result: dict[str, Any] | None  # None if the engine died or ran out of time


def problems(run: Run, stock: Run) -> list[str]:
    """How `run` differs from what is expected of it."""
    if run.result is None or stock.result is None:
        return ["the engine gave no result"]
    result, report, is_defect = run.result, run.result["report"], run.case in DEFECTS
    expected = {f"there were {what}": n > 0 for what, n in result.get("exercised", {}).items()}
    if run.case in SERVED:
        return ["an act failed"] * (not result["passed"])
    if "passed" in result:
        expected["the check passes"] = result["passed"]
    elif run.case in RACES:
        expected |= _expected_of_race(run, result)
    elif (run.case, run.mode) == ("fresh-row", "contain"):
        # Recomputing a one-token prompt meets the defect again, until the request is failed.
        tokens, oracle = result["tokens"]["victim"], result["oracle"]["victim"]
        expected["no wrong token leaves"] = tokens == oracle[: len(tokens)]
    elif is_defect:
        cured, right = (
            run.mode in ("contain", "fixed", "deep"),
            result["tokens"] == result["oracle"],
        )
        cured |= run.case in HARMLESS
        expected[f"the tokens are {'right' if cured else 'wrong'}"] = right == cured
    if run.case not in RACES and (run.mode == "report" or not is_defect):
        expected["the tokens are stock vLLM's"] = result["tokens"] == stock.result["tokens"]
    expected["infersan leaves CUDA uninitialised"] = result["cuda"] == stock.result["cuda"]
    expected["infersan ran only if asked to"] = bool(report) == (run.mode != "off")
    if report:
        expected |= _expected_of_report(run, report)
    return [f"expected: {what}" for what, holds in expected.items() if not holds]


def _expected_of_race(run: Run, result: dict[str, Any]) -> dict[str, bool]:
    if run.mode in ("contain", "gated"):
        return {"every answer is right": not result["wrong"]}
    if run.mode == "off" and RACES[run.case][1]:
        return {"some answers are wrong": bool(result["wrong"])}
    return {}


def _is_ungated(run: Run) -> bool:
    no_graph = ON_CPU and run.case == "layer-full-graph"
    return run.case in RACES and run.mode != "gated" and not no_graph


def _expected_of_report(run: Run, report: dict[str, Any]) -> dict[str, bool]:
    found = {(each["invariant"], *each["requests"]) for each in report["violations"]}
    expected = {"no internal error": not report["internal_errors"]}
    if run.case in AUDITED:
        rules = {MISMATCHES[run.case]} if run.case in MISMATCHES else set()
        expected[f"{''.join(rules) or 'no rule'} fires"] = {rule for rule, *_ in found} == rules
        return expected | {"full graphs ran live": ON_CPU or "full" in report["paths"]}
    if run.case in DEFECTS and run.mode != "fixed":
        rule = DEFECTS[run.case]
        expected[f"{rule} names the victim"] = any(
            each[0] == rule and "victim" in each for each in found
        )
    elif run.result and _is_ungated(run):
        racers = {("transfer.order", name) for name in run.result["tokens"]}
        expected["transfer.order fires on each race, and only then"] = racers == {
            each[:2] for each in found
        }
    elif run.case == "healthy-invariant":
        expected["only graph.invariance fires"] = {rule for rule, *_ in found} == {
            "graph.invariance"
        }
    else:
        expected["no violation"] = not found
    if run.case in ("healthy-llama", "healthy-compiled", "healthy-invariant") and not ON_CPU:
        for rule in ("graph.batch", "graph.addresses", *["graph.shadow"] * (run.mode == "deep")):
            expected[f"{rule} was checked"] = bool(report["checks"].get(rule))
    elif run.case == "healthy-same-bytes":
        expected["kv.content was checked"] = bool(report["checks"].get("kv.content"))
    elif run.case not in ("healthy-llama", "healthy-breakable", *RANDOM):
        transfers = run.case in RACES or run.case in OFFLOADING
        rule = "transfer.order" if transfers else DEFECTS.get(run.case, "state.continuity")
        expected[f"{rule} was checked"] = bool(report["checks"].get(rule))
    if run.mode in ("fixed", "gated"):
        applied = [fix["applied"] for fix in report["fixes"]]
        expected["the fixes were applied and stayed on"] = bool(applied) and all(applied)
    falls_back = run.case == "frozen-branch"
    if not (ON_CPU or falls_back):
        usual = "breakable" if run.case == "healthy-breakable" else "full"
        wanted = RACES[run.case][0] if run.case in RACES else usual
        expected[f"the {wanted} path ran live"] = any(wanted in path for path in report["paths"])
    return expected


def describe(run: Run, wrong: list[str], verbose: bool) -> str:
    check = "syncs forbidden" if run.sync_checked else "syncs not checked"
    title = (
        f"{'FAILED' if wrong else 'passed'}  {run.case} {run.mode} ({run.seconds:.0f} s, {check})"
    )
    if run.result is None:
        lines = run.log.splitlines()
        errors = [line for line in lines[:-8] if "Error" in line]
        progress = [line for line in lines[:-8] if PROGRESS in line]
        shown = *progress[-1:], *errors[:4], *lines[-8:]
        return "\n    ".join([title, *(line[:200] for line in shown)])
    if run.case in SERVED:
        acts = (f"{act}: {said}" for act, said in run.result["seen"].items())
        return "\n    ".join([title, *wrong, *acts])
    if not (wrong or verbose or run.case in RANDOM + AUDITED):
        found = run.result["report"]["violations"][:1] if run.result["report"] else []
        return "\n    ".join(
            [title, *(f"{v['invariant']}, {v['action']}: {v['message']}" for v in found)]
        )
    facts = {key: run.result.get(key) for key in ("oracle", "exercised", "seen")}
    answers = run.result["tokens"]
    if run.case in RACES:
        facts["wrong answers"] = f"{len(run.result['wrong'])} of {len(answers)}"
    else:
        facts["last tokens"] = {name: tokens[-8:] for name, tokens in answers.items()}
    facts["CUDA initialised"] = [when for when, was in run.result["cuda"].items() if was]
    if report := run.result["report"]:
        facts[f"violations ({len(report['violations'])})"] = [
            f"{each['invariant']} {each['requests']} {each['action']}: {each['message']}"
            + "".join(f"; {detail}" for detail in each.get("details", ()))
            for each in report["violations"][: 1 if run.case in RACES else None]
        ]
        facts |= {key: report[key] for key in ("checks", "paths", "errors")}
        facts["gaps"] = [f"{gap['invariant']}: {gap['reason']}" for gap in report["not_covered"]]
        facts["fixes not applied"] = [fix for fix in report["fixes"] if not fix["applied"]]
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    return "\n    ".join([title, *wrong, *lines])
