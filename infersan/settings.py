"""The environment, read once into a frozen object.

Imported even when infersan is off, so it needs only the standard library and the catalog.
"""

import difflib
import enum
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from infersan import catalog

VARIABLES = (
    "INFERSAN_ALERT_FORMAT",
    "INFERSAN_ALERT_URL",
    "INFERSAN_AUDIT",
    "INFERSAN_DEEP",
    "INFERSAN_DIR",
    "INFERSAN_FIXES",
    "INFERSAN_MAX_DISK",
    "INFERSAN_REFERENCE",
    "INFERSAN_RUN",
    "INFERSAN_RUNBOOK_URL",
    "INFERSAN_SKIP",
    "INFERSAN_STALL_SECONDS",
    "INFERSAN_WAIT_SECONDS",
)
ALERT_FORMATS = ("json", "alertmanager", "slack")


class Mode(enum.Enum):
    OFF = "off"
    REPORT = "report"
    CONTAIN = "contain"
    STRICT = "strict"


class SettingsError(ValueError):
    """A variable has a wrong value. The message lists the right ones."""


@dataclass(frozen=True)
class Settings:
    mode: Mode
    directory: Path
    fixes: tuple[str, ...] = ()
    fixes_auto: bool = False
    skip: frozenset[str] = frozenset()
    deep: float = 0.0
    stall_seconds: float = 120.0
    alert_url: str | None = field(default=None, repr=False)  # may hold a password or a token
    max_bytes: int = 1 << 30
    warnings: tuple[str, ...] = ()
    alert_format: str | None = None  # None: the URL tells it
    runbook_url: str | None = None
    wait_seconds: float = 2.0
    audit: float = 0.005
    reference: str = "auto"  # or "off", or a checkpoint's folder


_NO = ("", "0", "off", "false", "no", "n", "none", "disable", "disabled")
_YES = ("1", "on", "true", "yes", "y", "enable", "enabled")
MODES = {
    **dict.fromkeys(_NO, Mode.OFF),
    **dict.fromkeys(_YES, Mode.REPORT),
    **{mode.value: mode for mode in Mode},
}
_SHARES = {"": 1, "%": 0.01}
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NUMBER = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z%]*)")
_DEFAULT = ("", "default", "auto")
_OFF, _ON = [word for word in _NO if word not in _DEFAULT], _YES[1:]
_NO_LIMIT = [*_OFF[1:], "never", "unlimited", "inf", "infinite", "infinity"]
NEVER = 1e9  # the seconds that stand for no limit


class _Scale(NamedTuple):
    units: Mapping[str, float]
    least: float
    most: float
    words: Mapping[str, float | None]  # None for the default
    right: str


_DEEP = _Scale(
    _SHARES,
    0,
    1,
    {**dict.fromkeys([*_OFF, "never"], 0), **dict.fromkeys([*_ON, "all", "always", "full"], 1)},
    "a share from 0 to 1, such as 0.05 or 5%, or on or off",
)
_AUDIT = _Scale(
    _SHARES,
    0,
    1,
    {**dict.fromkeys([*_OFF, "never"], 0), **dict.fromkeys(_ON)},
    "a share from 0 to 1, such as 0.005 or 0.5%, or off",
)
_STALL = _Scale(
    _SECONDS,
    0.001,
    NEVER,
    {**dict.fromkeys(_NO_LIMIT, NEVER), **dict.fromkeys(_ON)},
    "a time above 0, such as 30s or 2m, or off",
)
_WAIT = _Scale(_SECONDS, 0.001, 600, {}, "a time from 1ms to 10m, such as 200ms or 2s")
# Not `off`, which could as well mean no trace as no limit.
_DISK = _Scale(
    _BYTES,
    1e6,
    1e18,
    dict.fromkeys(("unlimited", "inf", "infinite", "infinity"), 1e18),
    "a size from 1MB up, such as 500MB or 2g, or unlimited",
)


def read(environ: Mapping[str, str] = os.environ) -> Settings:
    """Raises SettingsError for a wrong value. When infersan is off, only INFERSAN is looked at."""
    word = _value(environ, "INFERSAN")
    mode = MODES.get(word.lower())
    if mode is None:
        raise _wrong("INFERSAN", word, "0 or off, 1 or report, contain, or strict", MODES)
    if mode is Mode.OFF:
        idle = "INFERSAN_FIXES is set but INFERSAN is off, so no fix is applied; set INFERSAN=1"
        asked = _words(environ, "INFERSAN_FIXES")
        return Settings(mode, directory(environ), warnings=(idle,) if asked else ())

    fixes, fixes_auto = _fixes(environ)
    deep = _number(environ, "INFERSAN_DEEP", _DEEP)
    audit = _number(environ, "INFERSAN_AUDIT", _AUDIT)
    stall_seconds = _number(environ, "INFERSAN_STALL_SECONDS", _STALL)
    max_bytes = _number(environ, "INFERSAN_MAX_DISK", _DISK)
    return Settings(
        mode=mode,
        directory=directory(environ),
        fixes=fixes,
        fixes_auto=fixes_auto,
        skip=_skip(environ),
        deep=deep or Settings.deep,
        audit=Settings.audit if audit is None else audit,
        reference=_reference(environ),
        stall_seconds=stall_seconds or Settings.stall_seconds,
        wait_seconds=_number(environ, "INFERSAN_WAIT_SECONDS", _WAIT) or Settings.wait_seconds,
        alert_url=alert_url(environ),
        alert_format=alert_format(environ),
        runbook_url=runbook_url(environ),
        max_bytes=int(max_bytes or Settings.max_bytes),
        warnings=tuple(
            f"{name} is not a setting of infersan; did you mean {_nearest_variable(name)}?"
            for name in sorted(environ)
            if name.upper().startswith("INFERSAN_") and name not in VARIABLES
        ),
    )


def directory(environ: Mapping[str, str] = os.environ) -> Path:
    """Where runs are kept, as an absolute path, whether infersan is on or off."""
    path = _value(environ, "INFERSAN_DIR")
    if not path:
        state = environ.get("XDG_STATE_HOME", "")
        # The XDG specification says to ignore a relative path.
        path = os.path.join(state if os.path.isabs(state) else "~/.local/state", "infersan")
    if path.partition("/")[0] == "~" and environ.get("HOME"):
        path = environ["HOME"] + path[1:]
    return Path(os.path.abspath(os.path.expanduser(path)))


def _reference(environ: Mapping[str, str]) -> str:
    """Whether a folder is there is for the engine core's host to say."""
    value = _value(environ, "INFERSAN_REFERENCE")
    if value.lower() in (*_DEFAULT, *_YES):
        return "auto"
    return "off" if value.lower() in _OFF else os.path.abspath(os.path.expanduser(value))


def _value(environ: Mapping[str, str], name: str) -> str:
    # Env files hand over quotes, padding and carriage returns verbatim.
    return environ.get(name, "").strip().strip("\"'").strip()


def _words(environ: Mapping[str, str], name: str) -> list[str]:
    words = re.split(r"[\s,;\"'\[\]]+", _value(environ, name).lower())
    return [word for word in words if word not in _NO]


def _wrong(name: str, value: str, right: str, choices: Iterable[str] = ()) -> SettingsError:
    near = difflib.get_close_matches(value.lower(), list(choices), n=1)
    hint = f" (did you mean {near[0]}?)" if near else ""
    return SettingsError(f"{name}: {value!r} is not valid{hint}. Use {right}.")


def _nearest_variable(name: str) -> str:
    # The shared prefix would make every name look alike.
    choices = {known.removeprefix("INFERSAN_"): known for known in VARIABLES}
    choices["MODE"] = choices["ENABLED"] = "INFERSAN"
    del choices["RUN"]
    suffix = name.upper().removeprefix("INFERSAN_")
    return choices[difflib.get_close_matches(suffix, list(choices), n=1, cutoff=0)[0]]


def _fixes(environ: Mapping[str, str]) -> tuple[tuple[str, ...], bool]:
    words = [word.replace("_", "-") for word in _words(environ, "INFERSAN_FIXES")]
    names: list[str] = []
    for word in words:
        if word != "auto" and word not in catalog.FIXES:
            right = f"auto, or any of {', '.join(catalog.FIXES)}, separated by commas"
            raise _wrong("INFERSAN_FIXES", word, right, catalog.FIXES)
        names += catalog.FIXES if word == "auto" else [word]
    return tuple(dict.fromkeys(names)), "auto" in words


def _skip(environ: Mapping[str, str]) -> frozenset[str]:
    rules = [*catalog.RULES, *catalog.UNLOADED_RULES]
    skipped: set[str] = set()
    for word in _words(environ, "INFERSAN_SKIP"):
        name = re.sub("[_-]", ".", word).rstrip(".*")
        matches = [rule for rule in rules if name in (rule, rule.partition(".")[0])]
        if not matches:
            families = dict.fromkeys(rule.partition(".")[0] for rule in rules)
            right = f"rules ({', '.join(rules)}) or families ({', '.join(families)})"
            raise _wrong("INFERSAN_SKIP", word, right, [*rules, *families])
        skipped.update(matches)
    return frozenset(skipped)


def _number(environ: Mapping[str, str], name: str, scale: _Scale) -> float | None:
    """None for the default."""
    text = _value(environ, name)
    word = text.lower()
    if word in _DEFAULT:
        return None
    if word in scale.words:
        return scale.words[word]
    number = duration(word) if scale.units is _SECONDS else _amount(word, scale.units)
    if number is not None and scale.least <= number <= scale.most:
        return number
    raise _wrong(name, text, scale.right, scale.words)


def _amount(text: str, units: Mapping[str, float]) -> float | None:
    match = _NUMBER.fullmatch(text)
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def duration(text: str) -> float | None:
    """Seconds in `45`, `2 min` or `1h30m`. None if it is no such thing."""
    if (whole := _amount(text, _SECONDS)) is not None:
        return whole
    parts = re.split(r"(?<=[a-z])\s*(?=\d)", text)
    amounts = [_amount(part, _SECONDS) for part in parts if part[-1:].isalpha()]
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if len(known) == len(parts) else None


def alert_url(
    environ: Mapping[str, str] = os.environ, name: str = "INFERSAN_ALERT_URL"
) -> str | None:
    """This and the next two are read whether infersan is on or off."""
    return _url(environ, name)


def alert_format(
    environ: Mapping[str, str] = os.environ, name: str = "INFERSAN_ALERT_FORMAT"
) -> str | None:
    word = _value(environ, name).lower()
    if word in ("", "auto"):
        return None
    if word in ALERT_FORMATS:
        return word
    right = "json, alertmanager or slack"
    if not re.fullmatch(r"[\w -]{1,16}", word):  # the URL, perhaps, in the wrong place
        raise SettingsError(f"{name} is not valid. Use {right}.")
    raise _wrong(name, word, right, ALERT_FORMATS)


def runbook_url(environ: Mapping[str, str] = os.environ) -> str | None:
    url = _url(environ, "INFERSAN_RUNBOOK_URL")
    if url and "@" in urlsplit(url).netloc:
        raise SettingsError("INFERSAN_RUNBOOK_URL is shown in alerts, so it may hold no password.")
    return url and url.partition("#")[0]


def _url(environ: Mapping[str, str], name: str) -> str | None:
    url = _value(environ, name)
    if url.lower() in _NO:
        return None
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # its text quotes the URL, so it must not be chained to our error
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise SettingsError(
            f"{name} is not valid (not shown, as it may hold a secret). "
            "Use http://HOST[:PORT]/PATH or https://HOST[:PORT]/PATH."
        )
    return url
