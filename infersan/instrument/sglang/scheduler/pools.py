"""SGLang's allocators as the ledger numbers them: the full pool's pages, then the window's."""

from collections.abc import Collection
from typing import Any

import torch

from infersan.events import BlockId


def full(allocator: Any) -> Any:
    return getattr(allocator, "full_attn_allocator", allocator)


def pages_in(allocator: Any) -> int:
    """Of the full pool. Page 0 takes the writes of padding."""
    return int(full(allocator).size // allocator.page_size + 2)


def full_pages(allocator: Any, blocks: Collection[BlockId]) -> set[int]:
    """The cache is made of these. A page of the window stands for the one that maps to it."""
    first, size = pages_in(allocator), allocator.page_size
    pages = {block for block in blocks if 0 < block < first}
    if window := {block - first for block in blocks if block > first}:
        mapped = (allocator.full_to_swa_index_mapping[:-1:size] // size).tolist()
        pages.update(page for page, peer in enumerate(mapped) if peer in window)
    return pages


def mend(allocator: Any, in_use: set[int]) -> None:
    """Takes off the full pool's free list what is in use, or is on it twice."""
    pool = full(allocator)
    pool.merge_and_sort_free()
    listed = pool.free_pages.tolist()
    free = [page for page in dict.fromkeys(listed) if page not in in_use]
    if len(free) < len(listed):
        pool.free_pages = torch.tensor(free, dtype=torch.int64, device=pool.free_pages.device)
