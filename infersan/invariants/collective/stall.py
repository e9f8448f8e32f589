import math
from functools import partial

from infersan.events import Finding
from infersan.events.calls import Call
from infersan.events.collectives import Group, Pose, RankView, Standstill
from infersan.invariants.collective import divergence
from infersan.invariants.collective.sequence import is_lockstep, placed
from infersan.invariants.collective.waits import (
    LOST,
    Views,
    Wait,
    follow,
    is_for_work,
    latest,
    latest_on_device,
    may_wait,
    positions,
    waits,
)
from infersan.invariants.rule import Rule, Runbook, ranks

# A compiler that waits for a lock that nobody will release is a hang after all.
LONGEST_EXCUSE = 1800.0
_SLOW = "slow, still running"
_DEVICE = "its device has stopped short of it, while its host runs"
_UNSEEN = (
    "a kernel of that rank hangs or is late, or it waits in a fused collective that is not seen"
)


class CollectiveStall(Rule):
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
        "another branch. `its device has stopped`: its host is sound, so look for an Xid in the "
        "kernel's log, or a kernel that hangs. `infersan doctor` shows the links between GPUs.",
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
        chain, roots = follow(look.rank, views)
        if not chain and may_wait(views[look.rank].pose) and views[look.rank].pose.backlog:
            # The others may be waiting for this one.
            chain, roots = next(filter(all, (follow(rank, views) for rank in views)), ([], []))
        if not chain:
            if look.waited < look.limit:
                return []
            is_waiting = may_wait(views[look.rank].pose)
            return self._all_came(look, look.rank) if is_waiting else self._unawaited(look)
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
        if _DEVICE in kinds.values() and (found := self._behind_a_device(look, chain)):
            return found
        for_work = all(wait.for_work for wait in chain if set(wait.absent) & set(roots))
        lost = [rank for rank in roots if _is_lost(views[rank], look, for_work)]
        if for_work and not lost:
            return []
        if look.waited < max(look.limit, LONGEST_EXCUSE):
            roots = [rank for rank in roots if not views[rank].pose.excuse]
        culprits = lost or roots
        return [self._finding(look, chain, culprits, kinds[culprits[0]])] if culprits else []

    def _behind_a_device(self, look: Standstill, chain: list[Wait]) -> list[Finding]:
        """A device may be held in an earlier call: by a rank whose host no longer moves its data,
        or by one that made another call there."""
        views = look.views
        if lost := [r for r, its in views.items() if its.life in LOST]:
            return [self._finding(look, chain, lost, _FATES[views[lost[0]].life])]
        return next(filter(None, (self._unknown_or_diverged(look, wait) for wait in chain)), [])

    def _unawaited(self, look: Standstill) -> list[Finding]:
        """No call waits for the rank, and yet no further step can end without it."""
        views = look.views
        if any(its.life == "stopping" for its in views.values()):
            return []
        # A rank that starts, loads or compiles may hold Python's lock for long.
        serves = any(last[1].phase != "setup" for last in map(latest, views.values()) if last)
        lost = [
            rank
            for rank, its in views.items()
            if its.life == "dead"
            or (its.life in LOST and its.quiet >= look.limit and serves and not its.pose.excuse)
        ]
        if not lost:
            return []
        finding = self._finding(look, [], lost, _FATES[views[lost[0]].life])
        finding.step = 0  # its last one may have ended; `step.progress` names those who wait
        return [finding]

    def _all_came(self, look: Standstill, rank: int) -> list[Finding]:
        view = look.views[rank]
        on_host = latest(view) if view.pose.inside and view.pose.busy else None
        if view.pose.excuse:
            return []
        if view.pose.backlog and not (on_host and on_host[0].is_on_host):
            return self._on_devices(look, rank)
        if not on_host or on_host[1].phase == "setup":
            return []
        group, call = on_host
        members = {r: look.views[r] for r in group.members if r in look.views}
        if any(its.life in ("stopping", "retired") for its in members.values()):
            return []
        wait = Wait(rank, group, call, [], is_for_work(rank, group, call))
        if lost := [r for r, its in members.items() if _is_lost(its, look, wait.for_work)]:
            return [self._finding(look, [wait], lost, _kind(members[lost[0]], call))]
        if wait.for_work or any(its.pose.excuse for its in members.values()):
            return []
        if found := self._unknown_or_diverged(look, wait):
            return found
        elsewhere = [r for r, its in members.items() if its.pose.stack and not its.pose.inside]
        return [self._finding(look, [wait], elsewhere, _SLOW)]

    def _on_devices(self, look: Standstill, rank: int) -> list[Finding]:
        """No device is short of a call that another has come to. They may wait in one that is not
        seen, so what is left to compare is how far each is through its steps."""
        views, pose = look.views, look.views[rank].pose
        if any(its.life in ("stopping", "retired") for its in views.values()):
            return []
        assert pose.backlog is not None
        step, place = pose.backlog.step, latest_on_device(views[rank])
        if step is None and not pose.busy:  # calls between steps, such as a weight update
            return []
        step = pose.step if step is None else step
        is_known = place and place[1].step == step and place[1].phase != "setup"
        chain = [Wait(rank, *place, [], False)] if place and is_known else []
        say = partial(self._finding, look, chain, step=step)
        if lost := [r for r, its in views.items() if _is_lost(its, look, for_work=False)]:
            return [say(lost, _FATES[views[lost[0]].life])]
        if not pose.is_held or any(its.pose.excuse for its in views.values()):
            return []
        if chain and (found := self._unknown_or_diverged(look, chain[0])):
            return found
        in_step = {rank}.union(*(g.members for g in views[rank].trails if is_lockstep(g)))
        free = {r: its.pose for r, its in views.items() if not its.pose.is_held}
        if late := [r for r, its in free.items() if its.busy or (r in in_step and its.step < step)]:
            return [say(late, _SLOW)]
        steps = {r: _device_step(views[r].pose) for r in sorted(in_step) if r in views}
        last = [r for r, its in steps.items() if its == min(steps.values())]
        if len(last) < len(steps) and all(views[r].pose.has_backlog for r in last):
            finding = say(last, f"its device has stopped in step {steps[last[0]]}")
            finding.details.insert(0, f"{_UNSEEN} and that its peers have left out")
            return [finding]
        return [say([], "")]

    def _unknown_or_diverged(self, look: Standstill, wait: Wait) -> list[Finding]:
        group = wait.group
        members = {r: look.views[r] for r in group.members if r in look.views}
        if unknown := [r for r in group.members if r not in members]:
            return [self._finding(look, [wait], unknown, "not known: infersan has no word of it")]
        if not (found := _recent_divergence(group, members, wait.call)):
            return []
        culprits = divergence.culprits(found, lockstep=is_lockstep(group))
        finding = self._finding(look, [wait], culprits, "skipped a call, or made another")
        finding.details.insert(0, f"the first point of divergence is collective {found.sequence}")
        return [finding]

    def _finding(
        self,
        look: Standstill,
        chain: list[Wait],
        culprits: list[int],
        kind: str,
        step: int | None = None,
    ) -> Finding:
        """`step` is given where all that is known is that the devices have not ended it."""
        views, links = look.views, [_UNSEEN] * (kind == _DEVICE)
        why = f"{ranks(culprits)}: {kind}" if culprits else "every rank has entered it"
        if chain:
            first = next((wait for wait in chain if set(wait.absent) & set(culprits)), chain[0])
            group, call = first.group, first.call
            reached = views[first.rank].reached(group)
            waiting = [
                rank
                for rank in group.members
                if rank in views
                and rank not in culprits
                and views[rank].reached(group) >= min(reached, call.sequence)
            ] or [first.rank]
            place = f"collective {min(reached, call.sequence)} of {group.name}, {placed(call)}"
            message = f"{ranks(waiting)} waiting {'in' if step is None else 'in or after'} {place}"
            message, step = f"{message}; {why}", call.step
            for other in (r for r in culprits or group.members if r in views):
                link = other != first.rank and look.link(views[first.rank].pose, views[other].pose)
                links += [f"link between ranks {first.rank} and {other}: {link}"] * bool(link)
        elif step is not None:
            unfinished = f"step {step}" if step else "a dummy step"
            message = f"the devices do not finish {unfinished}; {why}"
        else:
            step = max((t[-1].step for t in views[culprits[0]].trails.values() if t), default=0)
            message = f"{why}; its peers cannot go on"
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


def _kind(view: RankView, awaited: Call) -> str:
    if view.life != "running":
        return _FATES[view.life]
    if view.pose.has_backlog:
        return _DEVICE
    if not view.pose.busy:
        return "skipped it, and is idle"
    if awaited.step and view.pose.step > awaited.step:
        return f"skipped it, and is in step {view.pose.step}"
    return _SLOW


def _device_step(pose: Pose) -> float:
    """The first step that its device has not ended."""
    if pose.backlog and pose.backlog.step is not None:
        return pose.backlog.step
    return pose.step if pose.busy else math.inf


def _is_lost(view: RankView, look: Standstill, for_work: bool) -> bool:
    """A thread that holds Python's lock stops the heartbeat too, which may be no harm."""
    if view.life in ("frozen", "silent") and (for_work or view.pose.excuse):
        return view.quiet >= look.limit
    return view.life != "running"


def _has_diverged(view: RankView, views: Views) -> bool:
    if last := latest(view):
        members = {rank: views[rank] for rank in last[0].members if rank in views}
        return _recent_divergence(last[0], members, last[1]) is not None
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
