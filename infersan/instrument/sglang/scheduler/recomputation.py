"""Takes requests out of the batch and queues them again, as SGLang's own retraction does.

SGLang commits nothing of a row whose request has left the batch. A suspended request counts as
one that has, until no step is in flight and it can really leave.
"""

from http import HTTPStatus
from typing import Any

from infersan.instrument.sglang import coverage
from infersan.instrument.sglang.scheduler import namespaces

MESSAGE = "infersan stopped this request: its answer would have been computed from corrupt data"


def error() -> Any:
    from sglang.srt.managers.req_types import FINISH_ABORT

    return FINISH_ABORT(MESSAGE, HTTPStatus.INTERNAL_SERVER_ERROR)


def is_possible(request: Any) -> bool:
    return not (
        request.finished()
        or request.to_finish
        or coverage.obstacle_in(request)
        or (request.input_embeds is not None and request.output_ids)  # SGLang would start it over
        or (request.return_hidden_states and request.hidden_states)  # or list the prompt's twice
    )


class Recomputation:
    def __init__(self, scheduler: Any) -> None:
        self.suspended: dict[Any, str] = {}  # with the namespace that each is to get
        self._scheduler = scheduler

    def suspend(self, request: Any, namespace: str, step: tuple[Any, Any] | None) -> None:
        """`step` is the batch and the result that SGLang is about to commit."""
        if request not in self.suspended and step and request.grammar is not None:
            self._rewind_grammar(request, *step)
        self.suspended[request] = self.suspended.get(request) or namespace

    def _rewind_grammar(self, request: Any, batch: Any, result: Any) -> None:
        """SGLang advances a grammar early, to sample the step that it has launched since."""
        if result.output_ids and request in batch.reqs and self._scheduler.still_in_batch(request):
            try:
                request.grammar.rollback(len(result.output_ids[batch.reqs.index(request)]))
            except (NotImplementedError, ValueError):
                request.request_discard(error())

    def must_drain(self, is_early: bool, last_batch: Any) -> bool:
        """Whether the step in flight is to end before the next is scheduled."""
        return is_early or bool(self.suspended and last_batch is not None)

    def rows_in_batch(self, rows: list[bool], _processor: Any, batch: Any) -> list[bool]:
        if not self.suspended:
            return rows
        return [
            is_in and r not in self.suspended for is_in, r in zip(rows, batch.reqs, strict=True)
        ]

    def retract(self, running_batch: Any, last_batch: Any) -> None:
        """Ahead of the scheduling of a step, with none in flight."""
        scheduler, suspended = self._scheduler, self.suspended
        self.suspended = {}
        leaving = [request for request in suspended if scheduler.still_in_batch(request)]
        for batch in running_batch, last_batch:
            if batch is not None and not {*batch.reqs}.isdisjoint(leaving):
                batch.filter_batch(reqs_to_exclude=leaving)
        running_batch.batch_is_full = False
        for request in leaving:
            scheduler.request_retirer.retract(request, evict_for_req_count=0, offload_kv=False)
        for request, namespace in suspended.items():
            if namespace and not (request.kv.holds_kv or request.finished()):
                namespaces.move(request, namespace)
        for request in leaving:
            scheduler._add_request_to_queue(request, is_retracted=True)
