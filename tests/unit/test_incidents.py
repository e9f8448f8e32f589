"""A spoiled block in a hot prefix is one violation, with many victims."""

import gc
import itertools
import sys
from types import SimpleNamespace

import pytest

from infersan.checker import incidents, retries
from infersan.dashboards.alerts import poster
from infersan.dashboards.text import as_json, describe
from infersan.events import Finding
from infersan.events.reports import RankReport
from infersan.records import Violation
from infersan.settings import Mode
from infersan.trace import image, retention
from infersan.trace.reader import read
from tests.unit.test_ledger import STATE, TEXT, WINDOW, Actions, Engine


class Flood(Engine):
    """Request "a" has cached blocks 1 and 2."""

    def __init__(self, folder, *args, **kwargs):
        super().__init__(folder, *args, **kwargs)
        self.alerts = []
        self.monitor.listeners.append(self.alerts.append)
        self.prefill()

    def overwrite(self, block=2):
        self.send(run=[("a", 9, 1, None)])
        finding = Finding("step.inputs", ["a"], "a stray write", "", "", spoiled=[block])
        self.back(RankReport(0, [finding]), a=[11])
        self.end("a")

    def visit(self, name, tokens=TEXT, table=(1, 2, 4)):
        self.send((name, tokens, 4 * len(table) - 4, [*table]), granted=[table[-1]])
        self.back(**{name: [10]})
        self.end(name)

    def end(self, name):
        self.send(finished=[name])
        self.back()

    @property
    def run(self):
        [run] = read(self.folder)
        assert not run.errors
        return run


def test_a_flood_is_one_violation_with_exact_counts_and_few_revisions(tmp_path):
    engine, names = Flood(tmp_path), [f"r{i}" for i in range(1000)]
    engine.overwrite()
    for name in names:
        engine.visit(name)
    assert engine.run.violations[0].escaped in (None, 1001)  # never a final count that is too low
    engine.monitor.flush()
    run = engine.run
    [violation] = run.violations
    assert (violation.victims, violation.escaped) == (1001, 1001)
    assert violation.requests == ["a", *names][: incidents.MOST_LISTED]
    assert as_json(violation)["victims"] == 1001 and "and 993 more" in describe(violation)
    assert len(engine.alerts) == run.counters["violations"] == 1
    assert sum(isinstance(record, Violation) for record in run.processes[0].kept) < 64
    assert not any(count for name, count in run.counters.items() if name.startswith("lost/"))
    victims = [(r.violation, r.request) for r in run.victims()[0]]
    assert victims == [(violation.id, name) for name in ["a", *names]]


def test_a_revision_that_had_to_wait_is_written_when_it_is_due(tmp_path, monkeypatch):
    engine, now = Flood(tmp_path), 0.0
    monkeypatch.setattr(incidents.time, "monotonic", lambda: now)
    engine.overwrite()
    for i in range(40):
        engine.visit(f"r{i}")
    engine.replica.response.incidents.flush()
    assert engine.run.violations[0].escaped is None
    now += 60
    engine.replica.response.incidents.flush()
    assert engine.run.violations[0].escaped == 41


@pytest.mark.parametrize(
    ("tokens", "table", "rule"),
    [(TEXT, (1, 9, 4), "kv.written"), ([7, *TEXT[1:]], (1, 2, 4), "kv.identity")],
    ids=["unwritten", "collision"],
)
def test_hits_on_one_wrong_cache_entry_are_one_violation(tmp_path, tokens, table, rule):
    engine = Flood(tmp_path)
    for name in "bcd":
        engine.visit(name, tokens, table)
    assert engine.found == [(rule, [*"bcd"])]


def test_hits_on_one_wrong_state_are_one_violation(tmp_path):
    engine = Flood(tmp_path, STATE)
    for name in "bc":
        engine.visit(name, table=(0, 9, 4))
    assert engine.found == [("state.continuity", [*"bc"])]


def test_readers_of_what_a_victim_wrote_join_too(tmp_path):
    engine, long = Flood(tmp_path, WINDOW), list(range(1, 30))
    engine.overwrite()
    # Only the parent reads the spoiled block. The child is admitted in the same step.
    parent, child = (
        ("parent", long[:13], 8, [0, 2, 4, 5]),
        ("child", long[:17], 12, [0, 0, 4, 6, 7]),
    )
    engine.send(parent, child, granted=[4, 5, 6, 7])
    engine.back(parent=[14], child=[18])
    engine.end("parent")
    engine.end("child")
    engine.visit("grandchild", long[:17], (0, 0, 0, 6, 8))
    assert engine.found == [("step.inputs", ["a", "parent", "child", "grandchild"])]


def test_a_victim_that_resumes_is_counted_once(tmp_path):
    engine = Flood(tmp_path)
    engine.overwrite()
    engine.send(("b", TEXT, 8, [1, 2, 4]), granted=[4])
    engine.back(b=[10])
    engine.send(("b", [*TEXT, 10], 8, [1, 2, 5]), preempted=["b"], granted=[5])
    engine.back(b=[11])
    engine.end("b")
    assert [(v.victims, v.escaped) for v in engine.run.violations] == [(2, 3)]


@pytest.mark.parametrize(
    ("tokens", "table", "rule"),
    [
        ([7, *TEXT[1:]], (1, 2, 4), "kv.identity"),
        (TEXT, (9, 2, 4), "kv.written"),
        (TEXT, (0, 2, 4), "kv.written"),
    ],
    ids=["collision", "unwritten", "gap"],
)
def test_another_fault_in_a_victims_hit_is_a_new_violation(tmp_path, tokens, table, rule):
    engine = Flood(tmp_path)
    engine.overwrite()
    engine.visit("b", tokens, table)
    assert engine.found[1:] == [(rule, ["b"])]


def test_a_victims_later_fault_is_a_new_violation(tmp_path):
    engine = Flood(tmp_path)
    engine.overwrite()
    engine.send(("b", TEXT, 8, [1, 2, 4]), granted=[4])
    engine.back(b=[10])
    engine.send(run=[("b", 10, 1, None)])
    assert engine.found == [("step.inputs", ["a", "b"]), ("kv.written", ["b"])]


def test_an_incident_ends_with_its_block(tmp_path):
    engine = Flood(tmp_path)
    engine.visit("b", table=(1, 9, 4))
    engine.send(granted=[9], freed=[9])
    engine.back()
    engine.visit("c", table=(1, 9, 4))
    assert engine.found == [("kv.written", ["b"]), ("kv.written", ["c"])]


def test_a_victim_costs_the_same_whatever_the_batch_and_the_count_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents.time, "monotonic", lambda: 0.0)
    monkeypatch.setattr(image, "monotonic", lambda: 0.0)

    def lines_run(batch):
        engine, lines = Flood(tmp_path / str(batch), blocks=batch + 8), 0
        engine.overwrite()
        crowd = [(f"r{i}", TEXT, 8, [1, 2, 8 + i]) for i in range(batch)]
        engine.send(*crowd, granted=[*range(8, 8 + batch)])
        engine.back(**{row[0]: [10] for row in crowd})

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(count)
        try:
            engine.visit("last")
        finally:
            sys.settrace(None)
        engine.monitor.flush()
        assert engine.run.violations[0].victims == batch + 2
        return lines

    assert lines_run(1024) <= lines_run(128)


def unwritten_hit(engine, n):
    engine.send((f"r{n}", TEXT, 8, [4, 5, 6]), granted=[4, 5, 6])
    engine.back(**{f"r{n}": [10]})
    engine.end(f"r{n}")


def new_flaw_in_a_cached_block(engine, n):
    engine.send((f"r{n}", TEXT, 0, [4, 5, 6]), granted=[4, 5, 6])
    finding = Finding("kv.identity", [f"r{n}"], "a bad entry", "", f"flaw {n}", evict=[1])
    engine.back(RankReport(0, [finding]), **{f"r{n}": [10]})
    engine.end(f"r{n}")


def new_fault_of_one_request(engine, n):
    engine.send()
    rule = ("step.inputs", "device.slots")[n % 2]
    finding = Finding(rule, ["a"], f"fault {n}", "", "", taints=False, step=engine.in_flight[0])
    engine.back(RankReport(0, [finding]))


@pytest.mark.parametrize(
    ("fault", "mode"),
    [
        (unwritten_hit, Mode.REPORT),
        (unwritten_hit, Mode.CONTAIN),
        (new_flaw_in_a_cached_block, Mode.REPORT),
        (new_fault_of_one_request, Mode.REPORT),
    ],
)
def test_memory_is_bounded_under_a_flood_of_distinct_violations(tmp_path, monkeypatch, fault, mode):
    # What is bounded by a count or by the trace's size is made to fill up soon.
    monkeypatch.setattr(poster, "REMEMBERED", 16)
    monkeypatch.setattr("infersan.trace.incidents._REMEMBERED", 16)
    monkeypatch.setattr(retries, "FAULTS_PER_MINUTE", 16)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=itertools.count(0, 60).__next__))
    monkeypatch.setattr(retention, "_FULL_SIZE", 128 << 10)
    monkeypatch.setattr(Actions, "is_open", lambda _, name: name in engine.replica.ledger.live)
    engine, numbers = Flood(tmp_path, mode=mode), itertools.count()

    def allocations_after(violations):
        for n in itertools.islice(numbers, violations):
            fault(engine, n)
        engine.monitor.flush()
        for noted in engine.alerts, engine.actions.recomputed, engine.actions.failed:
            noted.clear()
        gc.collect()
        return sys.getallocatedblocks()

    before = allocations_after(300)
    assert allocations_after(600) - before < 300
    assert engine.run.counters["violations"] == 900


def test_a_count_that_is_given_up_is_never_called_final(tmp_path):
    engine = Flood(tmp_path)
    for n in range(incidents.MOST_WATCHED + 1):
        new_fault_of_one_request(engine, n)
    engine.end("a")
    assert [each.escaped for each in engine.run.violations] == [0] * incidents.MOST_WATCHED + [None]
