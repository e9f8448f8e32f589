"""Gathers all that a run's traces hold about one request."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from infersan import ids
from infersan.records import (
    Admitted,
    Audit,
    Decodes,
    Forward,
    Request,
    Step,
    Transfer,
    Victim,
    Violation,
)
from infersan.trace.affected import response_id
from infersan.trace.process import Process
from infersan.trace.reader import Run

MOST_TOLD = 100  # of the requests that share an id, the latest
_TRANSFER_NANOSECONDS = 600 * 10**9  # by which a transfer may lie outside its request's steps


@dataclass
class Stay:
    """From an admission to the batch until the request left it."""

    admitted: Admitted
    steps: dict[int, int] = field(default_factory=dict)  # the time of each that the trace has
    left: tuple[int, int] | None = None  # a step, and its time


@dataclass
class Story:
    run: Run
    name: str
    engine: int
    summary: Request | None = None  # None while it runs
    stays: list[Stay] = field(default_factory=list)
    paths: Counter[str] = field(default_factory=Counter)  # steps, by how they ran
    transfers: list[Transfer] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    victims: list[Victim] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)

    @property
    def times(self) -> list[int]:
        own = [self.summary.first_time, self.summary.last_time] if self.summary else []
        own += [time for stay in self.stays for time in stay.steps.values()]
        others = self.transfers, self.audits, self.victims, self.violations
        return own or [each.time for its in others for each in its] or [self.run.started]


def stories(run: Run, wanted: str) -> list[Story]:
    """One for each request with this id, or of the response with this id. Oldest first."""
    return _Search(run, wanted).stories()


class _Search:
    def __init__(self, run: Run, wanted: str) -> None:
        self._run, self._wanted, self._engine = run, wanted, run.info("engine")
        # A long id is known by a digest of the whole, with the number that its route added.
        self._short = {ids.shorten(wanted), ids.shorten(f"{wanted}-0")}
        self._found: list[Story] = []

    def _is_wanted(self, name: str) -> bool:
        return name in self._short or response_id(name, self._engine) == self._wanted

    def stories(self) -> list[Story]:
        run, text = self._run, self._wanted[:64]
        lasting = (r for process in run.processes for r in process.requests(text))
        records = [record for record in lasting if self._is_wanted(record.request)]
        summaries = [record for record in records if isinstance(record, Request)]
        summaries.sort(key=lambda summary: summary.first_time)
        self._found = [Story(run, r.request, r.engine, r) for r in summaries[-MOST_TOLD:]]
        around = None  # then it is still running, and so in the recent steps
        if self._found:
            times = [time for story in self._found for time in story.times]
            around = min(times) - _TRANSFER_NANOSECONDS, max(times) + _TRANSFER_NANOSECONDS
        for process in run.processes:
            self._follow(process, around)
        self._add_paths(around)
        for audit in (record for record in records if isinstance(record, Audit)):
            self._at(audit.request, audit.engine, audit.step).audits.append(audit)
        self._add_violations()
        return sorted(self._found, key=lambda story: min(story.times))

    def _at(self, name: str, engine: int | None, step: int, *, ahead: bool = False) -> Story:
        """The request of this name that had begun last by `step`; `ahead`: or else is next."""
        own = [s for s in self._found if s.name == name and engine in (None, s.engine)]
        begun = [s for s in own if not step or _first_step(s) <= step]
        if ahead:
            begun = [s for s in own if not s.summary or step <= s.summary.last_step][:1] or begun
        if not (begun or own):
            self._found.append(story := Story(self._run, name, engine or 0))
            return story
        return begun[-1] if begun else own[0]

    def _of(self, victim: Victim) -> Story | None:
        wanted = victim.request, victim.engine, victim.serial
        by_serial = {(s.name, s.engine, s.summary.serial): s for s in self._found if s.summary}
        return by_serial.get(wanted) if victim.serial else None

    def _follow(self, process: Process, around: tuple[int, int] | None) -> None:
        stays: dict[tuple[int, int], Stay] = {}
        for record in process.records(recent=around is None, around=around):
            if isinstance(record, Admitted):
                key = record.engine, record.sequence
                if key not in stays and self._is_wanted(record.request):
                    stays[key] = Stay(record)
                    self._admitted(record).stays.append(stays[key])
            elif isinstance(record, Transfer) and self._is_wanted(record.request):
                is_load = record.direction == "load"
                story = self._at(record.request, record.engine, record.step, ahead=is_load)
                story.transfers.append(record)
            elif stays and isinstance(record, Step | Decodes):
                for step in record.steps() if isinstance(record, Decodes) else (record,):
                    for key, stay in [*stays.items()]:
                        if key[0] == step.engine and key[1] in step.sequences:
                            stay.steps[step.step] = step.time
                        if key[0] == step.engine and key[1] in step.released:
                            stays.pop(key).left = step.step, step.time

    def _admitted(self, record: Admitted) -> Story:
        for story in self._found:
            if (story.name, story.engine) != (record.request, record.engine):
                continue
            summary = story.summary
            is_then = not summary or summary.first_step <= record.step <= summary.last_step
            # Others may share its id. It may also be back in the very step that it left.
            is_back = summary and summary.preemptions >= len(story.stays) > 0
            if is_then and (is_back or all(stay.left for stay in story.stays)):
                return story
        self._found.append(story := Story(self._run, record.request, record.engine))
        return story

    def _add_paths(self, around: tuple[int, int] | None) -> None:
        steps = [{n for stay in story.stays for n in stay.steps} for story in self._found]
        wanted = set[int]().union(*steps)
        paths = {(f.engine, f.step, f.path) for f in self._forwards(around) if f.step in wanted}
        for story, own in zip(self._found, steps, strict=True):
            story.paths.update(path for e, n, path in paths if e == story.engine and n in own)

    def _forwards(self, around: tuple[int, int] | None) -> Iterator[Forward]:
        for process in self._run.processes if self._found else ():
            records = process.records(recent=around is None, around=around)
            yield from (r for r in records if isinstance(r, Forward) and r.kind == "live")

    def _add_violations(self) -> None:
        violations = {each.id: each for each in self._run.violations}
        for victim in self._run.victims()[0] if violations else ():
            if self._is_wanted(victim.request):
                engine = victim.engine if victim.step else None
                story = self._of(victim) or self._at(victim.request, engine, victim.step)
                story.victims.append(victim)
                if (its := violations.get(victim.violation)) and its not in story.violations:
                    story.violations.append(its)
        told = {(v.id, story.name) for story in self._found for v in story.violations}
        for v in violations.values():
            for name in filter(self._is_wanted, dict.fromkeys([*v.requests, *v.exposed])):
                if (v.id, name) not in told:
                    self._at(name, v.engine if v.step else None, v.step).violations.append(v)


def _first_step(story: Story) -> int:
    if story.summary:
        return story.summary.first_step
    return story.stays[0].admitted.step if story.stays else 0
