"""What a worker sees of its model's weights."""

from infersan.events import Event, RequestId


class Woken(Event):
    """A step is about to run on a model that has slept."""

    requests: list[RequestId]
    examined: int  # tensors that held something before the sleep
    blank: list[str]  # those that now hold only zeros
