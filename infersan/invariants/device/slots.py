from collections.abc import Callable, Iterator
from typing import NamedTuple

from infersan.events import BlockId, Finding
from infersan.events.device import Addressing, Row, Unsaved, Write
from infersan.invariants.device.findings import MOST_DETAILS, if_news, row_of
from infersan.invariants.rule import Rule, Runbook, blocks, quoted

_STEPS_BETWEEN_HAZARDS = 10_000


class _Fault(NamedTuple):
    row: Row | None  # None for padding
    what: str
    expected: str
    actual: str
    overwrites: BlockId | None = None


class DeviceSlots(Rule):
    name = "device.slots"
    holds_when = (
        "Real tokens write their owner's slots, padding writes nowhere, and lengths are in range"
    )
    order = 220
    sees_effects = misdirects_writes = True
    runbook = Runbook(
        means="On the device, a token had the wrong position or cache slot, or padding had a "
        "live one. A write into another block spoils the requests that hold it. Padding "
        "that writes the null block, or has a length out of range, is only a `hazard`. On "
        "SGLang it may also be a recurrent state that was not saved where the prefix cache "
        "will look for it.",
        now="After a corruption that was not contained, run `infersan control mode contain`: "
        "the overwritten block may be in the prefix cache.",
        cause="The violation names the rank and what was wrong. If `step.inputs` is silent, the "
        "host's values were right: suspect the kernels that prepare inputs, a padded "
        "batch, or the dummy batch of an idle data-parallel rank.",
    )

    def __init__(self, count: Callable[[int], None]) -> None:
        super().__init__(count)
        self._quiet_until = 0

    def on_unsaved(self, seen: Unsaved) -> list[Finding]:
        rows = [seen.look.rows[index] for index in seen.rows]
        names = quoted(row.name for row in rows)
        finding = Finding(
            self.name,
            [row.request for row in rows],
            f"on the device, the recurrent state of request {names} missed its checkpoint's slot",
            expected=f"a copy of the state after {rows[0].start + rows[0].count} tokens",
            actual="other data, which the prefix cache will offer as that state",
        )
        return if_news(finding, seen.look)

    def on_addressing(self, seen: Addressing) -> list[Finding]:
        faults = [*_extents(seen), *filter(None, (_misdirected(seen, w) for w in seen.writes))]
        harmful = [fault for fault in faults if fault.row or fault.overwrites is not None]
        look = seen.look
        if not harmful:
            if not faults or look.step < self._quiet_until:
                return []
            # Padding belongs to no request, so nothing else keeps this from coming on every step.
            self._quiet_until = look.step + _STEPS_BETWEEN_HAZARDS
        first, *others = harmful or faults
        spoiled = sorted({f.overwrites for f in harmful if f.overwrites is not None})
        details = [f"{_whose(f)}: expected {f.expected}, got {f.actual}" for f in others]
        rows = [fault.row for fault in harmful if fault.row] if harmful else look.rows
        finding = Finding(
            self.name,
            list(dict.fromkeys(row.request for row in rows)),
            f"on the device, {_whose(first)} has the wrong {first.what}",
            expected=first.expected,
            actual=first.actual,
            details=[f"the step overwrites {blocks(spoiled)}"] * bool(spoiled)
            + details[:MOST_DETAILS],
            severity="corruption" if harmful else "hazard",
            spoiled=spoiled,
        )
        return if_news(finding, look)


def _whose(fault: _Fault) -> str:
    return f'request "{fault.row.name}"' if fault.row else "padding"


def _between(noun: str, least: int, most: int) -> str:
    return f"{noun} {most}" if least == most else f"a {noun} from {least} to {most}"


def _extents(seen: Addressing) -> Iterator[_Fault]:
    rows = seen.look.rows
    for token, (wanted, found) in seen.positions.items():
        row = row_of(seen.look, token)
        least, most = (row.start - row.slack, row.start) if token == row.offset else (wanted,) * 2
        yield _Fault(row, "position", _between("position", least, most), f"position {found}")
    for index, length in seen.lengths.items():
        if index < len(rows):
            row = rows[index]
            end = row.start + row.count
            yield _Fault(
                row, "length", _between("length", end - row.slack, end), f"length {length}"
            )
        else:
            expected = _between("length", 0, seen.longest)
            yield _Fault(None, "length", expected, f"length {length} in row {index}")
    for index, end in seen.ends.items():
        # One row's end is the next one's beginning.
        expected = f"a row that ends at token {rows[index].offset + rows[index].count}"
        for row in rows[index : index + 2]:
            yield _Fault(row, "share of the batch", expected, f"token {end}")


def _misdirected(seen: Addressing, write: Write) -> _Fault | None:
    size = write.block_size
    block, offset = divmod(write.slot, size)
    actual = f"offset {offset} of block {block}" if write.slot >= 0 else "no slot"
    overwrites = block if write.slot >= 0 and block != seen.null_block else None
    if write.kind == "state":
        expected = f"the null block in group {write.group} for row {write.token} of the batch"
        return _Fault(None, "recurrent state slot", expected, f"block {block}", overwrites)
    if write.position is None:
        expected = f"no slot in group {write.group} for token {write.token} of the batch"
        if write.kind == "draft":  # that spoils drafts, which are verified
            return _Fault(None, "slot in the drafter's cache", expected, actual)
        return _Fault(None, "cache slot", expected, actual, overwrites)
    row = row_of(seen.look, write.token)
    table = row.tables[write.group]
    entry, wanted = divmod(write.position, size)
    if entry >= len(table):  # the schedule gave it no block, which the `kv` rules report
        return None
    if (block, offset) == (table[entry], wanted):
        return None
    if block in table[(row.start - row.slack) // size :]:
        overwrites = None
    expected = (
        f"offset {wanted} of block {table[entry]} in group {write.group} "
        f"for position {write.position}"
    )
    return _Fault(row, "cache slot", expected, actual, overwrites)
