"""What can be chosen about a stand-in engine. The defaults are those of `vllm serve`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Group:
    """A cache group. `span` is the window or the chunk of local attention, in tokens."""

    kind: Literal["full", "sliding", "chunked", "mamba"] = "full"
    block_size: int = 16
    span: int = 0

    def first_read(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        if self.kind == "sliding":
            return max(0, position - self.span + 1)
        if self.kind == "chunked":
            return position - position % self.span
        return 0


@dataclass(frozen=True)
class Setup:
    groups: tuple[Group, ...] = (Group(),)
    blocks: int = 4096
    max_length: int = 4096
    token_budget: int = 8192
    max_sequences: int = 256
    chunk_threshold: int = 0  # the most tokens that one request gets in a step; 0 is no limit
    prefix_caching: bool = True
    hash_block_size: int | None = None  # finer than a Mamba block, it allows partial hits
    dense_checkpoints: bool = False  # cache every window and Mamba block, not only the last
    prefill_checkpoints: bool = False  # from 0.36: a prefill saves a Mamba state on its way
    reserve_prompt: bool = True  # admit a request only when its whole prompt fits
    policy: Literal["fcfs", "priority"] = "fcfs"
    async_scheduling: bool = True
    pipeline_depth: int = 1
    drafts: int = 0
    drafter: Literal["eagle", "ngram"] = "eagle"  # only EAGLE reserves blocks ahead
    runner: Literal["v1", "v2"] = "v2"  # whose shape of `SchedulerOutput`; 0.35 has only V2

    @property
    def attention(self) -> dict[int, Group]:
        """The groups that hold a slot per token, by index."""
        return {i: group for i, group in enumerate(self.groups) if group.kind != "mamba"}
