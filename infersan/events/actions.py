"""What a checker has a scheduler do about a fault."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from infersan.events import BlockId, RequestId


class Retry(NamedTuple):
    request: RequestId
    # If not empty, it shares cached blocks from now on only with requests that have the same
    # namespace and the same tokens. None of them loads from a connector.
    namespace: str = ""
    use_cache: bool = True


class Actions(Protocol):
    """What an engine's scheduler lets us do, between two of its own calls.

    The checker's side adds the first three. An engine has `open_requests` in their place.
    """

    @property
    def are_possible(self) -> bool:
        """Whether the scheduler is waiting at a gate."""

    def soon(self, name: str, argument: object) -> None:
        """One of the methods below, now or at the next gate."""

    def is_open(self, request: RequestId) -> bool:
        """Whether the request can still be sent tokens."""

    def mend_pool(self) -> None:
        """Make the pool's reference counts cover its tables, so that releasing blocks is safe."""

    def holds(self, request: RequestId, blocks: set[BlockId]) -> bool:
        """Whether the engine has all of these in the request's tables."""

    def recompute(self, retries: list[Retry]) -> Collection[RequestId]:
        """Drop each request's KV and its tokens in flight, and queue them again in this order.
        Returns those for which it can't."""

    def fail(self, request: RequestId) -> None:
        """End the request with an error to its client, in place of any token not yet sent."""

    def evict(self, blocks: Collection[BlockId]) -> int | str:
        """Take blocks out of the prefix cache. Returns how many were in it, or what was done."""

    def discard_load(self, request: RequestId) -> bool:
        """Have a waiting request computed here once its load has ended. False if it is too late."""

    def count_as_loaded(self, request: RequestId, start: int, end: int) -> None:
        """Have the request's usage say what it would have, had these positions been loaded."""

    def pin(self, blocks: Collection[BlockId]) -> None:
        """Keep the pool from handing out these blocks, whoever frees them."""

    def unpin(self, blocks: Collection[BlockId]) -> None: ...

    def scrub(self, blocks: Collection[BlockId]) -> bool:
        """Have every rank zero these blocks before they are handed out again. False if it can't."""

    def avoid_graphs(self, requests: list[RequestId] | None) -> None:
        """Have every rank run without a graph when it next admits these; with None, from now on."""
