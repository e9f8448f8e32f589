"""Looks for news after each setup, test and teardown, and turns it into pytest's reports."""

import bisect
import dataclasses
import time
from collections.abc import Generator
from typing import Any

import pytest

from infersan.pytest_plugin.environment import Environment
from infersan.pytest_plugin.expectations import Expectations
from infersan.pytest_plugin.news import Item, News
from infersan.pytest_plugin.tally import Tally

_NAME = "infersan"
_SESSION = "infersan::session"  # the test that fails for what no real one can


class Hooks:
    def __init__(self, config: pytest.Config, *, hazards_are_fatal: bool) -> None:
        self._config, self._hazards_are_fatal = config, hazards_are_fatal
        self._environment = Environment(config)
        self._news, self._tally = News(self._environment.tag), Tally()
        self._starts: list[int] = []  # of each test so far
        self._tests: list[str] = []
        self._is_calling = self._has_concluded = False

    def pytest_sessionstart(self) -> None:
        self._environment.settle()

    def pytest_collection_finish(self) -> None:
        self._environment.settle()
        self._look_between("Before the first test")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if mistake := Expectations(item).mistake():
            pytest.fail(mistake, pytrace=False)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._starts.append(time.time_ns())
        self._tests.append(item.nodeid)
        self._expected, checks = Expectations(item), self._news.checks
        self._has_run = False
        yield
        self._tally.count("tests", self._has_run)
        self._tally.count("checked", self._has_run and self._news.checks > checks)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        self._is_calling = True
        yield
        self._is_calling = False

    # Outermost, so that `xfail` and `skip` cannot hide a violation.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        if self._is_calling or not self._tests:  # a subtest's
            return
        failures = []
        for each in self._news.look(self._environment.directory):
            if 0 < each.happened < self._starts[-1]:
                self._stray(each, "Before the first test")
            elif each.rule and self._expected.take(each.rule):
                self._tally.count("expected")
            elif self._is_fatal(each, f"In {item.nodeid}"):
                failures.append(each.text)
        if report.when == "call":
            self._has_run = not report.skipped or hasattr(report, "wasxfail")
            failures += self._expected.unmet() if report.passed else []
        if failures:
            _fail(report, "\n\n".join(failures))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """pytest-xdist's, in the process that leads its workers."""
        if output := getattr(node, "workeroutput", {}).pop(_NAME, None):
            self._tally.add(Tally(**output))

    # Twice: before the JUnit file is written, and after whatever else ends an engine.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, None]:
        self._conclude(session)
        yield
        self._conclude(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        total = self._total()
        if total.counts.get("tests") or total.counts.get("runs"):
            terminalreporter.section(_NAME)
            for line in [*total.lines(), f"Traces: {self._environment.directory}"]:
                terminalreporter.line(line)

    def _conclude(self, session: pytest.Session) -> None:
        self._look_between("After the last test")
        total = self._total()
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_NAME] = dataclasses.asdict(total)
            return
        failures, self._tally.strays = total.strays, []
        if total.counts.get("tests") and not (total.ran("checks/") or self._has_concluded):
            failures.append(
                "Nothing was checked: no engine that these tests started made a check in "
                f"{self._environment.directory}. A server must inherit pytest's environment, and "
                "be able to write there. For tests that run no engine, pass --no-infersan."
            )
        self._has_concluded = True
        if failures:
            self._fail_session(session, "\n\n".join(failures))

    def _fail_session(self, session: pytest.Session, text: str) -> None:
        place = _NAME, None, "infersan session"
        session.testscollected += 1  # or the progress would pass 100%
        for report in (
            pytest.TestReport(_SESSION, place, {}, "failed", text, "call"),
            pytest.TestReport(_SESSION, place, {}, "passed", None, "teardown"),
        ):
            self._config.hook.pytest_runtest_logreport(report=report)
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _total(self) -> Tally:
        return self._tally.with_runs(self._news.runs.values())

    def _look_between(self, when: str) -> None:
        for each in self._news.look(self._environment.directory):
            self._stray(each, when)

    def _stray(self, item: Item, when: str) -> None:
        if place := bisect.bisect(self._starts, item.happened):
            when = f"In {self._tests[place - 1]}, and found after its end"
        if self._is_fatal(item, when):
            self._tally.strays.append(f"{when}:\n{item.text}")

    def _is_fatal(self, item: Item, when: str) -> bool:
        if item.is_hazard and not self._hazards_are_fatal:
            self._tally.hazards.append(f"{when}, a hazard:\n{item.text}")
            return False
        return True


def _fail(report: pytest.TestReport, text: str) -> None:
    """A test that has failed by itself keeps its own error, below the likely cause."""
    own = f"\n\nThe test also failed by itself:\n{report.longreprtext}" if report.failed else ""
    report.outcome, report.longrepr = "failed", text + own
    vars(report).pop("wasxfail", None)
