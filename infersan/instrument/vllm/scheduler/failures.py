"""Ends requests with an error, by the route that vLLM takes for a grammar that does not compile.

Tables beside a step's outputs, such as `packed_logprobs`, are indexed by position. So the engine
makes the list of outputs, and nothing here adds to it, takes from it or reorders it.
"""

import weakref
from typing import Any

from infersan.events import RequestId
from infersan.instrument.vllm import compat, table
from infersan.patches import Call, around

WITHHELD = "The server detected corrupted data for this request and withheld the answer."


class Failures:
    def __init__(self, scheduler: Any) -> None:
        self.untold: dict[RequestId, str] = {}  # what each client has yet to hear
        self._scheduler = weakref.proxy(scheduler)
        self._ended: dict[RequestId, Any] = {}
        table.SCHEDULER.patch(scheduler, finish_requests=around(self._on_finish))

    def fail(self, request: RequestId, message: str = WITHHELD) -> None:
        """The request stops at once, and the engine skips what it has in flight. Its client is
        told with the next step's outputs."""
        from vllm.v1.request import RequestStatus

        self.untold[request] = message
        for ended in self._scheduler.finish_requests(request, RequestStatus.FINISHED_ERROR):
            self._ended[request] = ended
            self._scheduler.grammar_compile_error_reqs.update({request: None})  # a set in 0.30

    def _on_finish(
        self, call: Call, /, request_ids: Any, finished_status: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The engine makes an error output for each request that this returns."""
        finished = call(request_ids, finished_status, *args, **kwargs)
        if self._ended and finished_status.name == "FINISHED_ERROR" and type(request_ids) is set:
            ours = {r: self._ended.pop(r) for r in request_ids & self._ended.keys()}
            finished = [*(ours | {request.request_id: request for request in finished}).values()]
        return finished

    def tell(self, outputs: dict[int, Any]) -> None:
        """Call with a step's outputs while anything is `untold`."""
        for batch in outputs.values():
            for place, output in enumerate(batch.outputs):
                if message := self.untold.pop(output.request_id, None):
                    reason = output.finish_reason
                    if output.new_token_ids or reason is None or reason.name != "ERROR":
                        self._withhold(batch, place)
                    compat.explain_error(batch.outputs[place], message, message != WITHHELD)
        self.untold = {r: message for r, message in self.untold.items() if r in self._ended}

    def _withhold(self, batch: Any, place: int) -> None:
        """For a fault that shows only in the finished output, which the engine cannot take back."""
        from vllm.v1.engine import EngineCoreOutput, FinishReason

        request = batch.outputs[place].request_id
        batch.outputs[place] = EngineCoreOutput(request, [], finish_reason=FinishReason.ERROR)
        if self._ended.pop(request, None):
            queue = self._scheduler.grammar_compile_error_reqs
            queue.pop(request) if isinstance(queue, dict) else queue.remove(request)
        _drop_logprobs(batch, place)


def _drop_logprobs(batch: Any, place: int) -> None:
    """They may be another request's. From 0.36 they are not part of the output itself."""
    if (packed := getattr(batch, "packed_logprobs", None)) is not None:
        others = (i for i in range(len(batch.outputs)) if i != place)
        rows = [(i, i, len(packed.slice_request(i).logprobs)) for i in others]
        batch.packed_logprobs = packed.gather_requests(rows, len(batch.outputs))
