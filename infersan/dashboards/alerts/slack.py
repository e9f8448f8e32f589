"""The body of a message to a Slack incoming webhook.

Clients' text goes only into `plain_text` objects, in which Slack finds no mention, link or style.
"""

import re
from typing import Any
from urllib.parse import quote

from infersan.dashboards.alerts.notice import Notice
from infersan.dashboards.text import evidence, headline

HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
_MAX_HEADER = 150
_MAX_TEXT = 3000


def body(notice: Notice) -> dict[str, Any]:
    violation = notice.violation
    findings, outcome = evidence(violation)
    # A section each, so that long request ids cannot push out the action or the next step.
    sections = [
        [headline(violation), *findings],
        [*outcome, notice.relatives, notice.others, notice.where],
        [notice.runbook],
    ]
    texts = ("\n".join(filter(None, lines)) for lines in sections)
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(notice.title, _MAX_HEADER)}]
    blocks += [{"type": "section", "text": _plain(text)} for text in texts if text]
    steps = [_plain(f"Next: {notice.view_command}"), _runbook(notice)]
    blocks += [{"type": "section", "text": text} for text in steps]
    return {
        "text": _escaped(notice.title, _MAX_TEXT),  # for notifications
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": blocks,
    }


def _runbook(notice: Notice) -> dict[str, Any]:
    address = quote(notice.runbook_url, safe="%/:=&?+,;@!$'()*[]#").replace("&", "&amp;")
    link = f"<{address}|Open the runbook>"
    if address and len(link) <= _MAX_TEXT:
        return {"type": "mrkdwn", "text": link, "verbatim": True}
    return _plain(f"Runbook: {notice.runbook_command}")


def _plain(text: str, limit: int = _MAX_TEXT) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, limit), "emoji": False}


def _escaped(text: str, limit: int) -> str:
    """Slack does not say how it counts, so this counts the longest way: escaped, in UTF-16."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    units = text.encode("utf-16-le", "replace")
    if len(units) <= 2 * limit:
        return text
    cut = units[: 2 * (limit - 3)].decode("utf-16-le", "ignore")
    return re.sub(r"&[a-z]*\Z", "", cut) + "..."
