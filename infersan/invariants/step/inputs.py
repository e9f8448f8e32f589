from array import array
from collections.abc import Callable, Iterator
from operator import add
from typing import NamedTuple

import numpy as np

from infersan.events import BlockId, Finding, Prepared, RequestId, Slot, Tokens, WorkerSchedule
from infersan.events.adapters import Routing
from infersan.events.drafters import Drafting
from infersan.invariants.rule import Rule, Runbook, blocks, quoted
from infersan.invariants.shadow.facts import Altered, Misplaced, Rewritten
from infersan.invariants.shadow.worker_state import ScheduledRequest, WorkerState
from infersan.invariants.step import delivery

_MOST_DETAILS = 6


class _Mismatch(NamedTuple):
    what: str
    expected: str
    actual: str
    taints: bool = True


class StepInputs(Rule):
    """In a worker: rows and lengths on every step; tables and state whenever either side of the
    comparison has changed. In the scheduler: each row's tokens go to its own request."""

    name = "step.inputs"
    holds_when = "The worker's rows, lengths, block tables and sampling state match the schedule"
    order = 40
    misdirects_writes = True
    runbook = Runbook(
        means="A worker ran other rows, positions, blocks, adapters or sampling settings than "
        "were scheduled, or a client was sent a token that was sampled for another.",
        now="Run with `INFERSAN=contain`. If requests then fail, roll back the last change of "
        "vLLM or of its plugins.",
        cause="Expected and actual give the field. One named rank among several points at that "
        "worker. See which request left the batch just before, since its row may have "
        'been reused. "Adapter weights" means that the LoRA slots changed and the '
        "kernels' routing did not.",
        fix='If the field is "adapter weights", raise `--max-loras` until every adapter has a '
        "slot of its own. The V2 runner of vLLM 0.31 or later gives a draft model its own "
        "table.",
    )

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._plan = WorkerState()
        self._orders: WorkerSchedule | None = None
        self._rows: tuple[list[RequestId], list[int]] = (
            [],
            [],
        )  # of the last batch, with their slots
        self._occupants: dict[int, ScheduledRequest] = {}
        self._held: dict[int, Slot] = {}  # by slot, as the worker last showed it

    def on_orders(self, orders: WorkerSchedule) -> list[Finding]:
        self._orders = orders
        self._plan.follow(orders)
        return []

    def on_batch(self, batch: Prepared) -> list[Finding]:
        orders, plans = self._orders, self._plan.requests
        assert orders is not None
        self.count(len(batch.requests))
        plan, counts, changed = self._plan, orders.counts, [*batch.changed]
        self._follow_slots(batch)
        if plan.grown or batch.grown:
            grown, plan.grown = plan.grown, {}
            if grown != batch.grown:
                either = grown.keys() | batch.grown.keys()
                changed = [*changed, *(s for s in either if grown.get(s) != batch.grown.get(s))]
        if (
            plan.is_settled
            and not changed
            and (batch.requests, batch.slots) == self._rows
            and batch.requests == orders.running
            and batch.starts == orders.starts
            and batch.requests == [*counts]
            and batch.counts == [*counts.values()]
            and batch.lengths == [*map(add, batch.starts, batch.counts)]
        ):
            return []
        plan.is_settled = False
        for slot in changed:
            if (occupant := self._occupants.pop(slot, None)) and occupant.slot == slot:
                occupant.slot = -1
        starts = dict(zip(orders.running, orders.starts, strict=True))
        starts.update(
            (new_request.request, new_request.start) for new_request in orders.new_requests
        )
        if len(batch.requests) != len(counts) or counts.keys() != set(batch.requests):
            return [self._wrong_rows(orders, batch)]

        wrong: dict[RequestId, list[_Mismatch]] = {}
        spoiled: list[BlockId] = []
        for request, start, count, length, slot in zip(
            batch.requests, batch.starts, batch.counts, batch.lengths, batch.slots, strict=True
        ):
            planned = plans.get(request)  # not one from before a restart
            if planned is None or (
                planned.slot == slot
                and starts[request] == start
                and counts[request] == count
                and length == start + count
            ):
                continue
            trimmable = len(orders.drafts.get(request, ())) if batch.trims_drafts else 0
            held = self._held[slot]
            mismatches = [
                *_extent(starts[request], counts[request], trimmable, start, count, length),
                *_tables(planned, held, batch),
                *_state(planned, held),
            ]
            if mismatches:
                wrong[request] = mismatches
                spoiled += _stray_writes(planned, starts[request], held, batch, start, count)
            else:
                self._seat(planned, slot)
        self._rows, plan.is_settled = ([*batch.requests], batch.slots), not wrong
        return [self._describe(wrong, spoiled)] if wrong else []

    def _follow_slots(self, batch: Prepared) -> None:
        for slot, writes in batch.grown.items():
            for group, offset, written in writes if slot in self._held else ():
                self._held[slot].tables[group][offset:] = array("i", written)
        self._held.update(batch.changed)

    def on_routing(self, routing: Routing) -> list[Finding]:
        wrong: dict[RequestId, list[_Mismatch]] = {}
        for request, routes in routing.rows.items():
            planned = self._plan.requests.get(request)
            if planned is None:  # a row that was not scheduled has been named
                continue
            wanted = planned.state["adapter"]
            if route := next((route for route in routes if route.adapter != wanted), None):
                actual = _adapter(route.adapter)
                if route.slot >= 0:
                    actual = f"slot {route.slot}, which holds {actual}"
                wrong[request] = [_Mismatch("adapter weights", _adapter(wanted), actual)]
        return [self._describe(wrong, [])] if wrong else []

    def on_drafting(self, drafting: Drafting) -> list[Finding]:
        if drafting.given in drafting.own:
            return []
        harm = quoted(drafting.overwritten)
        finding = Finding(
            self.name,
            drafting.requests,
            f"the drafter runs request {self._names(drafting.requests)} "
            "with the block table of another cache group",
            expected=f"the table of group {drafting.own[0]}, which its layers belong to",
            actual=f"the table of group {drafting.given}",
            details=[f"its KV overwrites the cache of {harm}"] if harm else [],
            severity="corruption" if harm else "hazard",
            symptom="a drafter with another cache group's table",
            remedy="fail",  # every step does the same
        )
        return [finding]

    def on_rewritten(self, fact: Rewritten) -> list[Finding]:
        finding = Finding(
            self.name,
            [fact.sequence.request],
            f'request "{fact.sequence.name}" resumes with tokens that were not sampled for it',
            expected="its prompt and the tokens that it had when it was preempted",
            actual=f"{fact.sequence.known} tokens that differ",
            remedy="fail",  # the engine's own copy of the request is wrong
        )
        return [finding]

    def on_misplaced(self, fact: Misplaced) -> list[Finding]:
        return [] if fact.sequence.speculated else delivery.misplaced(self.name, fact)

    def on_altered(self, fact: Altered) -> list[Finding]:
        return [] if fact.had_drafts else delivery.misdelivered(self.name, fact)

    def _seat(self, planned: ScheduledRequest, slot: int) -> None:
        if (occupant := self._occupants.get(slot)) and occupant.slot == slot:
            occupant.slot = -1
        self._occupants[slot] = planned
        planned.slot = slot

    def _names(self, requests: list[RequestId]) -> str:
        plans = self._plan.requests
        return quoted(plans[request].name if request in plans else request for request in requests)

    def _wrong_rows(self, orders: WorkerSchedule, batch: Prepared) -> Finding:
        odd = sorted(
            request
            for request in {*orders.counts, *batch.requests}
            if batch.requests.count(request) != (request in orders.counts)
        )
        return Finding(
            self.name,
            list(dict.fromkeys([*odd, *orders.counts])),
            f"the worker's batch and the schedule disagree about request {self._names(odd)}",
            expected=f"one row for each of {len(orders.counts)} scheduled requests",
            actual=f"{len(batch.requests)} rows for {len(set(batch.requests))} requests",
        )

    def _describe(self, wrong: dict[RequestId, list[_Mismatch]], spoiled: list[BlockId]) -> Finding:
        (request, first), *others = [(r, m) for r, mismatches in wrong.items() for m in mismatches]
        details = [
            f"{self._names([r])} also has the wrong {m.what}: {m.actual}, not {m.expected}"
            for r, m in others[:_MOST_DETAILS]
        ]
        if spoiled:
            details.append(f"the step overwrites {blocks(spoiled)}")
        return Finding(
            self.name,
            list(wrong),
            f"request {self._names([request])} runs with the wrong {first.what}",
            first.expected,
            first.actual,
            details,
            symptom="the wrong allowed tokens" if first.what == "allowed tokens" else "",
            taints=any(m.taints for mismatches in wrong.values() for m in mismatches),
            spoiled=spoiled,
        )


def _adapter(number: object) -> str:
    return f"adapter {number}" if number else "no adapter"


def _extent(
    want_start: int, want_count: int, trimmable: int, start: int, count: int, length: int
) -> Iterator[_Mismatch]:
    if start != want_start:
        yield _Mismatch("first position", f"position {want_start}", f"position {start}")
    if not want_count - trimmable <= count <= want_count:
        yield _Mismatch("number of tokens", f"{want_count} tokens", f"{count} tokens")
    if length != start + count:
        yield _Mismatch("context length", f"{start + count} tokens", f"{length} tokens")


def _in_kernel_blocks(table: Tokens, split: int) -> Tokens:
    if split == 1:
        return table
    pieces = np.array(table, np.int32)[:, None] * split + np.arange(split, dtype=np.int32)
    return array("i", pieces.tobytes())


def _tables(planned: ScheduledRequest, held: Slot, batch: Prepared) -> Iterator[_Mismatch]:
    groups = zip(planned.tables, held.tables, batch.kernel_blocks, strict=False)
    for g, (table, found, (_, split)) in enumerate(groups):
        wanted = _in_kernel_blocks(table, split)
        if wanted.tobytes() == found.tobytes():
            continue
        shared = min(len(wanted), len(found))
        at = next((i for i in range(shared) if wanted[i] != found[i]), shared)
        expected, actual = (
            f"block {t[at] // split}" if at < len(t) else "no block" for t in (wanted, found)
        )
        yield _Mismatch("block table", f"{expected} at entry {at // split} of group {g}", actual)


def _state(planned: ScheduledRequest, held: Slot) -> Iterator[_Mismatch]:
    for key, found in held.state.items():
        if key in planned.state and (wanted := planned.state[key]) != found:
            if key in ("prompt", "allowed tokens"):  # the values derive from user content
                yield _Mismatch(key, f"its own {key}", "other data", taints=key == "prompt")
            else:
                yield _Mismatch(key, f"{key} {wanted}", f"{key} {found}", taints=key == "adapter")


def _stray_writes(
    planned: ScheduledRequest, due: int, held: Slot, batch: Prepared, start: int, count: int
) -> Iterator[BlockId]:
    """The blocks that the row really writes, other than those that it was free to."""
    for table, found, (size, split) in zip(
        planned.tables, held.tables, batch.kernel_blocks, strict=False
    ):
        own = set(table[due // (size * split) :])
        for kernel_block in found[max(0, start) // size : -(-(start + count) // size)]:
            if kernel_block // split not in own:
                yield kernel_block // split
