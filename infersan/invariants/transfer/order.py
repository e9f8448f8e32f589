from infersan.events import Finding
from infersan.events.layers import LayerStep, LayerWait
from infersan.events.transfers import LeftBehind
from infersan.invariants.rule import Runbook, blocks, quoted
from infersan.invariants.shadow.transit import Credited, Landed, Zeroed
from infersan.invariants.transfer.rule import TransferRule


class TransferOrder(TransferRule):
    name = "transfer.order"
    holds_when = "No buffer is read before its transfer completed, on every rank"
    order = 80
    runbook = Runbook(
        means="KV was read before its transfer had completed on every rank, so the request may "
        "have used the block's previous contents. A `hazard` means that the data happened "
        "to arrive in time.",
        now="Run with `INFERSAN=contain`. If it goes on, serve without the connector, or turn "
        "off its layer-wise mode.",
        cause="The violation names the rank, or the buffer that nobody waited for. `infersan "
        "view` shows the transfer's completion and first read.",
        fix="For a recurrent state that is copied before its load, load asynchronously or turn "
        "prefix caching off.",
    )

    def on_landed(self, fact: Landed) -> list[Finding]:
        transit, wire = fact.transit, fact.completion.wire
        if wire is None or fact.completion.failed:
            return []
        self.count(1)
        early = [state for state in wire.handles if state in ("open", "abandoned")]
        if not early and "unseen" not in wire.handles:
            return []
        # Nothing has read the blocks yet, unless the connector itself has, to stage them.
        won = not early and not wire.staged
        return self.broken(
            fact,
            f'the load of request "{transit.name}"{transit.source} is reported complete '
            + ("before it has finished" if early else "without a wait for it"),
            expected="every handle is seen to be done before the load is reported",
            actual=f"{len(early)} of {len(wire.handles)} had not finished"
            if early
            else "a handle was never seen to be done; it had finished by then",
            severity="hazard" if won else "corruption",
        )

    def on_credited(self, fact: Credited) -> list[Finding]:
        transit = fact.transit
        self.count(1)
        if fact.told and not fact.absent:
            return []
        what = "is taken as complete" if fact.told else "is read"
        return self.broken(
            fact,
            f'the load of request "{transit.name}"{transit.source} {what} '
            "before every rank has reported it",
            expected="one report from each rank first",
            actual=f"reports from {len(transit.reported)}",
            details=[f"it was issued at step {transit.step}"],
            severity="hazard" if transit.over else "corruption",
            ranks=fact.absent,
        )

    def on_layer_step(self, step: LayerStep) -> list[Finding]:
        """This is about order alone, so it holds or fails whether or not the load won the race."""
        self.count(len(step.gates))
        waited: set[str] = set()
        early: dict[str, str] = {}
        for access in step.accesses:
            if isinstance(access, LayerWait):
                waited.add(access.layer)
            elif access.buffer in step.gates and waited.isdisjoint(step.gates[access.buffer]):
                early.setdefault(access.buffer, access.by)
        # Where the model ran every layer, this needs no sight of the read.
        read = step.gates if step.reads_all else early
        never = [buffer for buffer in read if waited.isdisjoint(step.gates[buffer])]
        return [self._unwaited(step, early, never)] if early or never else []

    def _unwaited(self, step: LayerStep, early: dict[str, str], never: list[str]) -> Finding:
        buffers = list(dict.fromkeys([*early, *never]))
        first = buffers[0]
        details = [f'"{first}" was read by {early[first]}'] if early else []
        if late := [buffer for buffer in early if buffer not in never]:
            details.append(f"the wait came after the read for {quoted(late)}")
        if never:
            details.append(f"the step never waited for {quoted(never)}")
        if step.full_graph:
            details.append("the step replayed a full CUDA graph, which skips the waits")
        return Finding(
            self.name,
            [load.request for load in step.loads],
            f'"{first}" is read without waiting for {step.connector} to load its layer',
            expected=f"a wait before the first read of each of {len(step.gates)} loaded buffers",
            actual=f"no such wait for {len(buffers)} of them",
            details=details,
            symptom="a layer read before its layer-wise load",
            spoiled=sorted({block for load in step.loads for its in load.blocks for block in its}),
        )

    def on_zeroed(self, fact: Zeroed) -> list[Finding]:
        transit = fact.transit
        return self.broken(
            fact,
            f'a step zeroes {blocks(fact.blocks)}, loaded for request "{transit.name}"',
            expected="a load's blocks are left alone from its issue to their first read",
            actual="the zeroing may run after the data has arrived",
        )

    def on_left_behind(self, event: LeftBehind) -> list[Finding]:
        finding = Finding(
            self.name,
            [load.request for load in event.loads],
            "a recurrent state is copied to its running slot before its load has started",
            expected="the slot that the step goes on from holds the state that was loaded",
            actual=f"it holds what was there before, in {quoted(event.layers)}",
            details=["load this model asynchronously, or turn prefix caching off"],
            spoiled=[running for load in event.loads for _, _, running in load.moves],
        )
        return [finding]
