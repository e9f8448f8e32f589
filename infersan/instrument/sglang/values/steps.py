"""One step's values, from its launch until they are on the host and have become events."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from infersan.events import Tokens
from infersan.events.device import Foreign, Look, Row, Sighting
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.sglang.scheduler.launches import Launch
from infersan.instrument.sglang.values.check import Launched
from infersan.instrument.sglang.values.coverage import CHOICE, FINITE, INPUTS
from infersan.instrument.sglang.values.requests import Followed
from infersan.instrument.sglang.worker.host_copies import HostCopy
from infersan.instrument.values.choices import Rules
from infersan.instrument.values.logits import Breaches, of_choices, of_logits

_MOST_WRONG = 64


@dataclass(slots=True)
class Step:
    rows: list[Followed]
    prompts: dict[int, Tokens | None]  # by row: what those that still prefill are to be fed
    on_open: Callable[["Step"], list[Sighting] | None]
    launch: Launch | None  # until it is opened, since that refers to this
    has_run: bool = False
    reads_logits: bool = False
    width: int = 0  # in a verification: of each row's tokens, or -1 until that is known
    fed: HostCopy | None = None  # the input tokens, and each row's row of the slot table
    checked: Launched | None = None
    rules: list[Rules] = field(default_factory=list)  # by row, as of that launch
    done: Any = None  # an event behind the check
    seen: list[Sighting] = field(default_factory=list)

    def is_ready(self) -> bool:
        return bool(self.done.query()) if self.done else not self.fed or self.fed.is_ready()

    def open(self) -> list[Sighting]:
        """Once it is ready, and in the order of the steps."""
        if self.launch:
            self.seen, self.launch = self.on_open(self) or [], None
        return self.seen


class Reading:
    """Of a step that is ready."""

    def __init__(self, step: Step, gap: Callable[[list[str], str], None]) -> None:
        assert step.launch is not None
        self.checks = Counter[str]()
        self._step, self._launch, self._gap = step, step.launch, gap
        event = step.launch.event
        self._counts = [step.width] * len(step.rows) if step.width else event.counts

    def inputs(self) -> list[Sighting]:
        """Call ahead of `choices`, which moves the requests on."""
        step = self._step
        if step.fed is None:
            return []
        ids, tables = step.fed.open()
        own = [each.row for each in self._launch.running]
        if len(tables) != len(own) or len(ids) != sum(self._counts):
            self._gap([INPUTS], "steps whose tokens are laid out in a way of their own")
            return []
        foreign = {}
        if (given := tables.tolist()) != own:
            wrong = (row for row, its in enumerate(given) if its != own[row])
            foreign = {row: own.index(given[row]) if given[row] in own else -1 for row in wrong}
        tokens = self._foreign_tokens(ids)
        self.checks[INPUTS] = len(own)
        return [Foreign(self._look(), tokens, [], {}, {}, foreign)] if tokens or foreign else []

    def _foreign_tokens(self, ids: Any) -> dict[int, int]:
        """Behind the first of a row's tokens in a verification stand drafts, which may be any."""
        step, starts, wrong = self._step, self._launch.event.starts, {}
        if not step.prompts and ids[:: step.width or 1].tolist() == [r.last for r in step.rows]:
            return {}
        for row, offset in enumerate(accumulate(self._counts[:-1], initial=0)):
            if row not in step.prompts:
                if (last := step.rows[row].last) is not None and ids[offset] != last:
                    wrong[offset] = starts[row]
            elif chunk := step.prompts[row]:
                differs = (ids[offset : offset + len(chunk)] != memoryview(chunk)).nonzero()[0]
                wrong |= {offset + n: starts[row] + n for n in differs[:_MOST_WRONG].tolist()}
        return wrong

    def choices(self, *, may_be_flat: bool) -> list[Sighting]:
        step, rows = self._step, self._step.rows
        if not (step.checked and step.checked.has_choices):
            for each in rows:
                each.last = None
        if not step.checked:
            return []
        page, ticket, edges, has_choices = step.checked
        lines = int(edges[-1])
        if not page.proves(ticket, len(rows), lines, 0):
            raise RuntimeError("the device has passed a step's check, which left no receipt")
        self.checks[FINITE] = len(rows)
        chosen = page.chosen[:lines].tolist() if has_choices else []
        breaches = self._follow(chosen) if has_choices else {}
        if page.flag[0] == at.UNSEEN and not breaches:
            return []
        found = page.take()
        if step.width:  # what stands behind the last accepted token is padding
            found[at.LOGIT] = {n: flaw for n, flaw in found[at.LOGIT].items() if chosen[n] != -1}
        width = lines // len(rows)
        found[at.CHOICE] = {n: f for n, f in found[at.CHOICE].items() if self._is_kept(n // width)}
        breaches = {row: breach for row, breach in breaches.items() if self._is_kept(row)}
        if not (found[at.LOGIT] or found[at.CHOICE] or breaches):
            return []
        look, prompts = self._look(), [each.tokens for each in rows]
        flaws = of_logits(found, look, prompts, edges, may_be_flat=may_be_flat)
        return flaws + of_choices(found, breaches, look, edges)

    def _follow(self, chosen: list[int]) -> Breaches:
        step, breaches, judged = self._step, Breaches(), 0
        width = len(chosen) // len(step.rows)
        for line, token in enumerate(chosen):
            if token != -1:
                known, rules = step.rows[line // width], step.rules[line // width]
                known.last = None if known.is_beam else token
                judged += rules.is_counted
                if rules.limits and (breach := rules.limits.admit(token)):
                    breaches.setdefault(line // width, (breach, 0))
        self.checks[CHOICE] = judged
        return breaches

    def _is_kept(self, row: int) -> bool:
        """The overlap scheduler runs a request that has ended once more, without its penalties."""
        launch = self._launch
        request, before = launch.running[row].request, launch.sent_before
        return not request.finished() or bool(before and len(request.output_ids) > before[row])

    def _look(self) -> Look:
        event, offsets = self._launch.event, accumulate(self._counts, initial=0)
        parts = zip(event.requests, offsets, self._counts, event.starts, event.serials)  # noqa: B905
        rows = [
            Row(name, name, top, n, start, 0, [], serial) for name, top, n, start, serial in parts
        ]
        return Look(event.step, rows, late=False)
