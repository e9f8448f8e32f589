"""Writes to pinned memory from a CUDA graph, on a side branch that holds up none of its work.

In line, each write would cost the device microseconds. A node that is no kernel would also take the
graph off the driver's fast way to launch it.
"""

import ctypes
from types import SimpleNamespace

import torch

_NON_BLOCKING, _CAPTURING = 1, 1


class Branch:
    def __init__(self, driver: ctypes.CDLL, device: int, pinned: torch.Tensor) -> None:
        """`pinned` has words of 32 bits, of which the first is 0. Raises `RuntimeError` if a kernel
        cannot write it."""
        self._driver, self._device = driver, device
        self._capture, self._has_forked = 0, False
        handle = ctypes.c_void_p()
        # One from torch's pool may be the engine's too, and would draw its work into the capture.
        if error := driver.cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"no stream, for error {error}")
        self._stream = torch.cuda.ExternalStream(handle.value, device)
        layout = {"shape": pinned.shape, "typestr": "<i4", "data": (pinned.data_ptr(), False)}
        mapped = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
        with torch.inference_mode(False):
            self._words = torch.as_tensor(mapped, device=self._stream.device).unbind()
        self._fill(0, 1)
        self._stream.synchronize()
        if pinned[0] != 1:
            raise RuntimeError("a kernel's write did not reach the host")
        pinned[0] = 0

    def begin(self) -> None:
        """Just after a capture has begun. The branch can be in only one at a time."""
        if not self._has_forked:
            self._capture = self._current_capture()

    def write(self, word: int, number: int) -> None:
        """Once the current stream has come this far, if it is in the capture."""
        if self._capture and self._current_capture() == self._capture:
            self._stream.wait_event(torch.cuda.current_stream(self._device).record_event())
            self._has_forked = True
            self._fill(word, number)

    def end(self) -> None:
        """Just before the capture ends. One that has failed has nothing to join."""
        if (ending := self._current_capture()) not in (0, self._capture):
            return
        if self._has_forked and ending:
            torch.cuda.current_stream(self._device).wait_event(self._stream.record_event())
        self._capture, self._has_forked = 0, False

    def _fill(self, word: int, number: int) -> None:
        with torch.cuda.stream(self._stream):
            self._words[word].fill_(number)

    def _current_capture(self) -> int:
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        status, number = ctypes.c_int(), ctypes.c_uint64()
        self._driver.cuStreamGetCaptureInfo(stream, ctypes.byref(status), ctypes.byref(number))
        return number.value if status.value == _CAPTURING else 0
