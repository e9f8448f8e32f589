"""The shipped Prometheus rules, judged by promtool. Series have one sample a minute."""

import json
import subprocess

import pytest
import yaml

from infersan.cli import main
from infersan.dashboards import alert_rules
from lab import debian

RULES = alert_rules.render()
VLLM, SIDECAR, OTHER = "a:8000", "a:9464", "b:8000"


def series(name, values, instance=VLLM, **labels):
    pairs = {"job": "llm", "instance": instance, **labels}
    return {"series": name + selector(pairs), "values": values}


def selector(labels):
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def violations(values, severity="corruption", instance=VLLM, rule="kv.written", **labels):
    name = "infersan_violations_total"
    return series(name, values, instance, rule=rule, severity=severity, **labels)


def cause(values, rule, its="kv.written", severity="corruption", instance=VLLM):
    return series("infersan_cause", values, instance, rule=rule, severity=severity, cause=its)


def effect(rule, values=None, severity="corruption", **labels):
    """Violations from minute 20 on, which the server puts down to a cause."""
    counted = violations(values or ONCE, severity, labels.get("instance", VLLM), rule)
    return [counted, cause("_x20 1x60", rule, severity=severity, **labels)]


def contained(values):
    return series("infersan_containments_total", values, action="recomputed")


def checks(values, rule="kv.written"):
    return series("infersan_checks_total", values, rule=rule)


def unhealthy(values, reason, instance=VLLM):
    return series("infersan_unhealthy", values, instance, reason=reason)


def audits(clean, inconclusive="0x200", dropped="0x200"):
    counts = {"clean": clean, "inconclusive": inconclusive, "dropped": dropped}
    return [series("infersan_audits_total", its, outcome=name) for name, its in counts.items()]


def alert(name, severity, server="a", **labels):
    return {"alertname": f"Infersan{name}", "severity": severity, "server": server, **labels}


STEPS = series("infersan_steps_total", "0+100x200")
CORRUPTION = alert("Corruption", "critical", rule="kv.written")
CONTAINED = alert("CorruptionContained", "warning", rule="kv.written")
STALLED = alert("Stalled", "critical")
WEIGHTS, REPLAY = (CORRUPTION | {"rule": rule} for rule in ("weights.content", "model.replay"))
STOPPED = alert("AuditsStopped", "warning")
BUSY = [STEPS, checks("0+100x200")]
ONCE = "0x19 1x60"  # at minute 20

# The input, and all that fires at some minutes.
CASES = {
    "a healthy server is quiet, busy or idle": (
        [
            series("infersan_steps_total", "0+100x20 2000x100"),
            checks("0+100x20 2000x100"),
            violations("0x120"),
            series("infersan_last_step_age_seconds", "0x20 0+60x100", engine="0"),
            series("infersan_processes", "2x120"),
            series("infersan_stalled", "0x120"),
            series("infersan_checker_lag_seconds", "0.1x120"),
            unhealthy("0x120", "weights"),
            *audits("0+1x20 20x100"),
            series("infersan_internal_errors_total", "0x120"),
            series("infersan_records_dropped_total", "0x120", kind="records"),
            series("vllm:generation_tokens_total", "0+100x20 2000x100"),
        ],
        {0: [], 19: [], 40: [], 120: []},
    ),
    "corruption pages at once and resolves": (
        [violations(ONCE)],
        {19: [], 20: [CORRUPTION], 33: [CORRUPTION], 37: [], 80: []},
    ),
    "corruption before the first scrape pages once": (
        [violations("_x10 1x190")],
        {10: [CORRUPTION], 27: [], 200: []},
    ),
    "corruption in the last scrape outlives the server": (
        [violations("0x19 1 stale")],
        {30: [CORRUPTION], 40: []},
    ),
    "corruption in the only scrape pages": ([violations("_x5 1 stale")], {15: [CORRUPTION]}),
    "a clean restart is quiet": ([violations("3x30 stale _x3 0x30")], {36: [], 50: []}),
    "a restart with fewer corruptions pages": ([violations("3x30 1x30")], {31: [CORRUPTION]}),
    "a restart with as many corruptions pages": (
        [violations("1x60"), series("infersan_steps_total", "500x30 7x30")],
        {30: [], 31: [CORRUPTION], 50: []},
    ),
    "an outage of scraping does not repeat an old alert": (
        [violations("1x30 stale _x40 1x30")],
        {72: [], 80: []},
    ),
    "corruption during an outage of scraping pages": (
        [violations("1x30 stale _x40 2x30")],
        {73: [CORRUPTION]},
    ),
    "contained corruption only warns": ([violations(ONCE), contained(ONCE)], {20: [CONTAINED]}),
    "an earlier containment excuses nothing": (
        [violations("1x19 2x20"), contained("1x40")],
        {5: [CONTAINED], 20: [CORRUPTION]},
    ),
    "partly contained corruption pages": (
        [violations("0x19 2x20"), contained(ONCE)],
        {20: [CORRUPTION]},
    ),
    "containment after a token escaped pages": (
        [violations(ONCE), contained(ONCE), series("infersan_tokens_escaped_total", ONCE)],
        {20: [CORRUPTION]},
    ),
    "a server and its sidecar page once, and another host for itself": (
        [
            violations(ONCE, container="vllm"),
            violations("0x20 1x20", instance=SIDECAR, container="watch"),
            violations("0x21 1x20", instance=OTHER),
        ],
        {20: [CORRUPTION], 21: [CORRUPTION], 22: [CORRUPTION, {**CORRUPTION, "server": "b"}]},
    ),
    "an IPv6 host and the labels that route an alert are kept": (
        [violations(ONCE, instance="[::1]:8000", team="x")],
        {20: [{**CORRUPTION, "server": "[::1]", "team": "x"}]},
    ),
    "damaged weights page once though contained, until they are mended": (
        [
            violations("0x19 1x90", rule="weights.content"),
            contained("0x19 1x90"),
            unhealthy("0x19 1x40 0x50", "weights"),
            unhealthy("0x20 1x39 0x50", "weights", SIDECAR),
        ],
        {19: [], 20: [WEIGHTS], 21: [WEIGHTS], 60: [WEIGHTS], 80: []},
    ),
    "audits that go on failing prolong their alert and raise no other": (
        [violations(ONCE, rule="model.replay"), unhealthy("0x24 1x55", "replay")],
        {20: [REPLAY], 26: [REPLAY], 70: [REPLAY]},
    ),
    "a replica that differs from the reference pages long after its violation": (
        [unhealthy("1x30", "reference")],
        {30: [CORRUPTION | {"rule": "model.reference"}]},
    ),
    "a fault that breaks three rules pages once, under its cause": (
        [
            each
            for rule in ("kv.written", "device.finite", "output.text")
            for instance in (VLLM, SIDECAR)
            for each in effect(rule, instance=instance)
        ],
        {19: [], 20: [CORRUPTION], 33: [CORRUPTION], 37: []},
    ),
    "effects that go on keep their cause's alert open": (
        [*effect("kv.written"), *effect("output.text", "0x19 1+1x30 31x30")],
        {45: [CORRUPTION], 70: []},
    ),
    "an effect stays under its cause when the server has died": (
        [
            *(violations("0x19 1 stale", rule=rule) for rule in ("kv.written", "output.text")),
            *(cause("_x20 1 stale", rule) for rule in ("kv.written", "output.text")),
        ],
        {minute: [CORRUPTION] for minute in (21, 30, 34)} | {36: [], 37: []},
    ),
    "a cause that is found later takes its effect's place": (
        [
            violations(ONCE, rule="model.replay"),
            cause("_x20 1x4 0x50", "model.replay", "model.replay"),
            violations("0x24 1x50", rule="weights.content"),
            *(
                cause("_x25 1x50", r, "weights.content")
                for r in ("model.replay", "weights.content")
            ),
            unhealthy("0x21 1x58", "replay"),
        ],
        {20: [REPLAY], 24: [REPLAY], 25: [WEIGHTS], 70: [WEIGHTS]},
    ),
    "two faults page twice, also if they share a rule": (
        [
            *effect("kv.written"),
            *effect("model.replay"),
            cause("_x20 1x60", "model.replay", "model.replay"),
        ],
        {20: [CORRUPTION, REPLAY]},
    ),
    "a contained fault of two rules warns once": (
        [*effect("kv.written"), *effect("device.finite"), contained("0x19 2x60")],
        {20: [CONTAINED]},
    ),
    "a fault pages if one of its violations was not contained": (
        [*effect("kv.written"), *effect("device.finite"), contained(ONCE)],
        {20: [CORRUPTION]},
    ),
    "a stall that a corruption caused pages only if it outlasts that alert": (
        [
            *effect("kv.written"),
            *effect("step.progress", "0x20 1x59", "stall"),
            series("infersan_stalled", "0x20 1x59"),
        ],
        {23: [CORRUPTION], 33: [CORRUPTION], 40: [STALLED]},
    ),
    "a stall pages though the corruption that caused it was contained": (
        [
            *effect("kv.written"),
            contained(ONCE),
            *effect("step.progress", "0x20 1x59", "stall"),
            series("infersan_stalled", "0x20 1x59"),
        ],
        {23: [CONTAINED, STALLED]},
    ),
    "a stall of its own pages beside a corruption": (
        [
            *effect("kv.written"),
            *effect("step.progress", severity="stall", its="step.progress"),
            series("infersan_stalled", ONCE),
        ],
        {23: [CORRUPTION, STALLED]},
    ),
    "work that a corruption left stuck raises nothing more": (
        [*effect("kv.written"), *effect("step.progress", "0x27 1x50", "stall")],
        {31: [CORRUPTION], 39: [], 42: []},
    ),
    "two rules that see the same stuck work warn once": (
        [
            each
            for rule in ("step.progress", "collective.stall")
            for each in effect(rule, severity="stall", its="collective.stall")
        ],
        {23: [alert("StuckWork", "warning", rule="collective.stall")]},
    ),
    "a late finding pages only as its corruption": (
        [violations(ONCE), series("infersan_late_findings_total", ONCE)],
        {22: [CORRUPTION]},
    ),
    "a checker that stays behind warns, and a burst is quiet": (
        [series("infersan_checker_lag_seconds", "0x5 30x5 0x7 8x20 0x9")],
        {11: [], 25: [], 32: [alert("CheckerBehind", "warning")], 45: []},
    ),
    "a checker that is behind and keeps restarting warns once": (
        [
            series("infersan_checker_lag_seconds", "9x40"),
            series("infersan_checker_restarts_total", "0+1x40"),
        ],
        {30: [alert("CheckerRestarting", "warning")]},
    ),
    "audits that stop on a busy server warn until the next": (
        [*BUSY, *audits("0+1x20 20x159 21x20")],
        {130: [], 170: [STOPPED], 185: []},
    ),
    "audits that are all dropped warn": (
        [*BUSY, *audits("0x200", dropped="0+1x200")],
        {115: [], 140: [STOPPED]},
    ),
    "audits that are off are quiet": ([*BUSY, *audits("0x200")], {200: []}),
    "audits that are a declared gap are quiet": (
        [*BUSY, *audits("5x200"), series("infersan_not_covered", "1x200", rule="model.replay")],
        {200: []},
    ),
    "a server with little work needs no audit": (
        [series("infersan_steps_total", "0+10x200"), checks("0+10x200"), *audits("5x200")],
        {200: []},
    ),
    "some inconclusive audits are quiet": (audits("0+3x200", "0+1x200"), {200: []}),
    "mostly inconclusive audits inform, once there are enough": (
        audits("0x200", "0+1x5 5x59 5+1x60"),
        {60: [], 110: [alert("AuditsInconclusive", "info")]},
    ),
    "a hazard informs": (
        [violations(ONCE, "hazard")],
        {20: [alert("Hazard", "info", rule="kv.written")], 40: []},
    ),
    "a stall pages once, past the restart that ends it": (
        [
            series("infersan_stalled", "0x19 1 1 0x40", SIDECAR),
            violations(ONCE, "stall", rule="step.progress"),
            violations(ONCE, "stall", SIDECAR, rule="collective.stall"),
        ],
        {20: [], 21: [STALLED], 24: [STALLED], 27: [], 34: [], 45: []},
    ),
    "one stuck request warns": (
        [
            series("infersan_stalled", "0x19 1 0x40"),
            violations(ONCE, "stall", rule="step.progress"),
        ],
        {22: [alert("StuckWork", "warning", rule="step.progress")], 40: []},
    ),
    "an internal error at start-up warns": (
        [series("infersan_internal_errors_total", "1x30")],
        {0: [alert("InternalError", "warning")], 20: []},
    ),
    "two restarts of a checker are quiet, and a third warns": (
        [series("infersan_checker_restarts_total", "0x19 1 2x5 3x30")],
        {25: [], 28: [alert("CheckerRestarting", "warning")], 45: []},
    ),
    "dropped records inform once": (
        [series("infersan_records_dropped_total", ONCE, kind=k) for k in ("notes", "records")],
        {19: [], 20: [alert("RecordsDropped", "info")], 40: []},
    ),
    "steps that only a watchdog checks warn": (
        [STEPS, checks("0+5x10 50x60"), checks("0+60x70", "collective.stall")],
        {20: [], 30: [alert("NothingChecked", "warning")]},
    ),
    "serving with no trace warns": (
        [series("infersan_processes", "0x20"), series("vllm:generation_tokens_total", "0+9x20")],
        {3: [], 10: [alert("NoTrace", "warning")]},
    ),
    "a sidecar waits an hour for a server to load": (
        [series("infersan_processes", "0x70 2x10", SIDECAR)],
        {55: [], 68: [alert("NoTrace", "warning")], 72: []},
    ),
}


def promtool(*args):
    try:
        program = debian.program("promtool")
    except debian.Unavailable as error:
        pytest.skip(str(error))
    done = subprocess.run([program, *map(str, args)], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def written(folder, *options):
    assert main(["assets", str(folder), *options]) == 0
    return folder / "infersan-rules.yml"


def judge(folder, test, *options):
    path, rules = folder / "test.yml", written(folder, *options)
    path.write_text(json.dumps({"rule_files": [str(rules)], "tests": [{"interval": "1m", **test}]}))
    return promtool("test", "rules", path)


def test_the_rules_are_valid(tmp_path):
    code, output = promtool("check", "rules", "--lint-fatal", written(tmp_path))
    assert code == 0, output


@pytest.mark.parametrize("name", CASES)
def test_exactly_these_alerts_fire(name, tmp_path):
    inputs, firing = CASES[name]
    looks = [
        {
            "expr": 'sum without (alertstate, job) (ALERTS{alertstate="firing", job="llm"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": selector(labels), "value": 1} for labels in alerts],
        }
        for minute, alerts in firing.items()
    ]
    code, output = judge(tmp_path, {"input_series": inputs, "promql_expr_test": looks})
    assert code == 0, output


def test_every_alert_fires_in_some_case():
    rules = yaml.safe_load(RULES)["groups"][0]["rules"]
    fired = {a["alertname"] for _, at in CASES.values() for each in at.values() for a in each}
    assert fired == {rule["alert"] for rule in rules if "alert" in rule}


@pytest.mark.parametrize(
    ("option", "sidecar", "link"),
    [
        ([], "", "http://a:8000/infersan/runbook"),
        ([], "0x30", "http://a:9464/infersan/runbook"),
        (["--runbook-url", "https://wiki/o'k?a=\\1&b"], "", "https://wiki/o'k?a=\\1&b"),
        (["--runbook-url", "https://{{ $labels.job }}.example/"], "", "https://llm.example/"),
    ],
)
def test_the_link_of_a_dead_server_goes_where_the_runbook_still_is(option, sidecar, link, tmp_path):
    inputs = [violations("0x19 1 stale"), series("infersan_processes", "2x20 stale")]
    if sidecar:
        inputs.append(series("infersan_processes", sidecar, SIDECAR))
    rules = yaml.safe_load(RULES)["groups"][0]["rules"]
    (shipped,) = (rule for rule in rules if rule.get("alert") == "InfersanCorruption")
    expected = {
        "exp_labels": {**CORRUPTION, "job": "llm"},
        "exp_annotations": {
            "summary": "kv.written: clients of a may have been sent wrong tokens",
            "description": shipped["annotations"]["description"],
            "runbook_url": f"{link}#kv.written",
        },
    }
    look = {"eval_time": "25m", "alertname": "InfersanCorruption", "exp_alerts": [expected]}
    test = {"input_series": inputs, "alert_rule_test": [look]}
    code, output = judge(tmp_path, test, *option)
    assert code == 0, output
