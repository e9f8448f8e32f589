"""Sorts a run's records into tables. Times become microseconds since the epoch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, get_args

from infersan import records
from infersan.dashboards.viewer.columns import Numbering, Rows
from infersan.trace.reader import Process, Run

PHASES: tuple[str, ...] = get_args(records.Phase)
GroupKey = tuple[str, str, tuple[int, ...]]  # world, name and members


class Scheduler:
    """A batch is stored once for all the decode steps that repeat it, each `shift` further on."""

    def __init__(self) -> None:
        self.steps = Rows("step", "time", "phase", "batch", "shift", "tokens", "drafts")
        self.batches = Rows("first", "size")
        self.rows = Rows("sequence", "start", "count")
        self.grants = Rows("step", "sequence", "group", "block")
        self.releases = Rows("step", "sequence")
        self.admissions: dict[int, tuple[int, str, int, int]] = {}
        self.transfers: dict[int, dict[str, Any]] = {}

    def step(self, step: records.Step) -> None:
        batch = self._batch(step.sequences, step.starts, step.counts)
        phase, tokens = PHASES.index(step.phase), sum(step.counts)
        self.steps.add((step.step, step.time // 1000, phase, batch, 0, tokens, step.drafts))
        self._grant(step.step, step.blocks)
        for sequence in step.released:
            self.releases.add((step.step, sequence))

    def decodes(self, run: records.Decodes) -> None:
        size, phase = len(run.sequences), PHASES.index("decode")
        batch = self._batch(run.sequences, run.starts, [1] * size)
        for shift, time in enumerate(run.times):
            self.steps.add((run.step + shift, time // 1000, phase, batch, shift, size, 0))
        for step, blocks in run.blocks:
            self._grant(step, blocks)

    def transfer(self, event: records.Transfer) -> None:
        transfer = self.transfers.setdefault(event.transfer, {"blocks": [], "events": []})
        transfer["blocks"] += event.blocks
        for name in ("transfer", "direction", "request", "peer", "start", "end"):
            transfer[name] = getattr(event, name)
        what = {name: getattr(event, name) for name in ("event", "step", "rank", "bytes")}
        transfer["events"].append(what | {"time": event.time // 1000})

    def _batch(self, sequences: list[int], starts: list[int], counts: list[int]) -> int:
        first = len(self.rows)
        for row in zip(sequences, starts, counts, strict=False):
            self.rows.add(row)
        self.batches.add((first, len(self.rows) - first))
        return len(self.batches) - 1

    def _grant(self, step: int, blocks: Iterable[tuple[int, tuple[list[int], ...]]]) -> None:
        for sequence, groups in blocks:
            for group, ids in enumerate(groups):
                for block in ids:
                    self.grants.add((step, sequence, group, block))


class Worker:
    def __init__(self) -> None:
        self.host = ""
        self.forwards = Rows("step", "time", "shape")
        self.asides = Rows("step", "role", "replays")


class Member:
    """One rank's calls in one group."""

    def __init__(self) -> None:
        self.engine = 0
        self.calls = Rows("sequence", "time", "step", "stage", "kind")


class Gathered:
    def __init__(self, run: Run) -> None:
        self.schedulers: dict[int, Scheduler] = defaultdict(Scheduler)
        self.workers: dict[tuple[int, int], Worker] = defaultdict(Worker)  # by engine and rank
        self.groups: dict[GroupKey, dict[int, Member]] = defaultdict(lambda: defaultdict(Member))
        self.shapes: Numbering[tuple[str, str, int, int, int, int, str, str]] = Numbering()
        self.kinds: Numbering[tuple[str, str, tuple[int, ...], str, int]] = Numbering()
        self.roles: Numbering[str] = Numbering()
        self.lacks_a_journal = False  # a rank's file is here, and its collectives are not in it
        for process in run.processes:
            self._read(process)

    def _read(self, process: Process) -> None:
        engine, host = 0, str(process.info.get("host", ""))
        worker = member = None
        for r in process.records(recent=True):
            if isinstance(r, records.Forward):
                engine, worker = r.engine, self.workers[r.engine, r.rank]
                sizes = r.rows, r.tokens, r.padded_rows, r.padded_tokens
                shape = self.shapes[(r.kind, r.path, *sizes, r.key, r.reason)]
                worker.host = host
                worker.forwards.add((r.step, r.time // 1000, shape))
            elif isinstance(r, records.Collective):  # these come last, so the engine is known
                member = self.groups[r.world, r.group, tuple(r.members)][r.rank]
                kind = self.kinds[r.op, r.dtype, tuple(r.shape), r.phase, r.calls]
                member.engine = engine
                member.calls.add((r.sequence, r.time // 1000, r.step, r.stage, kind))
            elif isinstance(r, records.Step):
                self.schedulers[r.engine].step(r)
            elif isinstance(r, records.Decodes):
                self.schedulers[r.engine].decodes(r)
            elif isinstance(r, records.Admitted):
                self.schedulers[r.engine].admissions[r.sequence] = (
                    r.step,
                    r.request,
                    r.known,
                    r.cached,
                )
            elif isinstance(r, records.Transfer):
                self.schedulers[r.engine].transfer(r)
            elif isinstance(r, records.Aside):
                self.workers[r.engine, r.rank].asides.add((r.step, self.roles[r.role], r.replays))
        self.lacks_a_journal |= worker is not None and member is None
