"""Engine options that change what a rule reads. Each engine has a table of them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from infersan.instrument.recorder import Recorder


class Option(NamedTuple):
    """`off` rules neither fire nor count. `blind` ones go on, without what `reason` names."""

    name: str
    reason: str
    off: Sequence[str] = ()
    blind: Sequence[str] = ()
    # Given the option's value, if that is set, and the whole configuration.
    when: Callable[[Any, Any], object] = lambda *_: True

    def describe_off(self) -> str:
        return f"off under {self.name.rpartition('.')[2]}: {self.reason}"

    def describe_blind(self) -> str:
        return f"{self.reason}, under {self.name.rpartition('.')[2]}"


def above_one(size: int, _: Any) -> bool:
    return size > 1


def lookup(value: Any, path: str) -> Any:
    for part in path.split("."):
        value = getattr(value, part, None)
    return value


def in_force(table: Iterable[Option], config: Any, read: Callable[[str], Any]) -> list[Option]:
    """`read` gives None for an option that this release does not have."""
    return [each for each in table if (value := read(each.name)) and each.when(value, config)]


def report(recorder: Recorder, options: Sequence[Option], idle: Collection[str]) -> list[str]:
    """Returns the rules to switch off. Those that are `idle` have nothing to check on this server
    anyway, and get no gap."""
    off = list(dict.fromkeys(rule for option in options for rule in option.off))
    silent = {*idle, *recorder.settings.skip}
    for option in options:
        stopped = [rule for rule in option.off if rule not in silent]
        recorder.not_covered(stopped, option.describe_off())
        blind = [rule for rule in option.blind if rule not in silent and rule not in off]
        recorder.not_covered(blind, option.describe_blind())
    return off
