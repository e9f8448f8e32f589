"""Settles each launched step with the ledger and the rules, in order and as soon as it can be."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from infersan.checker.rank import Rank
from infersan.checker.replica import Replica
from infersan.events import NewRequest, RankReport, StepHeader, WorkerSchedule
from infersan.ids import shorten
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.checker.slot_steps import Evidence
from infersan.trace.writer import BaseWriter


class _Sent(NamedTuple):
    request_id: str
    new_token_ids: list[int]
    finish_reason: object


class _Outputs(Struct):
    outputs: list[Any]


class Books:
    """The ledger gets a step only with its result, since its slots come from the device. The device
    runs steps in the same order, so the books are right though they are late."""

    def __init__(self, replica: Replica, rank: Rank, writer: BaseWriter) -> None:
        self.in_flight: deque[Launch] = deque()
        self._replica = replica
        self._rank = rank
        self._early: dict[int, RankReport] = {}  # by step: what the rank found while it ran
        self._writer = writer

    def launched(self, launch: Launch) -> None:
        self.in_flight.append(launch)
        counts = dict(zip(launch.requests, launch.counts, strict=True))
        starts = dict(zip(launch.requests, launch.starts, strict=True))
        new_requests = [NewRequest(name, starts.pop(name), (), None) for name in launch.admitted]
        names = {name: shorten(name) for name in launch.admitted}
        header = StepHeader(self._replica.identity, launch.step, names)
        leaving = [*launch.finished, *launch.preempted]
        rows = [*starts], [*starts.values()], ()
        self._rank.ordered(WorkerSchedule(header, *rows, new_requests, counts, {}, leaving))

    def ran(self, launch: Launch) -> None:
        if verdict := self._rank.take_verdict():
            self._early[launch.step] = verdict

    def settle(self, iteration: int) -> None:
        """The steps up to SGLang's `iteration`. Call only once SGLang has waited for that one."""
        in_flight = self.in_flight
        while in_flight and in_flight[0].iteration <= iteration and in_flight[0].is_ready():
            self._settle(in_flight[0])
            in_flight.popleft()

    def _settle(self, launch: Launch) -> None:
        replica, rank = self._replica, self._rank
        evidence = Evidence(launch, replica.ledger)
        header = replica.dispatch(evidence.schedule())
        verdict = self._early.pop(launch.step, None) or RankReport(rank.number)
        seen = [*evidence.addressing(), *evidence.unsaved(), *evidence.non_finite()]
        verdict.findings += rank.judge(seen, header)
        replica.sampled(header, launch.requests, evidence.sampled(), [verdict])
        sent = [*_sent(launch)]
        if replica.response.escaping:
            replica.response.count_escapes(
                {each.request_id: len(each.new_token_ids) for each in sent},
                [each.request_id for each in sent if each.finish_reason],
            )
        replica.delivered([_Outputs(sent)] if launch.outputs else [])
        self._count(launch)

    def _count(self, launch: Launch) -> None:
        writer, rows, rules = self._writer, len(launch.counts), self._replica.rules.names
        checked = {"device.slots": launch.inputs, "device.finite": launch.finite}
        for rule, parcel in (checked | {"step.inputs": launch.outputs}).items():
            if parcel and rule in rules:
                writer.counts[writer.counter(f"checks/{rule}")] += rows


def _sent(launch: Launch) -> Iterator[_Sent]:
    for stay, before in zip(launch.stays, launch.sent_before or (), strict=False):
        request = stay.request
        yield _Sent(request.rid, [*request.output_ids[before:]], request.finished_reason)
