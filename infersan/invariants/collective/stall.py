from collections.abc import Iterator, Mapping
from typing import NamedTuple

from infersan.events import Finding
from infersan.events.calls import Call
from infersan.events.collectives import Group, RankView, Standstill
from infersan.invariants.collective import divergence
from infersan.invariants.collective.sequence import is_lockstep, placed
from infersan.invariants.rule import Rule, Runbook, ranks

# A compiler that waits for a lock that nobody will release is a hang after all.
LONGEST_EXCUSE = 1800.0
_MOST_SHOWN = 16
Views = Mapping[int, RankView]


class Wait(NamedTuple):
    rank: int
    group: Group
    call: Call
    absent: list[int]
    for_work: bool  # in a program without steps, this is how an idle rank waits


class CollectiveStall(Rule):
    """On a GPU a call returns once it is queued. So a rank waits for those who have not made a
    call that it has, wherever its thread is."""

    name = "collective.stall"
    holds_when = "No rank waits in a collective beyond the limit"
    order = 160
    runbook = Runbook(
        means="Ranks wait in a collective for one that has not come. Every request on this "
        "engine hangs.",
        now="Restart all ranks of the server together. If the same host is named again, drain it.",
        cause="The violation names the missing rank, its stack and its link. `dead`: look for an "
        "out-of-memory kill or a driver error on its host. `frozen`: it is stopped, or "
        "stuck with Python's lock held. `slow`: its stack says in what. `skipped`: it took "
        "another branch. `infersan doctor` shows the links between GPUs.",
        fix="If a rank may rightly be this late, raise `INFERSAN_STALL_SECONDS`.",
    )

    def on_standstill(self, look: Standstill) -> list[Finding]:
        views = look.views
        if any(view.life == "dead" and _has_diverged(view, views) for view in views.values()):
            return []  # some transports abort on a mismatch, and not always in the culprit
        if look.rank is None or look.failed:
            dead = [rank for rank, view in views.items() if view.life in ("dead", "silent")]
            every = [wait for rank in views for wait in waits(rank, views)]
            if dead:
                return [self._finding(look, every, dead, _FATES[views[dead[0]].life])]
        if look.rank is None:
            return []
        chain, roots = _follow(look.rank, views)
        if not chain:
            return self._all_came(look, look.rank) if look.waited >= look.limit else []
        if any(views[rank].life == "stopping" for rank in roots):
            return []
        kinds = {rank: _kind(views[rank], chain[0].call) for rank in roots}
        if gone := [rank for rank in roots if views[rank].life in ("dead", "exited")]:
            return [self._finding(look, chain, gone, kinds[gone[0]])]
        if look.waited < look.limit:
            return []
        if not roots:
            circle = sorted({wait.rank for wait in chain})
            return [self._finding(look, chain, circle, "skipped it, and waits in another group")]
        for_work = all(wait.for_work for wait in chain if set(wait.absent) & set(roots))
        lost = [rank for rank in roots if _is_lost(views[rank], look, for_work)]
        if for_work and not lost:
            return []
        if look.waited < max(look.limit, LONGEST_EXCUSE):
            roots = [rank for rank in roots if not views[rank].pose.excuse]
        culprits = lost or roots
        return [self._finding(look, chain, culprits, kinds[culprits[0]])] if culprits else []

    def _all_came(self, look: Standstill, rank: int) -> list[Finding]:
        view = look.views[rank]
        latest = _latest(view)
        if (
            not (latest and view.pose.inside and view.pose.busy)
            or view.pose.excuse
            or latest[1].phase == "setup"
        ):
            return []
        group, call = latest
        members = {r: look.views[r] for r in group.members if r in look.views}
        if any(its.life in ("stopping", "retired") for its in members.values()):
            return []
        wait = Wait(rank, group, call, [], _is_for_work(rank, group, call))
        if lost := [r for r, its in members.items() if _is_lost(its, look, wait.for_work)]:
            return [self._finding(look, [wait], lost, _kind(members[lost[0]], call))]
        if wait.for_work or any(its.pose.excuse for its in members.values()):
            return []
        if unknown := [r for r in group.members if r not in members]:
            return [self._finding(look, [wait], unknown, "not known: infersan has no word of it")]
        if found := _recent_divergence(group, members, call):
            culprits = divergence.culprits(found, lockstep=is_lockstep(group))
            finding = self._finding(look, [wait], culprits, "skipped a call, or made another")
            finding.details.insert(
                0, f"the first point of divergence is collective {found.sequence}"
            )
            return [finding]
        elsewhere = [r for r, its in members.items() if its.pose.stack and not its.pose.inside]
        return [self._finding(look, [wait], elsewhere, "slow, still running")]

    def _finding(
        self, look: Standstill, chain: list[Wait], culprits: list[int], kind: str
    ) -> Finding:
        views, links = look.views, []
        if not chain:
            step = max((t[-1].step for t in views[culprits[0]].trails.values() if t), default=0)
            message = f"{ranks(culprits)}: {kind}; its peers cannot go on"
        else:
            first = next((wait for wait in chain if set(wait.absent) & set(culprits)), chain[0])
            waiting = [
                rank
                for rank in first.group.members
                if rank in views
                and rank not in culprits
                and views[rank].trail(first.group).head >= first.call.sequence
            ] or [first.rank]
            step = first.call.step
            place = f"collective {first.call.sequence} of {first.group.name}, {placed(first.call)}"
            why = f"{ranks(culprits)}: {kind}" if culprits else "every rank has entered it"
            message = f"{ranks(waiting)} waiting in {place}; {why}"
            for other in (r for r in culprits or first.group.members if r in views):
                link = other != first.rank and look.link(views[first.rank].pose, views[other].pose)
                links += [f"link between ranks {first.rank} and {other}: {link}"] * bool(link)
        progress = sum(
            t.head for r in culprits or views if r in views for t in views[r].trails.values()
        )
        return Finding(
            self.name,
            [],
            message,
            expected=f"every rank joins a collective within {look.limit:g} s",
            actual=f"no progress for {look.waited:.1f} s" if look.waited else "a process ended",
            details=[*links[:4], *positions(views, culprits)],
            severity="stall",
            ranks=culprits,
            step=step,
            identifier=f"{look.world}-stall-{culprits[0] if culprits else 'all'}-{progress}",
        )


def waits(rank: int, views: Views) -> Iterator[Wait]:
    view = views[rank]
    latest = _latest(view)
    for group, trail in view.trails.items() if view.life == "running" else ():
        heads = {
            member: views[member].trail(group).head
            for member in group.members
            if member in views and views[member].life != "retired"
        }
        least = min(heads.values(), default=trail.head)
        if least >= trail.head:
            continue
        call = trail[trail.find(least + 1)]
        # A send may be buffered, and a receive may be posted long before it is needed.
        blocks = group.kind != "pair" or (view.pose.inside and latest and latest[0] == group)
        if group.kind == "pair" and group.members[0] in views:  # it may take from any sender
            blocks = (
                blocks
                and Group(group.name, group.members[:1], "pair")
                not in views[group.members[0]].trails
            )
        if blocks and call.phase != "setup":
            absent = [member for member, head in heads.items() if head == least]
            if any(views[member].life == "silent" for member in absent):
                call = trail[-1]  # what it last posted is older than where it stopped
            root = group.members[call.extra % len(group.members)]
            for_work = _is_for_work(rank, group, call) and (group.kind == "pair" or root in absent)
            yield Wait(rank, group, call, absent, for_work)


def positions(views: Views, first: list[int]) -> list[str]:
    """Where each rank is, and its Python stack. Ranks in the same place share their lines."""
    places: dict[tuple[str, str], list[int]] = {}
    for rank in sorted(views, key=lambda rank: (rank not in first, rank)):
        view = views[rank]
        place = "no collective call yet"
        if latest := _latest(view):
            group, call = latest
            verb = "in" if view.pose.inside and view.life == "running" else "last called"
            place = f"{verb} collective {call.sequence} of {group.name}, {placed(call)}"
        state = view.pose.excuse if view.life == "running" else view.life
        place = f"({', '.join(filter(None, [view.pose.host, state]))}): {place}"
        places.setdefault((place, " < ".join(view.pose.stack)), []).append(rank)
    lines = []
    for (place, stack), those in list(places.items())[:_MOST_SHOWN]:
        lines.append(f"{ranks(those)} {place}")
        lines += [f"stack of {ranks(those)}: {stack}"] * bool(stack)
    return lines


def _follow(rank: int, views: Views) -> tuple[list[Wait], list[int]]:
    """The waits that hold a rank up, and the ranks at their end, which wait for nobody."""
    chain, roots, seen = [], [], [rank]
    for current in seen:
        own = list(waits(current, views))
        chain += own
        roots += [current] * (not own and current != rank)
        seen += [r for r in dict.fromkeys(r for wait in own for r in wait.absent) if r not in seen]
    return chain, sorted(roots)


def _latest(view: RankView) -> tuple[Group, Call] | None:
    calls = ((group, trail[-1]) for group, trail in view.trails.items() if trail)
    return max(calls, key=lambda pair: pair[1].time, default=None)


def _is_for_work(rank: int, group: Group, call: Call) -> bool:
    is_root = group.members[call.extra % len(group.members)] == rank
    return not call.phase and (
        call.op == "recv" or (call.op in ("broadcast", "scatter") and not is_root)
    )


def _kind(view: RankView, awaited: Call) -> str:
    if view.life != "running":
        return _FATES[view.life]
    if not view.pose.busy:
        return "skipped it, and is idle"
    if awaited.step and view.pose.step > awaited.step:
        return f"skipped it, and is in step {view.pose.step}"
    return "slow, still running"


def _is_lost(view: RankView, look: Standstill, for_work: bool) -> bool:
    """A thread that holds Python's lock stops the heartbeat too, which may be no harm."""
    if view.life in ("frozen", "silent") and (for_work or view.pose.excuse):
        return view.quiet >= look.limit
    return view.life != "running"


def _has_diverged(view: RankView, views: Views) -> bool:
    if latest := _latest(view):
        members = {rank: views[rank] for rank in latest[0].members if rank in views}
        return _recent_divergence(latest[0], members, latest[1]) is not None
    return False


def _recent_divergence(group: Group, members: Views, last: Call) -> divergence.Divergence | None:
    """The first one in this step, or among the last calls of a program without steps."""
    trails = {rank: view.trail(group) for rank, view in members.items()}
    agreement, found = divergence.Agreement(), None
    if group.kind == "collective":
        found = agreement.advance(trails)
    if found and found.exact and min(call.step for call in found.calls.values()) + 2 >= last.step:
        return found
    return None


_FATES = {
    "dead": "dead",
    "frozen": "frozen, its process does not run",
    "silent": "dead or frozen, no sign of life from its host",
    "exited": "skipped it, and has exited",
    "stopping": "stopping",
    "retired": "not known",
}
