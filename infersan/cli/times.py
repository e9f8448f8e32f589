"""Moments, as people type them."""

import re
import time
from datetime import date, datetime, timedelta

from infersan import settings
from infersan.errors import UsageError

_DAYS_BACK = {"today": 0, "yesterday": 1}
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?=:|\s*[ap]m)(?P<rest>(:\d\d){1,2}(\.\d+)?)?\s*(?P<half>[ap]m)?"
    r"\s*(?P<zone>z|utc|[+-]\d\d:?\d\d)?"
)
_EARLIEST = 1e9  # a smaller number is more likely a duration that lacks its unit


def moment(flag: str, text: str, *, is_end: bool = False, after: int = 0) -> int:
    """Nanoseconds since the epoch. With `is_end`, a day stands for its last moment.

    A time of day is the first one past `after`; or else today's, or for a start the last one.
    """
    word = text.strip().strip("\"'").lower()
    try:
        clock = _CLOCK.fullmatch(word)
        seconds = _time_of_day(clock, is_end, after / 1e9) if clock else _seconds(word, is_end)
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{flag}: {text!r} is not valid. Use a time such as 14:02, a time ago such as 10m, "
            "a date such as 2026-01-31 or 2026-01-31T14:00Z, or the output of `date +%s`."
        ) from None
    return int(seconds * 1e9)


def _time_of_day(clock: re.Match[str], is_end: bool, after: float) -> float:
    hour, now = int(clock["hour"]), time.time()
    if clock["half"] and hour <= 12:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    days = (date.fromtimestamp(after or now) + timedelta(n) for n in range(-2, 3))
    hours = f"{hour:02}{clock['rest'] or ':00'}{clock['zone'] or ''}"
    times = [_seconds(f"{day} {hours}", is_end) for day in days]
    if after:
        return min(each for each in times if each >= after)
    return times[2] if is_end else max(each for each in times if each <= now)


def _seconds(word: str, is_end: bool) -> float:
    if word == "now":
        return time.time()
    if re.fullmatch(r"@?\d{10,19}(\.\d*)?", word):
        number = float(word.lstrip("@"))
        while number >= 100 * _EARLIEST:  # in milliseconds, microseconds or nanoseconds
            number /= 1000
        return number
    ago = word.removeprefix("now").removesuffix("ago").strip().removeprefix("-")
    if ago[-1:].isalpha() and (seconds := settings.duration(ago)) is not None:
        return time.time() - min(seconds, time.time())
    if word in _DAYS_BACK:
        word = str(date.today() - timedelta(_DAYS_BACK[word]))
    if is_end and re.fullmatch(r"\d{4}-\d\d-\d\d", word):
        word += " 23:59:59.999999"
    # Python 3.10 takes no Z, and wants a colon in the offset.
    word = re.sub(r"\s*(z|utc)$", "+00:00", word)
    word = re.sub(r"(:\d\d(?:\.\d+)?)\s*([+-]\d\d):?(\d\d)$", r"\1\2:\3", word)
    return datetime.fromisoformat(word.upper()).timestamp()
