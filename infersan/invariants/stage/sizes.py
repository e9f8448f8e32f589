from collections import defaultdict

from infersan.events import Finding
from infersan.events.calls import Call
from infersan.events.collectives import Declared, Group, Survey
from infersan.invariants.collective.divergence import Divergence
from infersan.invariants.collective.sequence import Comparing, only_sizes_differ, step_of
from infersan.invariants.rule import Runbook, ranks

_EXPECTED = "rows sent = rows declared = rows sliced, for each stage and peer"


class StageSizes(Comparing):
    name = "stage.sizes"
    holds_when = "For each stage and peer, rows sent = rows declared = rows the receiver slices"
    order = 140
    runbook = Runbook(
        means="A receiver cut a micro-batch stage at other rows than were sent. Most answers in "
        "such a batch are garbage. It is found after the transfer, so tokens may have "
        "left.",
        now="Apply the fix, or turn dual-batch overlap off.",
        cause="The violation gives each sender's rows as sent, declared and sliced. It takes "
        "concurrent requests of unequal length: one request at a time will not reproduce "
        "it.",
        fix="afd-plugin's CAMP2p connector must be corrected on every attention rank. "
        "For your own transport, use `StageWire` with `pad=True`.",
    )

    def compared(self, group: Group, calls: int) -> None:
        self.count(calls if group.kind == "stage" else 0)

    def on_declared(self, fact: Declared) -> list[Finding]:
        finding = Finding(
            self.name,
            [],
            f"stage {fact.stage}: {fact.what} gets {fact.rows} rows, "
            f"and its peers were told {fact.declared}",
            expected=_EXPECTED,
            actual=f"{fact.rows} sent, {fact.declared} declared",
        )
        return [finding]

    def on_survey(self, survey: Survey) -> list[Finding]:
        # A divergence is new only once, so none may be left out or merged with one that repeats.
        transfers: dict[tuple[int, int, bool], dict[int, dict[int, Call]]] = defaultdict(dict)
        for group, divergence, repeats in self.compare(survey, "stage"):
            receiver, sender = group.members
            transfers[receiver, divergence.sequence, repeats][sender] = divergence.calls
        findings = [self._cut_wrongly(survey, *key, its) for key, its in sorted(transfers.items())]
        for group, divergence, repeats in self.compare(survey, "collective"):
            if only_sizes_differ(divergence):
                findings.append(self._uneven(survey, group, divergence, repeats))
        return findings

    def _cut_wrongly(
        self,
        survey: Survey,
        receiver: int,
        number: int,
        repeats: bool,
        by_sender: dict[int, dict[int, Call]],
    ) -> Finding:
        """A sender whose journal is behind shows the same transfer in a later survey, so the
        identifier has a sender in it."""
        senders, lines = sorted(by_sender), []
        for sender in senders:
            sent, cut = by_sender[sender][sender], by_sender[sender][receiver]
            if "graph" in (sent.op, cut.op):
                lines.append(f"rank {sender} ran {sent.describe()} against {cut.describe()}")
            else:
                stage = f" of stage {sent.extra}" if sent.extra != cut.extra else ""
                lines.append(f"rank {sender} sent {sent.rows} rows{stage}, {cut.rows} sliced")
        first = by_sender[senders[0]]
        cut = first[receiver]
        what = "a graph replay" if cut.op == "graph" else f"stage {cut.extra}"
        return Finding(
            self.name,
            [],
            f"{what}: rank {receiver} slices other rows than were sent: {'; '.join(lines)}",
            expected=_EXPECTED,
            actual="; ".join(lines),
            details=[f"transfer {number} from {ranks(senders)}"],
            symptom="a stage sliced at other rows than were sent" if cut.op != "graph" else "",
            ranks=senders,
            step=first[senders[0]].step,
            identifier=f"{survey.world}-stage-{receiver}-{senders[0]}-{number}",
            repeats=repeats,
        )

    def _uneven(self, survey: Survey, group: Group, found: Divergence, repeats: bool) -> Finding:
        call = next(iter(found.calls.values()))
        totals = "; ".join(
            f"rank {rank}: {its.rows} rows in all" for rank, its in found.calls.items()
        )
        return Finding(
            self.name,
            [],
            f"stage {call.stage}: the ranks of {group.name} declare different sizes for "
            f"{call.op}, collective {found.sequence}",
            expected=_EXPECTED,
            actual=totals,
            ranks=sorted(found.calls),
            step=step_of(found, survey, group),
            identifier=f"{survey.world}-{group.name}-{group.members[0]}-{found.sequence}",
            repeats=repeats,
        )
