from infersan.catalog import RULES
from infersan.dashboards.report import render, summarize
from infersan.dashboards.text import as_json, describe
from infersan.records import FixState, Gap, InternalError
from infersan.trace.reader import read
from tests.unit.traces import record_run, violation


def test_a_violation_reads_like_a_compiler_error():
    healed = violation(
        details=["blocks 5-6 entered the prefix cache at step 2"],
        expected="192 written",
        actual="128 written",
        action="recomputed",
        action_detail='evicted 2 blocks and recomputed "low"',
        fix="preemption-cache",
    )
    assert describe(healed).splitlines() == [
        'kv.written: request "low" reads positions 128-191, which no step wrote'
        "  (step 7, engine core)",
        "  blocks 5-6 entered the prefix cache at step 2",
        "  expected: 192 written",
        "  actual:   128 written",
        '  action: evicted 2 blocks and recomputed "low"; no suspect token was sent',
        "  known defect: set INFERSAN_FIXES=preemption-cache",
    ]


def test_culprits_victims_and_escaped_tokens_are_named():
    text = describe(violation(ranks=[1], requests=["a", "b"], action="failed", tokens_escaped=3))
    assert "(step 7, rank 1)" in text
    assert 'requests: "a", "b"' in text
    assert "action: failed; 3 suspect tokens were sent" in text


def test_a_violation_that_was_only_reported_does_not_claim_that_nothing_escaped():
    assert describe(violation()).endswith("\n  action: reported")


def test_request_ids_cannot_forge_lines_or_drive_the_terminal():
    name = "a\nERROR\r\x1b[2J\x9b\u2028\u202e\ud800é"
    hostile = violation(requests=[name], message=name, details=[name], action_detail=name)
    lines = describe(hostile).splitlines()
    assert len(lines) == 4
    assert all(line.isprintable() and "a\\nERROR" in line and "é" in line for line in lines)
    assert as_json(hostile)["requests"] == [name]


def test_a_description_is_bounded():
    huge = "x" * 10_000
    text = describe(violation(requests=[huge] * 100, message=huge, details=[huge] * 100))
    assert len(text) < 10_000
    assert "(step 7, engine core)" in text


def test_the_summary_has_the_contracts_shape_and_sums_over_runs(tmp_path):
    gap = Gap("spec.rollback", "no speculation")
    record_run(tmp_path, violation(), gap, run="a")
    record_run(tmp_path, violation(), gap, InternalError(1, "hook", "KeyError"), run="b")
    summary = summarize(read(tmp_path))
    expected = {
        "format": 1,
        "steps": 20,
        "internal_errors": 1,
        "checks": {"kv.written": 20},
        "paths": {"eager": 20},
        "not_covered": [{"invariant": "spec.rollback", "reason": "no speculation"}],
    }
    assert {key: summary[key] for key in expected} == expected
    assert len(summary["violations"]) == 2
    assert set(summary["violations"][0]) >= {
        *("invariant", "severity", "run", "engine", "step", "requests", "ranks", "message"),
        *("expected", "actual", "action", "tokens_escaped"),
    }


def test_the_text_caps_a_flood_and_says_what_was_missed_and_lost(tmp_path):
    record_run(
        tmp_path,
        *(violation(f"v{number}") for number in range(2000)),
        violation("other", invariant="step.inputs"),
        Gap("kv.identity", "unknown cache kind"),
        InternalError(1, "scheduler hook", "KeyError"),
        FixState("lora-reload", False, "defect absent"),
    )
    runs = read(tmp_path)
    summary = summarize(runs)
    text = render(runs, summary)
    assert len(summary["violations"]) + summary["lost"]["violations"] == 2001
    assert len(text.splitlines()) < 50 + len(RULES)
    for part in (
        "2,001 violations",
        "step.inputs: request",
        "kv.identity: unknown cache kind",
        "scheduler hook: KeyError",
        "lora-reload: not applied (defect absent)",
        f"past the room kept for them: {summary['lost']['violations']:,}",
    ):
        assert part in text
