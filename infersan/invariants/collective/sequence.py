from collections.abc import Callable, Iterator

from infersan.events import Finding
from infersan.events.calls import Call
from infersan.events.collectives import Group, Survey
from infersan.invariants.collective import divergence
from infersan.invariants.collective.divergence import Agreement, Divergence
from infersan.invariants.rule import Rule, Runbook, ranks

UNEVEN = ("all_gatherv", "reduce_scatterv")


class Comparing(Rule):
    """A rule that follows groups of one kind from survey to survey."""

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._agreements: dict[tuple[str, Group], Agreement] = {}
        self._diverging: set[tuple[str, Group]] = set()

    def compare(self, survey: Survey, kind: str) -> Iterator[tuple[Group, Divergence, bool]]:
        """Yields each divergence, and whether it only goes on from the last survey's."""
        for group in survey.groups:
            if group.kind != kind:
                continue
            key = survey.world, group
            agreement = self._agreements.setdefault(key, Agreement())
            views = ((rank, survey.views.get(rank)) for rank in group.members)
            trails = {r: v.trail(group) for r, v in views if v and v.life != "retired"}
            before, found = agreement.checked, agreement.advance(trails)
            self.compared(group, max(0, agreement.checked - before))
            if found:
                yield group, found, key in self._diverging
                self._diverging.add(key)
            elif agreement.checked > before:
                self._diverging.discard(key)

    def compared(self, group: Group, calls: int) -> None:
        self.count(calls)


class CollectiveSequence(Comparing):
    name = "collective.sequence"
    holds_when = (
        "All ranks of a group issue the same operations, sizes and dtypes in the same order"
    )
    order = 150
    runbook = Runbook(
        means="Ranks made different collective calls. They will hang, or have mixed unrelated "
        "tensors, in which case every answer since is suspect. In a plain program under "
        "torch.compile it is only a `hazard`, since the call may have been made in "
        "compiled code.",
        now="Restart all ranks of the server together.",
        cause="The violation gives the first call that differs, and blames the minority. Look "
        "for a branch that only that rank takes, or for other code or variables on its "
        "host.",
    )

    def on_survey(self, survey: Survey) -> list[Finding]:
        return [
            self._finding(survey, group, found, repeats)
            for group, found, repeats in self.compare(survey, "collective")
            if not only_sizes_differ(found)
        ]

    def _finding(self, survey: Survey, group: Group, found: Divergence, repeats: bool) -> Finding:
        lockstep = is_lockstep(group)
        camps = divergence.camps(found, lockstep=lockstep)
        culprits = divergence.culprits(found, lockstep=lockstep)
        said = [f"{ranks(camp)}: {placed(found.calls[camp[0]])}" for camp in camps]
        where = f"{'at' if found.exact else 'at or before'} collective {found.sequence}"
        if len(culprits) < len(found.calls):
            message = f"{ranks(culprits)} left the sequence of {group.name} {where}"
        else:
            message = f"the ranks of {group.name} disagree {where}"
        return Finding(
            self.name,
            [],
            message,
            expected=said[0],
            actual="; ".join(said[1:]) or "the same here, and another call earlier or in the graph",
            details=[f"the last in common: {placed(found.history[-1])}"] if found.history else [],
            ranks=culprits,
            step=step_of(found, survey, group),
            identifier=f"{survey.world}-{group.name}-{group.members[0]}-{found.sequence}",
            repeats=repeats,
        )


def is_lockstep(group: Group) -> bool:
    """Whether its ranks get their steps from one scheduler, and make each call in the same one."""
    return group.name.startswith("tp:")


def step_of(found: Divergence, survey: Survey, group: Group) -> int:
    own = None if survey.rank is None or is_lockstep(group) else found.calls.get(survey.rank)
    return own.step if own else min(call.step for call in found.calls.values())


def only_sizes_differ(found: Divergence) -> bool:
    """That is `stage.sizes`."""
    kinds = {(call.op, call.dtype, call.shape[1:]) for call in found.calls.values()}
    sizes = {call.extra for call in found.calls.values()}
    return len(kinds) == 1 and len(sizes) > 1 and kinds.pop()[0] in UNEVEN


def placed(call: Call) -> str:
    notes = [f"step {call.step}"] * bool(call.step) + [call.phase] * bool(call.phase)
    notes += [f"stage {call.stage}"] * bool(call.stage)
    notes += [f"root {call.extra}"] * (call.op in ("broadcast", "reduce", "gather", "scatter"))
    return call.describe() + (f" ({', '.join(notes)})" if notes else "")
