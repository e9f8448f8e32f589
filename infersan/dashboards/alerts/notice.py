"""What an alert says, whatever the receiver's format."""

import shlex
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infersan.dashboards import runbook, text
from infersan.dashboards.text import as_json, counted, place, printable
from infersan.records import Violation
from infersan.trace.incidents import Incident

TEST_RULE = "test"
URGENCIES = ("info", "warning", "critical")


@dataclass(frozen=True)
class Origin:
    """What a violation's record does not say itself."""

    directory: Path | None = None  # the trace folder
    runbook_url: str | None = None
    host: str = field(default_factory=socket.gethostname)


@dataclass(frozen=True)
class Notice:
    """A violation, which also stands for `held_back` earlier ones of its topic."""

    violation: Violation
    origin: Origin
    held_back: int = 0
    is_update: bool = False  # of an earlier alert, with the final count of tokens
    incident: Incident | None = None  # which may grow while the notice waits

    @property
    def incident_id(self) -> str:
        return self.incident.id if self.incident else self.violation.id

    @property
    def told(self) -> list[Violation]:
        """The incident's cause, and then the first violation of each other rule."""
        own, known = self.violation, self.incident.violations[:] if self.incident else []
        firsts = {each.invariant: each for each in known} | {own.invariant: own}
        return [*firsts.values()]

    @property
    def relatives(self) -> str:
        cause, *effects = (each.invariant for each in self.told)
        if not effects:
            return ""
        return printable(f"Incident {self.incident_id}: {cause} caused {', '.join(effects)}.")

    @property
    def urgency(self) -> str:
        """As in the Prometheus rules, so that one route serves both."""
        violation = self.violation
        is_contained = violation.action != "reported" and not violation.tokens_escaped
        if self.is_test or (violation.severity == "corruption" and is_contained):
            return "warning"
        return "info" if violation.severity == "hazard" else "critical"

    @property
    def is_test(self) -> bool:
        return self.violation.invariant == TEST_RULE

    @property
    def topic(self) -> tuple[object, ...]:
        """Notices of one topic can be summed up. No client has a say in it, so topics are few."""
        v = self.violation
        outcome = v.action, v.tokens_escaped > 0
        return self.origin.host, v.run, v.engine, v.invariant, v.severity, outcome

    @property
    def cause(self) -> tuple[object, ...]:
        """Within a topic, another culprit or another defect still gets its own alert."""
        v = self.violation
        return *self.topic, tuple(v.ranks), v.fix

    @property
    def title(self) -> str:
        """Holds no client's text, and neither do the properties below."""
        v, host = self.violation, printable(self.origin.host)
        if self.is_test:
            return f"TEST alert from infersan on {host}: nothing is wrong"
        times = f", {self.held_back + 1:,} times" if self.held_back else ""
        return f"infersan: {printable(v.invariant)} {v.severity} on {host}{times} ({v.action})"

    @property
    def where(self) -> str:
        v = self.violation
        return printable(f"host {self.origin.host}, run {v.run}, {place(v)}, {timestamp(v.time)}")

    @property
    def others(self) -> str:
        if not self.held_back:
            return ""
        return f"This is the latest; {counted(self.held_back, 'more violation')} like it held back."

    @property
    def view_command(self) -> str:
        folder = self.origin.directory
        if folder and not self.is_test and (folder / self.violation.run).is_dir():
            folder /= self.violation.run
        path = f" {shlex.quote(printable(str(folder)))}" if folder else ""
        return f"infersan view{path} -o infersan.html"

    @property
    def runbook(self) -> str:
        try:
            return runbook.entry(self.violation.invariant)
        except OSError:  # the package was replaced under a running server; the alert matters more
            return ""

    @property
    def runbook_url(self) -> str:
        page = self.origin.runbook_url or ""
        if not page or self.is_test:
            return page
        return f"{page}#{runbook.anchor(self.violation.invariant)}"

    @property
    def runbook_command(self) -> str:
        rule = "" if self.is_test else f" {shlex.quote(printable(self.violation.invariant))}"
        return f"infersan runbook{rule}"


def plain(notice: Notice) -> dict[str, Any]:
    """The violation's own fields, and then ours."""
    return as_json(notice.violation) | {
        "host": notice.origin.host,
        "incident": notice.incident_id,
        "cause": notice.told[0].invariant,
        "held_back": notice.held_back,
        **({"update": True} if notice.is_update else {}),
        "test": notice.is_test,
        "view_command": notice.view_command,
        "runbook": notice.runbook,
        "runbook_url": notice.runbook_url,
        "runbook_command": notice.runbook_command,
    }


def timestamp(nanoseconds: int) -> str:
    """RFC 3339."""
    return text.timestamp(max(nanoseconds, 1), "milliseconds") or ""
