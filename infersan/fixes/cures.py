"""Which fix cures which symptom of which rule. A violation and the runbook advise it by this.

The checker and the commands import this module, so it may import no engine.
"""

CURES = {
    ("kv.written", "a block that a preempted request never wrote"): "preemption-cache",
    ("kv.written", "a block copied before it is filled"): "partial-hit",
    ("kv.written", "a loaded window that is one block short"): "remote-window",
    ("kv.identity", "a reloaded adapter"): "lora-reload",
    ("kv.identity", "a prompt that mixes tokens and embeddings"): "embedding-mask",
    ("kv.identity", "a salt that names an adapter"): "salt-tag",
    ("kv.identity", "a hit on the blocks of streaming input"): "session-turns",
    ("step.inputs", "the wrong allowed tokens"): "allowed-mask",
    ("step.inputs", "tokens sent to a request that sampled none"): "id-reuse",
    ("step.inputs", "a drafter with another cache group's table"): "drafter-table",
    ("state.continuity", "a new request that is run as a decode"): "fresh-request-prefill",
    ("state.continuity", "a new request that is run to verify drafts"): (
        "draft-padding,fresh-request-prefill"
    ),
    ("state.continuity", "drafts folded into a new request's state"): "draft-padding",
    ("state.continuity", "drafts and a request's own tokens taken for each other"): "linear-drafts",
    ("state.continuity", "a row that forgets its accepted drafts"): "state-column",
    ("state.continuity", "a state that streaming input has gone past"): "session-turns",
    ("state.continuity", "a prompt's state that a decode has changed"): "prompt-state",
    ("state.continuity", "a state that a preempted request never saved"): "preemption-cache",
    ("spec.rollback", "tokens sent to a request that sampled none"): "id-reuse",
    ("transfer.order", "a layer read before its layer-wise load"): "layer-gate",
    ("transfer.outcome", "a step kept after its load failed"): "rejected-load",
    ("transfer.content", "smaller blocks that were joined wrongly"): "block-join",
    ("stage.sizes", "a stage sliced at other rows than were sent"): "stage-padding",
    ("graph.batch", "a prefill in a decode graph"): "phase-dispatch",
    # No rule can tell these from its other findings, so only the runbook advises their fixes.
    ("step.inputs", "a wrong first position after a failed load"): "rejected-load",
    ("step.progress", "loaded requests that wait for ever on vLLM 0.30"): "parked-loads",
    ("state.continuity", "a row with another's count of accepted drafts"): "accepted-counts",
    ("state.continuity", "a state cached for more tokens than it holds"): "state-chunks",
    ("transfer.lease", "a lease that runs out before the read, on both servers"): "lapsed-lease",
    ("collective.agreement", "DeepSeek in a step of one token"): "lone-shard",
    ("graph.invariance", "micro-batching and a drafter's graphs"): "batch-invariance",
    ("device.indices", "an index past its token's position"): "sparse-indices",
}
