from collections.abc import Iterator, Sequence
from typing import NamedTuple

from infersan.events import Finding
from infersan.events.device import Entry, Foreign, Look, Row
from infersan.invariants.device.findings import MOST_DETAILS, if_news, row_of
from infersan.invariants.rule import Rule, Runbook, quoted


class _Fault(NamedTuple):
    row: Row
    what: str
    expected: str
    actual: str
    owners: Sequence[str] = ()  # of what it read


class DeviceInputs(Rule):
    name = "device.inputs"
    holds_when = (
        "The tokens, block tables, lengths and hidden states that the kernels get are each "
        "request's own"
    )
    order = 225
    sees_effects = True
    runbook = Runbook(
        means="On the device, a request was fed a token that is not its own, attention read it "
        "through the wrong block table or length, or its logits came from another token. It "
        "may have read another customer's data.",
        now="Unless it was contained, run `infersan control mode contain`: what the request "
        "computed from then on may be in the prefix cache.",
        cause="The violation names the rank and what was wrong. If `step.inputs` is silent, the "
        "host's values were right: suspect the kernels that prepare inputs, the attention "
        "backend's metadata, or a copy that raced with them.",
    )

    def on_foreign(self, seen: Foreign) -> list[Finding]:
        faults = [*_faults(seen)]
        if not faults:
            return []
        first, *others = faults
        finding = Finding(
            self.name,
            list(dict.fromkeys(fault.row.request for fault in faults)),
            f'on the device, request "{first.row.name}" has the wrong {first.what}',
            first.expected,
            first.actual,
            [
                f'request "{fault.row.name}": expected {fault.expected}, got {fault.actual}'
                for fault in others[:MOST_DETAILS]
            ],
            exposed=[name for fault in faults for name in fault.owners if name != fault.row.name],
        )
        return if_news(finding, seen.look)


def _faults(seen: Foreign) -> Iterator[_Fault]:
    look = seen.look
    for token, position in seen.tokens.items():
        expected = f"its own token at position {position}"
        yield _Fault(row_of(look, token), "input token", expected, "another")
    yield from filter(None, (_misread(look, entry) for entry in seen.entries))
    for index, other in seen.tables.items():
        owners = [look.rows[other].name] if other >= 0 else []
        actual = f"that of request {quoted(owners)}" if owners else "one of no request in the step"
        yield _Fault(look.rows[index], "block table", "its own table", actual, owners)
    for index, length in seen.lengths.items():
        row = look.rows[index]
        expected = f"attention over {'up to ' * bool(row.slack)}{row.start + row.count} tokens"
        yield _Fault(row, "length", expected, f"{length} tokens")
    for index, token in seen.sources.items():
        last = look.rows[-1]
        whose, owners = "padding", []
        if 0 <= token < last.offset + last.count:
            owner = row_of(look, token)
            whose = f'token {token - owner.offset} of the row of request "{owner.name}"'
            owners = [owner.name]
        expected = "those of its last token"
        yield _Fault(look.rows[index], "logits", expected, f"those of {whose}", owners)


def _misread(look: Look, seen: Entry) -> _Fault | None:
    row = look.rows[seen.row]
    table, (entry, piece) = row.tables[seen.group], divmod(seen.entry, seen.split)
    # Where the schedule gave it no block, the `kv` rules say so.
    if entry >= len(table) or seen.found == table[entry] * seen.split + piece:
        return None
    actual = f"block {(block := seen.found // seen.split)}"
    if holders := [r.name for r in look.rows if block and block in r.tables[seen.group]]:
        actual += f", which request {quoted(holders)} holds"
    expected = f"block {table[entry]} at entry {entry} of group {seen.group}"
    return _Fault(row, "block table", expected, actual, holders)
