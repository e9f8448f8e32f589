"""How a rule declares itself, and the wording that findings share."""

from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Literal, NamedTuple, get_type_hints

from infersan.events import Finding

Routine = Literal["row", "table change", "request served"]
_MOST_NAMED = 4


class Runbook(NamedTuple):
    """One paragraph each, which may hold `code`. Alerts carry it, so it must stand alone."""

    means: str
    now: str
    cause: str
    fix: str = ""  # what the operator can change; the fixes that cure the rule add themselves


class Rule:
    """A subclass in `invariants/FAMILY/NAME.py`, or named by an entry point in the group
    `infersan.rules`, is a rule.

    Each of its methods `on_*` takes one event or fact, of the type that it is annotated with, and
    returns a list of findings. One instance serves one scheduler or one worker. It calls `count`
    with the number of checks that it made, so that silence can be told from absence.
    """

    name: ClassVar[str]  # FAMILY.NAME
    holds_when: ClassVar[str]
    runbook: ClassVar[Runbook]
    # Rules are listed in this order, and judge an event in it. The first to fire names the fault.
    order: ClassVar[int] = 1000
    # The ledger makes this rule's routine comparison itself, once for each of these, and hands
    # over a fact only when it fails. A plain decode step thus calls no rule.
    routine: ClassVar[Routine | None] = None
    # Who is affected beyond the requests that its findings name.
    reach: ClassVar[Literal["named", "a sample", "all"]] = "named"

    # What containment needs to know.
    sees_effects: ClassVar[bool] = False  # another rule may name the same fault by its cause
    mends_pool: ClassVar[bool] = False  # the block pool's reference counts may be wrong
    misdirects_writes: ClassVar[bool] = False  # its requests' data is in the blocks that it spoils
    zeroes_blocks: ClassVar[bool] = False  # what its requests touched harms a block's next user
    graphs_off: ClassVar[Literal["", "for the retry", "until restart"]] = ""

    handlers: ClassVar[Mapping[type, str]] = {}  # derived: the method for each type that it needs

    def __init_subclass__(cls) -> None:
        handlers = {}
        for method in (name for name in dir(cls) if name.startswith("on_")):
            hints = get_type_hints(getattr(cls, method))
            kinds = [kind for parameter, kind in hints.items() if parameter != "return"]
            if len(kinds) != 1 or not isinstance(kinds[0], type) or kinds[0] in handlers:
                raise TypeError(
                    f"{cls.__name__}.{method} must take one event, "
                    "annotated with a class that no other method takes"
                )
            handlers[kinds[0]] = method
        cls.handlers = handlers

    def __init__(self, count: Callable[[int], None]) -> None:
        self.count = count

    def check(self, event: object) -> list[Finding]:
        """Raises KeyError for an event that the rule does not take."""
        findings: list[Finding] = getattr(self, self.handlers[type(event)])(event)
        return findings


def quoted(names: Iterable[str]) -> str:
    """`"a", "b" and 3 more`."""
    return _few([f'"{name}"' for name in dict.fromkeys(names)])


def span(noun: str, start: int, end: int) -> str:
    """`position 4` or `positions 4-7`, for a half-open range."""
    return f"{noun} {start}" if end - start <= 1 else f"{noun}s {start}-{end - 1}"


def blocks(ids: Iterable[int]) -> str:
    """`block 5` or `blocks 5, 6`."""
    unique = [str(block) for block in dict.fromkeys(ids)]
    return ("block " if len(unique) == 1 else "blocks ") + _few(unique)


def ranks(numbers: Iterable[int]) -> str:
    """`rank 1` or `ranks 0, 2`."""
    unique = [str(rank) for rank in sorted(set(numbers))]
    return ("rank " if len(unique) == 1 else "ranks ") + _few(unique)


def _few(items: list[str]) -> str:
    rest = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
