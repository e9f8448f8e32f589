"""The processes whose files were not given, as the files that were given reveal them."""

from collections import defaultdict
from collections.abc import Sequence

from infersan.dashboards.viewer.gather import Gathered
from infersan.trace.process import CORE
from infersan.trace.reader import Run

_MOST_NAMED = 8


def absences(runs: Sequence[Run], gathered: Sequence[Gathered]) -> list[list[str]]:
    """For each run, sentences without their full stops."""
    present: dict[str, set[int]] = defaultdict(set)  # a world can span several servers' runs
    for data in gathered:
        for (world, *_), members in data.groups.items():
            present[world] |= members.keys()
    said = []
    for run, data in zip(runs, gathered, strict=True):
        ranks = sorted(
            {rank for world, _, members in data.groups for rank in {*members} - present[world]}
        )
        is_sure = ranks and not data.lacks_a_journal
        said.append(_of_engines(run, data) + ([_of_ranks(ranks)] if is_sure else []))
    return said


def _of_engines(run: Run, data: Gathered) -> list[str]:
    roles = {process.info.get("role") for process in run.processes}
    ran = {e for (e, _), worker in data.workers.items() if worker.forwards.table()["step"].any()}
    scheduled = {e for e, each in data.schedulers.items() if each.steps.table()["tokens"].any()}
    cores = scheduled | {each.counters.get("pulse/engine", 0) - 1 for each in run.processes}
    which = {e: f" of engine {e}" * (e > 0 or len(ran | scheduled) > 1) for e in ran | scheduled}
    said = [f"the trace of the engine core{which[e]} is missing" for e in sorted(ran - cores)]
    if CORE in roles:
        unrun = scheduled - {engine for engine, _ in data.workers}
        said += [f"no worker's steps{which[e]} are in these files" for e in sorted(unrun)]
    return said


def _of_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"the trace of rank {ranks[0]} is missing"
    more = f" and {len(ranks) - _MOST_NAMED:,} more" * (len(ranks) > _MOST_NAMED)
    return f"the traces of ranks {', '.join(map(str, ranks[:_MOST_NAMED]))}{more} are missing"
