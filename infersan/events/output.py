"""What a front end made of a request's tokens."""

from collections.abc import Sequence

from infersan.events import Event

# What a tokenizer gives for bytes that are no character. Decoders differ in what they make of such
# bytes, so in a decoded text each of these stands for up to two characters of any kind.
UNKNOWN = "\ufffd"


class Answer(Event):
    """One choice of a request that has ended, or that its client has left."""

    name: str  # the client's id
    choice: int
    sampled: list[int]  # as the engine core sent them
    sent: list[int]  # as the client got them
    decoded: str | None  # the tokenizer's text for `sampled`; None if that is not known
    text: str  # as the client got it
    is_whole: bool = True  # the client was told that it had ended
    held: int = 0  # characters at the end of `decoded` that wait for the rest of a character
    has_open_start: bool = False  # the prompt may end inside a character
    stop: str = ""  # the request's stop string that ended it
    includes_stop: bool = False
    last_step: int = 0  # how many tokens the last step sampled, of which a stop may drop some
    retracted: int | None = None  # where a cumulative text first departed from the one before
    marks: list[tuple[int, int]] = []  # the lengths of `text` and `sent` after each output


class Served(Event):
    """What a route that is to change no text made of an `Answer`."""

    name: str
    choice: int
    given: str  # the answer's text
    text: str  # the response's
    is_whole: bool
    marks: list[tuple[int, int]] = []  # the answer's


def shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common beginning."""
    if (length := min(len(one), len(other))) and one[:length] != other[:length]:
        return next(n for n in range(length) if one[n] != other[n])
    return length
