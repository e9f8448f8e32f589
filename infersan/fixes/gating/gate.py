"""`infersan.LayerGate`. Standard library only, and in no engine's terms."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

Layer = TypeVar("Layer", bound=Hashable)
Buffer = TypeVar("Buffer")


class LayerGate(Generic[Layer]):
    """Makes every accessor of a pool wait for the load of the layer that it asks for.

        gate = LayerGate(range(num_layers), loader.wait_for_layer)
        pool.keys = gate.guard(pool.keys)
        pool.index_keys = gate.guard(pool.index_keys)

        loader.start()
        with gate:
            model.forward()

    Within the `with` block, `wait` is called exactly once for each of `layers`, in their order:
    when a buffer of that layer or a later one is first fetched, or else as the block ends.
    Outside it nothing waits.
    """

    def __init__(self, layers: Iterable[Layer], wait: Callable[[Layer], object]) -> None:
        self._layers = list(layers)
        self._places = {layer: place for place, layer in enumerate(self._layers)}
        if len(self._places) < len(self._layers):
            raise ValueError("a layer is listed twice")
        self._wait = wait
        self._arrived = len(self._layers)
        self._lock = threading.RLock()
        self._entered = self._waiting = False

    def __enter__(self) -> "LayerGate[Layer]":
        if self._entered:
            raise RuntimeError("the gate is still in use for an earlier load")
        self._entered, self._arrived = True, 0
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        try:
            if kind is None:
                self._through(len(self._layers) - 1)
        finally:
            self._entered, self._arrived = False, len(self._layers)

    def wait(self, layer: Layer) -> None:
        """For code that reaches a layer's memory without fetching it from a guarded list."""
        self._through(self._places[layer])

    def guard(self, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        """A view of `buffers`, one for each layer, whose items wait when they are fetched.

        A loader that runs on another thread must keep `buffers` itself, or it waits for itself.
        """
        if len(buffers) != len(self._layers):
            raise ValueError(f"{len(buffers)} buffers for {len(self._layers)} layers")
        return _Guarded(buffers, self._through)

    def _through(self, place: int) -> None:
        if place < self._arrived:
            return
        with self._lock:
            if self._waiting:  # the loader itself, filling buffers from within `wait`
                return
            self._waiting = True
            try:
                while self._arrived <= place:
                    self._wait(self._layers[self._arrived])
                    self._arrived += 1
            finally:
                self._waiting = False


class _Guarded(Sequence[Buffer]):
    """Not a `list`: C code reads a list's items without asking it."""

    def __init__(self, buffers: Sequence[Buffer], through: Callable[[int], None]) -> None:
        self._buffers = buffers
        self._through = through

    def __len__(self) -> int:
        return len(self._buffers)

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self._buffers))[index]
        self._through(max(places, default=-1) if isinstance(places, range) else places)
        return self._buffers[index]
