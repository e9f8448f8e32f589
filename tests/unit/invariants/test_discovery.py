"""A rule is one module: what follows from its declaration, here and in another package."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from infersan import catalog
from infersan.catalog import CURES
from infersan.checker import rules
from infersan.events import Finding, Schedule
from infersan.events.reports import RankReport
from infersan.invariants import discovery
from infersan.invariants.rule import Rule, Runbook
from infersan.trace.reader import read
from lab import rule_table
from tests.unit.test_ledger import TEXT, Engine

FOLDER = Path(discovery.__file__).parent
ACME = """
from infersan.events import Schedule
from infersan.invariants.rule import Rule, Runbook

class Silent(Rule):
    name, holds_when, runbook = "acme.bad", "All is well", Runbook("Bad.", "Wait.", "Load.")

class Good(Silent):
    name = "acme.good"
    def on_schedule(self, schedule: Schedule):
        return []

class Undocumented(Good):
    name, runbook = "acme.bad", "Restart."
"""
BROKEN = {
    "acme.bad = acme_missing:Rule": "No module named 'acme_missing'",
    "acme.bad = acme_exits:Rule": "SystemExit: no licence",
    "acme.bad = acme:Runbook": "no subclass",
    "acme.bad = acme:Good": "its name is acme.good",
    "acme.bad = acme:Silent": "no `on_*` method",
    "acme.bad = acme:Undocumented": "must declare `runbook`",
    "acme.Bad_Name = acme:Good": "not FAMILY.NAME",
    "kv.written = acme:Good": "another rule is named kv.written",
}


def install(site, broken):
    (site / "acme.py").write_text(ACME)
    (site / "acme_exits.py").write_text("raise SystemExit('no licence')")
    (info := site / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[infersan.rules]\n{broken}\nacme.good = acme:Good\n")


def test_every_rule_of_ours_loads_and_has_a_place_of_its_own():
    assert catalog.UNLOADED_RULES == {}
    assert [*catalog.RULES][:3] == ["kv.written", "kv.identity", "kv.ownership"]
    assert len({rule.order for rule in catalog.RULES.values()}) == len(catalog.RULES) >= 25
    assert rule_table.table().count("\n| `") == len(catalog.RULES)


def test_no_rule_names_a_fix_and_every_cure_has_a_rule_and_a_fix():
    source = "".join(path.read_text() for path in FOLDER.glob("*/*.py"))
    nodes = ast.walk(ast.parse(source))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert "INFERSAN_FIXES=" not in source.replace("INFERSAN_FIXES=auto", "")
    assert not texts & {*catalog.FIXES}
    assert {rule for rule, _ in CURES} <= {*catalog.RULES}
    assert {*",".join(CURES.values()).split(",")} == {*catalog.FIXES}
    # If a rule rewords a symptom, its violations no longer advise the fix.
    assert {fix for (_, symptom), fix in CURES.items() if symptom not in texts} == {
        *("accepted-counts", "batch-invariance", "lapsed-lease", "lone-shard"),
        *("parked-loads", "rejected-load", "sparse-indices", "state-chunks"),
    }


def test_a_method_that_names_no_event_is_refused():
    with pytest.raises(TypeError, match=r"Vague\.on_step must take one event"):
        type("Vague", (Rule,), {"on_step": lambda self, step: []})


@pytest.mark.parametrize("broken", BROKEN)
def test_a_rule_that_cannot_load_costs_only_itself(broken, tmp_path, monkeypatch):
    ours = catalog.RULES
    install(tmp_path, broken)
    monkeypatch.syspath_prepend(tmp_path)
    found, unloaded = discovery.discover.__wrapped__()
    del sys.modules["acme"]
    assert [*found.items()][:-1] == [*ours.items()] and [*found][-1] == "acme.good"
    ((name, reason),) = unloaded.items()
    assert name not in found and BROKEN[broken] in reason


def test_the_commands_and_settings_follow_from_the_declarations(tmp_path):
    install(tmp_path, "acme.bad = acme_missing:Rule")
    program = """
from infersan import cli, settings
print(sorted(settings.read({"INFERSAN": "1", "INFERSAN_SKIP": "acme"}).skip))
cli.main(["list"]), cli.main(["runbook", "acme"])
"""
    env = os.environ | {"PYTHONPATH": str(tmp_path), "INFERSAN_DIR": str(tmp_path / "none")}
    said = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert said.startswith("['acme.bad', 'acme.good']")
    assert "All is well" in said and "Now: Wait." in said
    assert "rule acme.bad: acme_missing:Rule could not be loaded" in said


class Crowded(Rule):
    name, holds_when, runbook = "acme.crowded", "A step has one row", Runbook("", "", "")

    def on_schedule(self, schedule: Schedule) -> list[Finding]:
        finding = Finding(self.name, [*schedule.counts], "crowded", "1", "more", severity="hazard")
        return [finding] * (len(schedule.counts) > 1)


class Unstartable(Crowded):
    name = "acme.unstartable"

    def __init__(self, count):
        raise KeyError("ACME_LIMIT")


def test_a_schedule_reaches_a_rule_that_asks_whatever_became_of_the_others(tmp_path, monkeypatch):
    added = {rule.name: rule for rule in (Unstartable, Crowded)}
    monkeypatch.setattr(rules, "RULES", catalog.RULES | added)
    monkeypatch.setattr(rules, "UNLOADED_RULES", {"acme.bad": "it could not be loaded"})
    engine = Engine(tmp_path)
    engine.send(("a", TEXT, 0, [1, 2, 3]), granted=[1, 2, 3])
    engine.back(RankReport(0), a=[10])
    engine.send(("b", TEXT, 0, [4, 5, 6]), run=[("a", 9, 1, [])], granted=[4, 5, 6])
    (run,) = read(tmp_path)
    assert [(v.invariant, v.requests) for v in run.violations] == [("acme.crowded", ["a", "b"])]
    assert {gap.invariant for gap in run.gaps if gap.missed} == {"acme.bad", "acme.unstartable"}


def test_a_plain_decode_calls_no_rule_while_none_asks_for_it(tmp_path, monkeypatch):
    engine, checked = Engine(tmp_path), []
    engine.prefill()
    monkeypatch.setattr(rules.Rules, "check", lambda _, event: checked.append(event) or [])
    engine.send(run=[("a", 9, 1, [])])
    assert checked == []
