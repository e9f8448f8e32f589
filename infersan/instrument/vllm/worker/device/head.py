"""Catches a live step's logits, and what the V2 runner samples from them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from infersan.instrument.hooks import Guard
from infersan.instrument.kernels.step_check_layout import Choices
from infersan.instrument.vllm import table
from infersan.patches import Call, unbound


class Head:
    """Calls `look` once in a step that `is_due`: after sampling if that is followed, and otherwise
    after the first logits."""

    def __init__(self, guard: Guard, look: Callable[[Any, Choices | None], None]) -> None:
        self.is_due = self.follows_sampling = False
        self.replayer: Any = None  # if this rank records requests for audits
        self._guard, self._look = guard, look
        self._is_sampling = self._has_grammars = False
        self._seen: tuple[Any, Any, Any] | None = None  # its input, its output, and that unmasked
        self._banned: Any = None

    def follow_logits(self, runner: Any) -> None:
        row, owner = table.V2_LOGITS, getattr(runner, "model_state", None)  # 0.35
        if not hasattr(owner, row.methods):
            row, owner = table.LOGITS, runner.get_model()
        row.patch(owner, partial(self._on_logits, row.methods))

    def follow_sampling(self, runner: Any) -> None:
        self._banned = getattr(runner, "masked_token_ids", None)
        table.V2_TENSORS.patch(runner, sample=self._on_sample)
        self.follows_sampling = True

    def do_without_logits(self, runner: Any) -> None:
        look = self._guard.before(lambda *_, **__: self._look(None, None) if self.is_due else None)
        table.V2_TENSORS.patch(runner, sample=look)

    def _on_logits(self, name: str, call: Call) -> Call:
        cls, alive = unbound(call, name)

        def on_logits(*args: Any, **kwargs: Any) -> Any:
            logits = getattr(cls, name)(alive(), *args, **kwargs)
            if self._is_sampling:
                unmasked = self._guard(self._copy, logits) if self._has_grammars else logits
                self._seen = args, logits, unmasked
            elif self.is_due:
                self._guard(self._look, logits, None)
            return logits

        return on_logits

    def _copy(self, logits: Any) -> Any:
        """Grammars are applied in place, and perhaps to the wrong rows."""
        banned = self._banned
        return logits.clone() if banned is None else logits.index_fill(-1, banned, -torch.inf)

    def _on_sample(self, call: Call) -> Call:
        guard, (cls, alive) = self._guard, unbound(call, "sample")

        def on_sample(*args: Any, **kwargs: Any) -> Any:
            if not (self.is_due and guard.on and len(args) > 2):
                return call(*args, **kwargs)
            self._is_sampling, self._has_grammars = True, args[2] is not None
            try:
                result = cls.sample(alive(), *args, **kwargs)
            finally:
                seen, self._seen, self._is_sampling = self._seen, None, False
            if seen and guard.on:
                try:
                    (picked, *_), logits, unmasked = seen
                    source = args[0], args[1].logits_indices, picked
                    made = result[0].sampled_token_ids, result[1]
                    self._look(unmasked, Choices(*source, logits, *made))
                    if (replayer := self.replayer) and replayer.recordings.running:
                        replayer.record(args[1], picked, unmasked, result)
                except Exception as error:
                    guard.trip(error)
            return result

        return on_sample
