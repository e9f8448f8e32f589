import re

from infersan.events import Finding
from infersan.events.output import UNKNOWN, Answer, Served, shared
from infersan.invariants.rule import Rule, Runbook

# A decoder that starts again after invalid bytes drops a space, as at the start of any text.
_DOUBTFUL = re.compile(f"({UNKNOWN}[{UNKNOWN} ]*)")
_MOST_ALIGNMENTS = 4096


class OutputText(Rule):
    name = "output.text"
    holds_when = "The text that leaves is that of the tokens sampled"
    order = 900
    reach = "a sample"
    runbook = Runbook(
        means="A client got other text or token ids than the engine core sampled for it. The "
        "model and its cache are not at fault. Only a sample of requests is checked, so others "
        "may be wrong too.",
        now="The answer has left, and `contain` cannot withhold it. Repeat the request with and "
        "without streaming, and serve whichever is right. If the text is another client's, take "
        "the server out of service.",
        cause="The fault is in the API process: in the route if the violation says so, and else in "
        "the detokenizer, stop strings, or the merging of streamed outputs. Look for a new "
        "release, plugin or tokenizer there.",
    )

    def on_answer(self, answer: Answer) -> list[Finding]:
        self.count(1)
        who = _who(answer)
        if (position := _wrong_token(answer)) is not None:
            message = f"{who} was sent other token ids than were sampled, from token {position}"
            expected = f"the {len(answer.sampled)} token ids that the engine core sent"
            actual = f"{len(answer.sent)}, of which the first {position} agree"
        elif (character := _wrong_character(answer)) is not None:
            message = f"{who} was sent text that is not its tokens', from character {character}"
            expected = f"the text of its {len(answer.sampled)} sampled tokens"
            actual = f"{len(answer.text)} characters, of which the first {character} agree"
            position = _tokens_before(character, answer.marks)
        else:
            return []
        escaped = len(answer.sent) - position
        return [Finding(self.name, [answer.name], message, expected, actual, already_sent=escaped)]

    def on_served(self, served: Served) -> list[Finding]:
        self.count(1)
        same = shared(served.given, served.text)
        if same == len(served.text) and (same == len(served.given) or not served.is_whole):
            return []
        tokens = served.marks[-1][1] if served.marks else 0
        finding = Finding(
            self.name,
            [served.name],
            f"the route changed the text of {_who(served)}, from character {same}",
            expected=f"the {len(served.given)} characters that the engine gave it",
            actual=f"{len(served.text)}, of which the first {same} agree",
            already_sent=tokens - _tokens_before(same, served.marks),
        )
        return [finding]


def _who(event: Answer | Served) -> str:
    return f'request "{event.name}"' + (f" (choice {event.choice})" if event.choice else "")


def _tokens_before(character: int, marks: list[tuple[int, int]]) -> int:
    """Those of the outputs that were right. If text is only missing, the last was not."""
    return max((tokens for end, tokens in marks[:-1] if end <= character), default=0)


def _wrong_token(answer: Answer) -> int | None:
    sampled, sent = answer.sampled, answer.sent
    due = len(sampled) if answer.is_whole else 0
    if answer.stop:
        due = min(due, len(sampled) - answer.last_step + 1)
    same = shared(sampled, sent)
    return same if same < max(due, len(sent)) else None


def _wrong_character(answer: Answer) -> int | None:
    if answer.decoded is None or answer.retracted is not None:
        return answer.retracted
    text, decoded = answer.text, answer.decoded
    if answer.stop and not answer.includes_stop:
        text += answer.stop
    due = len(decoded) - answer.held if answer.is_whole and not answer.stop else 0
    position = _departure(text, decoded, due, has_open_start=answer.has_open_start)
    if position is None and not text.endswith(answer.stop):
        position = len(text)
    return None if position is None else min(position, len(answer.text))


def _departure(text: str, decoded: str, due: int, *, has_open_start: bool) -> int | None:
    """Where `text` ceases to be a beginning of `decoded` that covers `due` of its characters."""
    # The places in `text` that the parts so far may have led to.
    places = set(range(len(text) + 1)) if has_open_start else {0}
    furthest = 0
    for number, part in enumerate(_DOUBTFUL.split(decoded)):
        if number % 2:
            ends = sorted(places)
            spans = zip(ends, [*ends[1:], len(text) + 1], strict=True)
            reach = 2 * len(part) + 1
            places = {n for at, bound in spans for n in range(at, min(at + reach, bound))}
        else:
            for at in places:
                if max(due, 0) <= len(text) - at <= len(part) and part.startswith(text[at:]):
                    return None
            before, places = places, {at + len(part) for at in places if text.startswith(part, at)}
            if not places:
                agreed = (at + shared(text[at : at + len(part)], part) for at in before)
                return 0 if has_open_start and not furthest else max(agreed)
            if part and len(places) > _MOST_ALIGNMENTS:  # it is too repetitive to follow
                return None
            furthest = max(places) if part else furthest
        due -= len(part)
    return max(places)
