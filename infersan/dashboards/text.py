"""A violation, for people and for programs."""

from datetime import datetime, timedelta, timezone
from typing import Any

import msgspec

from infersan.records import Violation

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MAX_LINE = 500
_MAX_DETAILS = 12
_MAX_NAMES = 8
_MAX_NAME = 100


def printable(text: str, limit: int = _MAX_LINE) -> str:
    """One bounded line with no control characters. Request ids are whatever a client sent."""
    if len(text) <= limit and text.isprintable():
        return text
    shown = "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode()
        for char in text[: limit + 1]
    )
    return shown if len(shown) <= limit else shown[:limit] + "..."


def timestamp(nanoseconds: int, precision: str = "seconds") -> str | None:
    """RFC 3339, in UTC."""
    if not 0 < nanoseconds < 1 << 63:
        return None
    moment = _EPOCH + timedelta(microseconds=nanoseconds // 1000)
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(violation: Violation) -> str:
    """Reads like a compiler's error: a headline, then the evidence and what was done."""
    findings, outcome = evidence(violation)
    rule, message = printable(violation.invariant), headline(violation)
    return "\n  ".join([f"{rule}: {message}  ({place(violation)})", *findings, *outcome])


def headline(violation: Violation) -> str:
    return printable(_with_brief_names(violation.message, violation))


def _with_brief_names(text: str, violation: Violation) -> str:
    """Or a few long ids would fill a line before it has said what is wrong."""
    for name in violation.requests[:_MAX_NAMES]:
        text = text.replace(f'"{name}"', f'"{printable(name, _MAX_NAME)}"')
    return text


def evidence(violation: Violation) -> tuple[list[str], list[str]]:
    """The lines under the headline: what was found, and what was and can be done."""
    lines = violation.details[:_MAX_DETAILS]
    if len(violation.details) > _MAX_DETAILS:
        lines.append(f"and {counted(len(violation.details) - _MAX_DETAILS, 'more line')}")
    shown = headline(violation)
    names = [f'"{printable(name, _MAX_NAME)}"' for name in violation.requests]
    if violation.request_count > len(names) or any(name not in shown for name in names):
        lines.append(f"requests: {_some(names, violation.request_count)}")
    if exposed := [f'"{printable(name, _MAX_NAME)}"' for name in violation.exposed]:
        lines.append(f"exposed:  the data of {_some(exposed, len(exposed))}")
    if violation.expected:
        lines.append(f"expected: {violation.expected}")
    if violation.actual:
        lines.append(f"actual:   {violation.actual}")
    outcome = [f"action: {_action(violation)}"]
    if violation.fix:
        outcome.append(f"known defect: set INFERSAN_FIXES={violation.fix}")
    return [printable(_with_brief_names(line, violation)) for line in lines], list(
        map(printable, outcome)
    )


def as_json(violation: Violation) -> dict[str, Any]:
    """Every field, by name. Text is left as it is: escaping it is the JSON encoder's job."""
    fields = msgspec.structs.asdict(violation)
    del fields["counting"]
    counts = {
        "tokens_escaped": violation.escaped,
        "tokens_escaped_so_far": violation.tokens_escaped,
        "victims": violation.request_count,
    }
    return fields | counts


def conclusion(violation: Violation) -> str:
    """For a violation that was told before its suspect tokens were counted."""
    name = printable(f"{violation.invariant} violation {violation.id}")
    return f"final count for the {name}: {_escapes(violation)}"


def _some(names: list[str], total: int) -> str:
    more = total - min(len(names), _MAX_NAMES)
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def place(violation: Violation) -> str:
    ranks = [str(rank) for rank in violation.ranks]
    if violation.invariant == "output.text":  # it belongs to no step
        return "front end"
    culprit = f"rank{'s' * (len(ranks) > 1)} {_some(ranks, len(ranks))}" if ranks else "engine core"
    engine = f"engine {violation.engine}, " if violation.engine else ""
    return f"step {violation.step}, {engine}{culprit}"


def _action(violation: Violation) -> str:
    action = _with_brief_names(violation.action_detail or violation.action, violation)
    action = printable(action, _MAX_LINE - 100)
    # A zero that goes with no action may be from a release that did not mark unfinished counts.
    if violation.action == "reported" and violation.escaped == 0:
        return action
    return f"{action}; {_escapes(violation)}"


def _escapes(violation: Violation) -> str:
    number = violation.tokens_escaped
    sent = f"{counted(number, 'suspect token')} {'was' if number == 1 else 'were'} sent"
    if violation.escaped is None:
        return f"at least {sent}" if number else "how many suspect tokens leave is not known yet"
    return sent if number else "no suspect token was sent"
