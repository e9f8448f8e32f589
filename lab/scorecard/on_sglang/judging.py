from collections.abc import Sequence

from lab.scorecard.case import Seen
from lab.sglang.server import Reply


def judged(reply: Reply, right: Sequence[int]) -> Seen:
    failed = reply.error is not None
    return Seen(wrong=reply.tokens != right[: len(reply.tokens) if failed else None], failed=failed)
