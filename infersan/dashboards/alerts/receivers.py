"""The kinds of receiver, and how a URL tells which it is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from infersan.dashboards.alerts import alertmanager, notice, slack
from infersan.dashboards.alerts.notice import Notice


@dataclass(frozen=True)
class Format:
    name: str
    body: Callable[[Notice], Any]
    quiet_seconds: float  # for so long after an alert, repeats of its cause are only counted
    each_request: bool = False  # whether other requests make another cause
    spacing_seconds: float = 0.0
    resend_for_seconds: float = 0.0
    # Whether it can be given an alert's final count without telling a person again.
    takes_update: Callable[[Notice], bool] = field(default=lambda _: False, compare=False)


# A program may act on the requests that an alert names. A person wants to hear of a cause once.
JSON = Format("json", notice.plain, 30.0, each_request=True, takes_update=lambda _: True)
ALERTMANAGER = Format(
    "alertmanager",
    alertmanager.body,
    30.0,
    resend_for_seconds=alertmanager.RESEND_FOR_SECONDS,
    takes_update=alertmanager.is_firing,
)
SLACK = Format("slack", slack.body, 300.0, spacing_seconds=1.0)
FORMATS = {each.name: each for each in (JSON, ALERTMANAGER, SLACK)}


def choose(url: str, name: str | None = None) -> tuple[str, Format]:
    """Where to post, and in which format. `name` forces the format."""
    try:
        parts = urlsplit(url)
    except ValueError:  # its text quotes the URL; posting will fail without doing so
        return url, FORMATS[name or "json"]
    path = parts.path.rstrip("/")
    # Slack's workflows share the host, but take plain fields and no blocks.
    is_workflow = path.startswith(("/triggers/", "/workflows/"))
    if name:
        chosen = FORMATS[name]
    elif path.endswith(alertmanager.PATH):
        chosen = ALERTMANAGER
    else:
        chosen = SLACK if parts.hostname in slack.HOSTS and not is_workflow else JSON
    if chosen is JSON and parts.hostname in slack.HOSTS:  # each post there is a message
        chosen = replace(JSON, takes_update=SLACK.takes_update)
    if chosen is ALERTMANAGER and (not path or path.endswith(alertmanager.PATH)):
        url = parts._replace(path=path or alertmanager.PATH).geturl()
    return url, chosen
