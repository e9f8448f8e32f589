"""Turns last hidden states into logprobs, a part of the vocabulary at a time.

Each block goes through the model's own forward pass with the decoder replaced by its result, so
that whatever the model does around its head, such as scaling or capping, applies.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from infersan.reference.differences import head_setting
from infersan.reference.network import decoder, failures_not_covered
from infersan.reference.passes import Pass
from infersan.reference.settings import NotCoveredError

_WEIGHTS_AT_A_TIME = 8 << 20
_WORDS_AT_A_TIME = 8192
_ROWS_AT_A_TIME = 512


class Head:
    def __init__(self, model: Any, passes: Sequence[Pass]) -> None:
        self._model, self._output = model, passes[0].output
        self._head = model.get_output_embeddings()
        self._whole = {k: v for k, v in self._head._parameters.items() if v is not None}
        self._hidden = torch.cat([one.output.last_hidden_state for one in passes], dim=1)
        targets = [token for one in passes for token in one.passage.tokens[one.passage.start + 1 :]]
        self._targets = torch.tensor(targets, device=self._hidden.device)
        self._chosen = torch.zeros(len(targets), dtype=torch.float64, device=self._hidden.device)
        self._total = torch.full_like(self._chosen, -torch.inf)

    def parts(self) -> Iterator[tuple[int, int]]:
        words, width = self._whole["weight"].shape
        step = min(_WORDS_AT_A_TIME, _WEIGHTS_AT_A_TIME // width)
        return ((first, min(first + step, words)) for first in range(0, words, step))

    def add(self, first: int, last: int) -> None:
        """Takes in the logits of the tokens `first` to `last`."""
        self._head._parameters.update({k: v.part(first, last) for k, v in self._whole.items()})
        for start in range(0, len(self._targets), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            logits = self._logits(self._hidden[:, rows])
            if logits.shape[1] != last - first:
                raise NotCoveredError("the model's logits are not those of its head alone")
            if first == start == 0:
                self._check_setting(self._hidden[:, rows], logits)
            self._total[rows] = self._total[rows].logaddexp(logits.logsumexp(1).double())
            places = self._targets[rows] - first
            picked = logits.gather(1, places.clamp(0, last - first - 1)[:, None])[:, 0]
            self._chosen[rows] += picked.where((places >= 0) & (places < last - first), 0)

    def logprobs(self) -> torch.Tensor:
        return (self._chosen - self._total).float().cpu()

    def _check_setting(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        setting = head_setting(self._model.config)
        if setting and hidden.dtype == torch.float32 and logits.equal(self._head(hidden)[0]):
            name = type(self._model).__name__
            raise NotCoveredError(f"transformers' {name} ignores the config's {setting}")

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        output = copy.copy(self._output)
        output.last_hidden_state = hidden
        decoder(self._model).forward = lambda *_, **__: output
        tokens = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        with failures_not_covered("run the model's head"):
            return self._model(input_ids=tokens, use_cache=False).logits[0].float()
