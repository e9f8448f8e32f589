"""A model that does the least work that keeps the scheduler going, for timing the core."""

from vllm.v1.core.sched.output import SchedulerOutput

from lab.standin.setup import Setup

_TOKEN = 7


class NullModel:
    """Always samples the same token, and accepts half of the drafts."""

    def __init__(self, setup: Setup) -> None:
        self._drafts = setup.drafts
        self._unread: dict[str, int] = {}  # prompt tokens left, for requests that have some

    def run(self, step: SchedulerOutput) -> list[list[int]]:
        unread, counts = self._unread, step.num_scheduled_tokens
        drafts = step.scheduled_spec_decode_tokens
        for new in step.scheduled_new_reqs:
            known = new.prefill_token_ids or new.prompt_token_ids
            unread[new.req_id] = len(known) - new.num_computed_tokens
        if not unread and not drafts:
            return [[_TOKEN] for _ in counts]

        for request in step.finished_req_ids - counts.keys():
            unread.pop(request, None)
        for request in unread.keys() & counts.keys():
            unread[request] -= counts[request]
            if unread[request] <= 0:
                del unread[request]
        return [
            [] if request in unread else [_TOKEN] * (1 + len(drafts.get(request, ())) // 2)
            for request in counts
        ]

    def propose(self, request: str) -> list[int]:
        return [_TOKEN] * self._drafts
