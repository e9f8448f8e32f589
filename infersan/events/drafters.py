"""Which blocks a drafter's layers are sent to."""

from infersan.events import Event, RequestId


class Drafting(Event):
    """A drafter is about to run, with the block table of one cache group."""

    requests: list[RequestId]
    own: list[int]  # the groups that its layers belong to
    given: int
    overwritten: list[str]  # the layers of the given group that share memory with its own
