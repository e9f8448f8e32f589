"""Which adapter's weights the kernels of a step apply to each row."""

from msgspec import Struct

from infersan.events import Event, RequestId


class Route(Struct, frozen=True):
    slot: int  # -1 for the base model
    adapter: int  # the id of the one that the slot holds now, or 0


class Routing(Event):
    """Follows the step's `Prepared`, whenever the rows, the routes or the slots have changed."""

    rows: dict[RequestId, set[Route]]
