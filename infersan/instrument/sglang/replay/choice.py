"""Which of SGLang's requests can be audited, and the paths that each is on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from infersan.instrument.replay.choice import LONG_CONTEXT, LOOP_TOKENS, Candidate, Chooser

_INPUTS = "multimodal_inputs", "input_embeds", "positional_embed_overrides", "token_type_ids"
_LOSSY = "requests with cached KV, since LMCache may be set to load an approximation"


class Entry(NamedTuple):
    """A request's first step."""

    step: int
    tokens: int
    cached: int


def enter(requests: list[Any], step: int) -> list[Any]:
    """Returns those of a prefill's requests that have not run before."""
    new = [req for req in requests if not hasattr(req, "_infersan_entry")]
    for req in new:
        req._infersan_entry = Entry(step, req.seqlen, req.prefix_len)
    return new


class RequestChooser(Chooser):
    def __init__(
        self, not_covered: Callable[[str], None], *, has_drafts: bool, is_lossy: bool
    ) -> None:
        super().__init__(has_drafts=has_drafts, is_lossy=is_lossy)
        self._not_covered = not_covered

    def candidate(self, req: Any, step: int) -> Candidate | None:
        entry: Entry | None = getattr(req, "_infersan_entry", None)
        if not entry or entry.step <= self.since or req.finished():
            return None
        if req.sampling_params.max_new_tokens == 0 or req.rid.startswith("HEALTH_CHECK"):
            return None
        is_approximate = self._is_lossy and (entry.cached or req.retraction_count)
        if reason := _obstacle(req) or (_LOSSY if is_approximate else ""):
            self._not_covered(reason)
            return None
        traits = {
            "prefix-hit": entry.cached,
            "transfer": req.cached_tokens_host or req.cached_tokens_storage,
            "preemption": req.retraction_count,
            "speculation": self._has_drafts,
            "adapter": req.lora_id,
            "long-context": req.seqlen >= LONG_CONTEXT,
        }
        paths, latest = [name for name in traits if traits[name]], req.output_ids[-LOOP_TOKENS:]
        return Candidate(req, req.rid, paths, latest, req.seqlen - entry.tokens, step - entry.step)


def _obstacle(req: Any) -> str:
    if any(getattr(req, name) is not None for name in _INPUTS):
        return "requests with media or embeddings"
    if req.beam_group is not None or req.session is not None or req.bidir_prefix_len >= 0:
        return "requests of a beam search or a session, or with a bidirectional prefix"
    return ""
