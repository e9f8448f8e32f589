"""What the shadow state remembers of a violation, so that its later victims can join it."""

from dataclasses import dataclass

from infersan.records import Violation


@dataclass(eq=False)
class Incident:
    """It lives for as long as a block, a sequence or a request that it harmed."""

    violation: Violation
    open_requests: int = 0  # victims that may yet be sent tokens
    # For the rate limit on its revisions:
    updates: int = 0  # that only brought higher counts
    changes: int = 0  # that began or ended a count
    due: float = 0  # from when another may be written, on the monotonic clock
    is_settled: bool = False  # the last revision says that its count is final
