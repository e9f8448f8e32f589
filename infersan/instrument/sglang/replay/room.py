"""Finds a replay room in the KV cache, without taking any from the engine.

Its slots stay in the allocators' free lists, so their counts and retractions are as without us.
They are only kept at the back, and are lost when a grant reaches them.
"""

from typing import Any

import torch

from infersan.instrument.hooks import Guard, Row
from infersan.instrument.sglang import table
from infersan.patches import Call, Patch, around, undo


class _FreeList:
    """Grants take from its front. What is freed joins it at either end."""

    def __init__(self, owner: Any, name: str, row: Row, guard: Guard) -> None:
        self._owner, self._name, self._row, self._guard = owner, name, row, guard
        self._page = getattr(owner, "page_size", 1)
        self._frees_to_front = hasattr(owner, "_release_page_ids")
        self._held: Any = None
        self._end = 0  # of those in the list, if nothing is put ahead of them
        self._patches: list[Patch] = []
        self.partners: list[_FreeList] = []  # from which its grants may take as well

    @property
    def _free(self) -> Any:
        return getattr(self._owner, self._name)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def fits(self, tokens: int) -> bool:
        return len(self._free) >= self._pages(tokens)

    def take(self, tokens: int) -> Any:
        """Returns a slot for each, of those that have been free the longest: one that was freed
        too early may still be read."""
        count = self._pages(tokens)
        self._end = len(self._free) if self._frees_to_front else count
        self._held = self._free[self._end - count : self._end].clone()
        hooks = {name: around(self._on_grant) for name in self._row.methods.split()}
        self._patches = self._row.patch(self._owner, **hooks | {"clear": around(self._on_clear)})
        offsets = torch.arange(self._page, device=self._held.device)
        return (self._held[:, None] * self._page + offsets).flatten()[:tokens]

    def release(self) -> None:
        undo(self._patches)
        self._held, self._patches = None, []

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def is_free(self) -> bool:
        """Waits for the device. It is the last word before a replay writes."""
        if self._held is None:
            return False
        end = len(self._free) if self._frees_to_front else self._end
        return bool(torch.equal(self._free[max(0, end - len(self._held)) : end], self._held))

    def _on_grant(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._move_back)
        result = call(*args, **kwargs)
        self._guard(self._after_grant)
        return result

    def _on_clear(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._guard(self.release)
        return call(*args, **kwargs)

    def _move_back(self) -> None:
        free, end = self._free, self._end
        if self._held is not None and not self._frees_to_front and len(free) > end:
            start = end - len(self._held)
            setattr(self._owner, self._name, torch.cat((free[:start], free[end:], free[start:end])))

    def _after_grant(self) -> None:
        self._end = len(self._free)
        for each in self, *self.partners:
            if each._held is not None and len(each._free) < len(each._held):
                each.release()


class Room:
    """Every rank has one. Their free lists are alike, since their schedules are."""

    def __init__(self, allocator: Any, rows: Any, guard: Guard) -> None:
        parts = [allocator]
        if allocator.has_window_pool:
            parts = [allocator.full_attn_allocator, allocator.swa_attn_allocator]
        self._tokens = [_FreeList(each, "free_pages", table.GRANTS, guard) for each in parts]
        self._tokens[0].partners = self._tokens[1:]
        states = [rows.mamba_allocator] * rows.holds_state_slots
        self._states = [_FreeList(each, "free_slots", table.STATES, guard) for each in states]
        self._lists = [*self._tokens, *self._states]
        self.slots: Any = None
        self.window: Any = None  # the slots of its sliding-window layers, if those have their own
        self.state: Any = None

    def fits(self, tokens: int) -> bool:
        return all(e.fits(tokens) for e in self._tokens) and all(e.fits(1) for e in self._states)

    def take(self, tokens: int) -> None:
        self.release()
        if self.fits(tokens):
            self.slots, self.window, *_ = *(each.take(tokens) for each in self._tokens), None
            self.state = next((each.take(1) for each in self._states), None)

    def release(self) -> None:
        for each in self._lists:
            each.release()

    @property
    def is_held(self) -> bool:
        return all(each.is_held for each in self._lists)

    def is_free(self) -> bool:
        return all(each.is_free() for each in self._lists)
