"""Decides which alerts are posted and when, and posts them from a thread of its own."""

import contextlib
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from infersan.dashboards.alerts.notice import Notice
from infersan.dashboards.alerts.receivers import Format
from infersan.records import Action, Violation

REMEMBERED = 4096  # ids, and causes
LATER_SECONDS = 30.0
GIVE_UP_SECONDS = 3600.0
RESEND_SECONDS = 60.0


@dataclass
class _Waiting:
    notice: Notice
    since: float
    due: float = 0.0
    has_failed: bool = False


class Poster:
    """What is not posted at once is folded into one later alert for its topic.

    `allow` is the rate limit, by kind. `tell` hears how each first try went: None, or why not.
    """

    def __init__(
        self,
        url: str,
        form: Format,
        allow: Callable[[str], bool],
        tell: Callable[[str | None], None],
        backlog: int,
    ) -> None:
        self._url, self._form = url, form
        self._allow, self._tell, self._backlog = allow, tell, backlog
        self._changed = threading.Condition()
        self._seen: OrderedDict[Hashable, float] = OrderedDict()
        self._quiet: OrderedDict[Hashable, float] = OrderedDict()  # by cause, until when
        self._posted: OrderedDict[Hashable, float] = OrderedDict()
        self._queue: deque[_Waiting] = deque()
        self._held: dict[Hashable, _Waiting] = {}
        self._firing: dict[Hashable, tuple[list[Any], float]] = {}  # a body, resent until when
        self._resend_due = self._not_before = 0.0
        self._busy = self._started = False

    def offer(self, notice: Notice) -> None:
        violation, now = notice.violation, time.monotonic()
        # A revision is posted only if something else was done about the violation.
        identity, cause = (violation.run, violation.id, violation.action), self._cause(notice)
        with self._changed:
            if identity in self._seen:
                return
            remember(self._seen, identity, now)
            is_due = now >= self._quiet.get(cause, 0.0)
            if is_due and len(self._queue) < self._backlog and self._allow(kind_of(violation)):
                remember(self._quiet, cause, now + self._form.quiet_seconds)
                self._queue.append(_Waiting(notice, now))
                self._wake()
            else:
                self._hold(_Waiting(notice, now, now + self._form.quiet_seconds))

    def update(self, notice: Notice) -> None:
        """An alert that has not left yet is itself updated. One that was folded into another
        gets no update, since its receiver has never heard of it."""
        violation = notice.violation
        key = violation.run, violation.id
        with self._changed:
            for waiting in (*self._queue, *self._held.values()):
                if (waiting.notice.violation.run, waiting.notice.violation.id) == key:
                    waiting.notice = replace(waiting.notice, violation=violation)
                    return
            # One that this process has not seen was posted by the rank that found it.
            is_seen = any((*key, action) in self._seen for action in get_args(Action))
            if not self._form.takes_update(notice) or len(self._queue) >= self._backlog:
                return
            if key in self._posted or (not is_seen and self._allow(kind_of(violation))):
                self._queue.append(_Waiting(replace(notice, is_update=True), time.monotonic()))
                self._wake()

    def drain(self, deadline: float) -> int:
        """Tries once more what is held. Returns how many alerts are untried at the deadline."""
        with self._changed:
            for waiting in self._held.values():
                waiting.due = 0.0
            self._changed.notify_all()
            while (left := self._left()) and time.monotonic() < deadline:
                self._changed.wait(deadline - time.monotonic())
            return left

    def _left(self) -> int:
        return len(self._queue) + self._busy + sum(not each.due for each in self._held.values())

    def _cause(self, notice: Notice) -> Hashable:
        v = notice.violation
        return notice.cause, self._form.each_request and hash((v.message, *v.requests))

    def _hold(self, new: _Waiting) -> None:
        topic = new.notice.topic
        if old := self._held.get(topic):
            latest = max(new, old, key=lambda each: each.since)
            count = old.notice.held_back + new.notice.held_back + 1
            notice, due = replace(latest.notice, held_back=count), min(old.due, new.due)
            new = _Waiting(notice, latest.since, due, old.has_failed and new.has_failed)
        self._held[topic] = new
        if not old:
            self._wake()

    def _wake(self) -> None:
        if not self._started:
            # Out of threads, or the interpreter is exiting. The trace has the violation anyway.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._run, name="infersan-alert", daemon=True).start()
                self._started = True
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            work = self._next()
            with contextlib.suppress(Exception):  # a broken log handler must not end the thread
                work()

    def _next(self) -> Callable[[], None]:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            while True:
                now = time.monotonic()
                held = min(self._held.values(), key=lambda each: each.due, default=None)
                dues = [now] if self._queue else [held.due] if held else []
                dues += [self._resend_due] if self._firing else []
                wait = max(min(dues), self._not_before) - now if dues else None
                if wait is None or wait > 0:
                    self._changed.wait(wait)
                    continue
                if self._queue:
                    waiting = self._queue.popleft()
                elif held and held.due <= now:
                    waiting = self._held.pop(next(k for k, v in self._held.items() if v is held))
                    until = now + self._form.quiet_seconds
                    remember(self._quiet, self._cause(waiting.notice), until)
                else:
                    self._resend_due = now + RESEND_SECONDS
                    return self._resend
                self._busy = True
                violation = waiting.notice.violation
                remember(self._posted, (violation.run, violation.id), now)
                return partial(self._deliver, waiting)

    def _deliver(self, waiting: _Waiting) -> None:
        notice = waiting.notice
        body = self._form.body(notice)
        failure, now = self._post(body), time.monotonic()
        with self._changed:
            is_worth_it = now < waiting.since + GIVE_UP_SECONDS and not notice.is_update
            if failure and failure.may_pass and is_worth_it:
                self._hold(replace(waiting, due=now + LATER_SECONDS, has_failed=True))
            elif not failure and self._form.resend_for_seconds:
                if not self._firing:
                    self._resend_due = now + RESEND_SECONDS
                # Two topics may share labels, and the older, once ended, would resolve the newer.
                labels = tuple(body[0]["labels"].values())
                self._firing[labels] = body, now + self._form.resend_for_seconds
        if not (failure and waiting.has_failed):
            self._tell(failure)

    def _resend(self) -> None:
        now = time.monotonic()
        self._firing = {key: each for key, each in self._firing.items() if each[1] > now}
        if self._firing:
            self._post([alert for body, _ in self._firing.values() for alert in body])

    def _post(self, body: Any) -> Any:
        """The failure, or None."""
        from infersan.dashboards.alerts import webhook  # only a URL is worth importing urllib3

        failure, spacing = webhook.post(self._url, body), self._form.spacing_seconds
        self._not_before = time.monotonic() + max(spacing, failure.retry_after if failure else 0)
        return failure


def kind_of(violation: Violation) -> str:
    """Each has an allowance of its own, so that a rule's hazards cannot hide its corruption."""
    return f"{violation.invariant} {violation.severity}"


def remember(table: OrderedDict[Hashable, float], key: Hashable, value: float) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > REMEMBERED:
        table.popitem(last=False)
