"""What is kept apart from the ring, and what gives way when there is too much of it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from infersan.records import InternalError, Record, Violation
from infersan.trace.log import Log

# Shares of the violations region. A flood from one rule stops at the first; the rest is room for
# other rules' first violations, and then for revisions of those already kept.
_FLOOD_SHARE = 0.3
_FIRST_SHARE = 0.5
_FIRST_OF_A_RULE = 4
_NEVER_SHORTENED = ("id", "run", "invariant", "severity", "action", "fix")


class Findings:
    """Not thread-safe. It remembers only what it kept, so its memory is bounded with its logs."""

    def __init__(
        self, violations: Log, notes: Log, mark: Callable[[], None], lose: Callable[[str], None]
    ) -> None:
        self._violations = violations
        self._notes = notes
        self._mark = mark
        self._lose = lose
        self._revisions: dict[str, int] = {}
        self._per_rule: Counter[tuple[str, str]] = Counter()
        self._noted: set[str] = set()

    def keep(self, record: Record) -> None:
        if isinstance(record, Violation):
            self._keep_violation(record)
            return
        timeless = (record.where, record.error) if isinstance(record, InternalError) else record
        key = repr(timeless)
        if key in self._noted:
            return
        if self._append(self._notes, record, 1.0):
            self._noted.add(key)
        else:
            self._lose("notes")

    def _keep_violation(self, violation: Violation) -> None:
        kept_revision = self._revisions.get(violation.id)
        if kept_revision is not None and kept_revision >= violation.revision:
            return
        new = kept_revision is None
        kind = violation.invariant, violation.severity  # hazards must not crowd out corruption
        early = new and self._per_rule[kind] < _FIRST_OF_A_RULE
        share = _FIRST_SHARE if early else _FLOOD_SHARE if new else 1.0
        if not self._append(self._violations, violation, share):
            self._lose("revisions" if violation.revision else "violations")
            return
        self._revisions[violation.id] = violation.revision
        self._per_rule[kind] += new
        if early:
            self._mark()

    def _append(self, log: Log, record: Record, share: float) -> bool:
        payload = encode(record, limit=None)
        shortened = False
        for limit in (4096, 1024, 256, 64):
            if len(payload) <= log.size // 16:
                break
            payload, whole = encode(record, limit), payload
            shortened |= payload != whole
        kept = log.append(payload, share)
        if kept and shortened:
            self._lose("details")
        return kept


def encode(record: Record, limit: int | None) -> bytes:
    fields = {
        name: _shorten(getattr(record, name), None if name in _NEVER_SHORTENED else limit)
        for name in record.__struct_fields__
    }
    return msgspec.msgpack.encode(type(record)(**fields))


def _shorten(value: Any, limit: int | None) -> Any:
    if isinstance(value, str):
        text = value if limit is None or len(value) <= limit else value[:limit] + "..."
        return text.encode(errors="backslashreplace").decode()  # lone surrogates
    if isinstance(value, list):
        return [_shorten(item, limit) for item in value[: limit and limit // 16]]
    return value
