"""The rules and fixes that exist."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from infersan.invariants.rule import Rule


class FixEntry(NamedTuple):
    module: str
    defect: str
    cost: str
    engines: tuple[str, ...] = ("vllm",)  # "torch" is a program with no engine
    elsewhere: tuple["FixEntry", ...] = ()  # the same fix in engines that need other code

    @property
    def needs_vllm(self) -> bool:
        return "torch" not in self.engines

    def within(self, engine: str) -> "FixEntry | None":
        return next((entry for entry in (self, *self.elsewhere) if engine in entry.engines), None)


# These are discovered on first use: with INFERSAN off, no rule may be imported.
RULES: "dict[str, type[Rule]]"
UNLOADED_RULES: dict[str, str]  # by name, the reason
COLLECTIVE_RULES: list[str]
TRANSFER_RULES: list[str]
DEVICE_RULES: list[str]
_FAMILIES = {
    "COLLECTIVE_RULES": ("collective.", "stage."),
    "TRANSFER_RULES": ("transfer.",),
    "DEVICE_RULES": ("device.",),
}


def __getattr__(name: str) -> object:
    if name not in ("RULES", "UNLOADED_RULES", *_FAMILIES):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from infersan.invariants.discovery import discover

    rules, unloaded = discover()
    if name in _FAMILIES:
        return [rule for rule in rules if rule.startswith(_FAMILIES[name])]
    return rules if name == "RULES" else unloaded


# What `paths/` counts, and so what `--require` can name.
PATHS = (
    *("eager", "compiled", "piecewise", "breakable", "full"),
    *("drafter-eager", "drafter-graph", "encoder-eager", "encoder-graph"),
    *("two-stage", "transfer", "preemption", "speculation"),
)

FIXES = {
    "preemption-cache": FixEntry(
        "infersan.fixes.vllm.preemption_cache",
        "Priority preemption leaves blocks that no step wrote in the prefix cache",
        "One pass over the request's blocks at each preemption",
    ),
    "lora-reload": FixEntry(
        "infersan.fixes.vllm.lora_reload",
        "An adapter reloaded under the same name hits KV computed with its old weights",
        "The engine core reads an adapter's files once a load and hashes each LoRA prompt twice; "
        "changed weights start with a cold prefix cache",
    ),
    "embedding-mask": FixEntry(
        "infersan.fixes.vllm.embedding_mask",
        "The mask that picks token or embedding for each position is not in the block hash",
        "One more hash key for each block of a prompt that mixes tokens and embeddings",
    ),
    "salt-tag": FixEntry(
        "infersan.fixes.vllm.salt_tag",
        "A cache salt hashes like an adapter of that name, so each hits the other's first block",
        "One more hash key for the first block of a salted prompt",
        elsewhere=(
            FixEntry(
                "infersan.fixes.sglang.salt_tag",
                "An extra_key that ends with an adapter's id shares that adapter's cache entries",
                "A suffix on the extra_key of a request that has no adapter",
                engines=("sglang",),
            ),
        ),
    ),
    "partial-hit": FixEntry(
        "infersan.fixes.vllm.partial_hit",
        "A hit that ends inside a block copies the block before the same step has filled it",
        "One pass over the running requests at such a hit; the request may wait one step",
    ),
    "prompt-state": FixEntry(
        "infersan.fixes.vllm.prompt_state",
        "A recurrent state stays cached as that of a whole prompt after a decode has changed it",
        "A few comparisons whenever a partial block is cached",
    ),
    "remote-window": FixEntry(
        "infersan.fixes.vllm.remote_window",
        "After a whole prompt is loaded, its last token reads a block that the window has freed",
        "A fallback: a prompt of such a length, one in every block size, is computed, not loaded",
    ),
    "block-join": FixEntry(
        "infersan.fixes.vllm.block_join",
        "NIXL shuffles tokens and clears heads as it joins a producer's smaller blocks",
        "As vLLM's own joining: a copy of each loaded block",
    ),
    "rejected-load": FixEntry(
        "infersan.fixes.vllm.rejected_load",
        "After a synchronous load fails, only the scheduler's count goes back to recompute it",
        "Such a request is preempted, and loads nothing more",
    ),
    "parked-loads": FixEntry(
        "infersan.fixes.vllm.parked_loads",
        "Loaded requests hold the pool behind one that does not fit, or with no room for drafts",
        "With a connector, one pass over the deferred requests a step; under speculation, "
        "loads leave one step's blocks free",
    ),
    "lapsed-lease": FixEntry(
        "infersan.fixes.vllm.lapsed_lease",
        "A decode server reads blocks that NIXL's producer freed when its lease ran out",
        "A fallback: a prompt that arrives after two thirds of its lease is computed, not loaded",
    ),
    "lone-shard": FixEntry(
        "infersan.fixes.vllm.lone_shard",
        "Uncompiled DeepSeek takes a rank's shard of a one-token step for the whole batch",
        "On such a model with data, tensor and expert parallelism, a Python call for each layer, "
        "and an all-gather with it in a step of one token",
    ),
    "state-chunks": FixEntry(
        "infersan.fixes.vllm.state_chunks",
        "Chunks follow the smallest group's blocks, so a recurrent state is cached for more tokens",
        "Where a group has smaller blocks than the recurrent state, chunks end at the state's",
    ),
    "id-reuse": FixEntry(
        "infersan.fixes.vllm.id_reuse",
        "A step in flight gives its token to a new request that has a finished request's id",
        "One lookup in each step in flight, at each arrival",
    ),
    "session-turns": FixEntry(
        "infersan.fixes.vllm.session_turns",
        "A streaming session's hashes, counts or recurrent state keep a token that it dropped",
        "On a recurrent model, a turn after one that ran ahead or had drafts is computed again "
        "from the last cached state",
    ),
    "draft-padding": FixEntry(
        "infersan.fixes.vllm.draft_padding",
        "A one-token prompt is padded with draft placeholders, which stay in its recurrent state",
        "One comparison at each admission; a step that admits a one-token prompt pads no later row",
    ),
    "fresh-request-prefill": FixEntry(
        "infersan.fixes.vllm.fresh_request_prefill",
        "A request with no computed tokens runs as a decode, from its slot's last recurrent state",
        "A few operations on host arrays a step; a step with a new request on a recurrent model "
        "takes no decode-only graph",
    ),
    "linear-drafts": FixEntry(
        "infersan.fixes.vllm.linear_drafts",
        "Under speculation, Bailing's linear attention keeps rejected drafts or drops short chunks",
        "On such a model, a few operations on host arrays a step",
    ),
    "state-column": FixEntry(
        "infersan.fixes.vllm.state_column",
        "On the V1 runner, a recurrent row with no drafts forgets which drafts it last accepted",
        "On a hybrid under speculation, a few operations on host arrays a step; "
        "such a row takes the verify kernel",
    ),
    "accepted-counts": FixEntry(
        "infersan.fixes.vllm.accepted_counts",
        "On the V1 runner, a row that moves gets another row's count of accepted drafts",
        "On a hybrid under speculation and async scheduling, a step's wait for the last step "
        "comes before its rows move",
    ),
    "drafter-table": FixEntry(
        "infersan.fixes.vllm.drafter_table",
        "The V1 runner gives a draft model the first cache group's blocks, whoever's they are",
        "With a draft model outside the first cache group, two tensor views a step",
    ),
    "allowed-mask": FixEntry(
        "infersan.fixes.vllm.allowed_mask",
        "On the V1 runner, a mask of allowed tokens stays in its row when its request moves",
        "Once a request has used such a mask, one row of it is cleared at each admission; "
        "while one does, a row is copied at each swap",
    ),
    "layer-gate": FixEntry(
        "infersan.fixes.vllm.layer_gate",
        "Sparse indexers, recurrent layers and full graphs do not wait for a layer-wise load",
        "In a step with such a load, the model waits one attention layer ahead; "
        "a full graph waits for all layers",
        elsewhere=(
            FixEntry(
                "infersan.fixes.sglang.layer_gate",
                "A pool's accessor hands out a layer's memory without waiting for its load",
                "In a step with a layer-wise load, each fetch of a buffer passes through Python, "
                "and a graph replay waits for all layers first",
                engines=("sglang",),
            ),
        ),
    ),
    "batch-invariance": FixEntry(
        "infersan.fixes.vllm.batch_invariance",
        "Under batch invariance, neighbours still choose micro-batching and the drafter's graphs",
        "Under batch invariance, a server that could micro-batch does not start, and a drafter "
        "with piecewise graphs runs without graphs, which is slower",
    ),
    "phase-dispatch": FixEntry(
        "infersan.fixes.vllm.phase_dispatch",
        "The V1 runner replays a decode graph for a prefill that has a decode batch's shape",
        "A few operations on host arrays a step; such a step runs piecewise or eagerly",
    ),
    "sparse-indices": FixEntry(
        "infersan.fixes.vllm.sparse_indices",
        "Nothing stops a sparse top-k index past its token's position from reading rejected KV",
        "On a model with a sparse indexer, two small launches for each indexer layer and one "
        "a step; three more for each chunk of a prefill",
    ),
    "stage-padding": FixEntry(
        "infersan.fixes.afd.stage_padding",
        "afd-plugin's CAMP2p receiver cuts equal shares of a stage whose senders' rows differ",
        "A shorter stage is copied once a layer, and is sent and computed at the longest's size",
        engines=("vllm", "torch"),
    ),
}
