"""Which of vLLM's requests can be audited, and the paths that each is on."""

from typing import Any

from infersan.instrument.replay.choice import LONG_CONTEXT, LOOP_TOKENS, Candidate, Chooser
from infersan.instrument.vllm.scheduler.requests import arrival_of


class RequestChooser(Chooser):
    def candidate(self, request: Any, step: int) -> Candidate | None:
        arrival = arrival_of(request)
        if not (entry := arrival.entry) or entry.step <= self.since:
            return None
        if arrival.origin.continues or not request.sampling_params:  # its tokens may change
            return None
        if self._is_lossy and entry.cached:
            return None
        traits = {
            "prefix-hit": entry.cached > entry.loaded,
            "transfer": entry.loaded,
            "preemption": request.num_preemptions,
            "speculation": self._has_drafts,
            "adapter": request.lora_request,
            "media": request.mm_features,
            "long-context": request.num_tokens >= LONG_CONTEXT,
        }
        paths = [name for name in traits if traits[name]]
        latest, gained = request.output_token_ids[-LOOP_TOKENS:], request.num_tokens - entry.tokens
        return Candidate(request, request.request_id, paths, latest, gained, step - entry.step)
