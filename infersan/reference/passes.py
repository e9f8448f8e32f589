"""One passage's way through the decoder, and the rows that are kept of it."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from infersan.events.replay import EMBEDDED
from infersan.reference import network
from infersan.reference.settings import Passage

Reduce = Callable[[torch.Tensor], NDArray[Any]]


class _DecodedError(Exception):
    """Ends a forward pass before the head, whose logits would not fit in memory."""


class Pass:
    def __init__(self, model: Any, passage: Passage, device: str, reduce: Reduce | None) -> None:
        self.passage = passage
        self.output: Any = None  # the decoder's, with only the scored rows
        self.modules: dict[str, NDArray[Any]] = {}
        self._model, self._reduce = model, reduce
        self._tokens = torch.tensor([passage.tokens[:-1]], device=device)

    def __call__(self) -> None:
        with (
            torch.no_grad(),
            network.failures_not_covered("run the model"),
            contextlib.suppress(_DecodedError),
        ):
            self._model(input_ids=self._tokens, use_cache=False)

    def decoded(self, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state[:, self.passage.start :].clone()
        self.output = output
        raise _DecodedError

    def ended(self, name: str, output: Any) -> None:
        while isinstance(output, tuple | list) and output:
            output = output[0]
        length = self._tokens.shape[1]
        if self._reduce is None or not torch.is_tensor(output) or length not in output.shape:
            return
        if output.ndim > 2 and output.shape[0] == 1:
            output = output[0]
        rows = output.movedim(output.shape.index(length), 0)[self.passage.start :]
        self.modules.pop(name, None)
        # A copy, since the model may go on to change its output in place.
        self.modules[name] = self._reduce(rows.reshape(len(rows), -1).to(torch.float32, copy=True))


def observe(model: Any, current: Callable[[], Pass], modules: bool) -> list[Any]:
    """Hooks the decoder's end, and with `modules` each module's. Returns the hooks' handles."""
    decoder = network.decoder(model)
    handles = [decoder.register_forward_hook(lambda _, __, output: current().decoded(output))]
    if not modules:
        return handles

    def ended(name: str, _: Any, __: Any, output: Any) -> None:
        current().ended(name, output)

    def began(_: Any, inputs: Any) -> None:
        current().ended(EMBEDDED, inputs)

    handles.append(network.layers(model)[0].register_forward_pre_hook(began))
    inner = {module for layer in network.layers(model) for module in layer.modules()}
    for name, module in model.named_modules():
        # What runs inside the experts sees only some of the tokens.
        if (module in inner or module._parameters) and ".experts." not in name:
            handles.append(module.register_forward_hook(partial(ended, name)))
    return handles
