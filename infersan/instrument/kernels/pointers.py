"""Reads the addresses that a CUDA graph holds, from its kernels' arguments in the driver."""

import ctypes
import functools
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

import numpy as np

_KERNEL_NODE, _CAPTURING = 0, 1
_BUFFER, _BUFFER_SIZE = 1, 2  # keys in a launch's `extra`
_MOST_ARGUMENTS = 4096
_LOWEST, _HIGHEST = 1 << 32, 1 << 57


class DriverError(Exception):
    """The driver is not NVIDIA's, or is older than 12.4."""


class _Launch(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("dimensions", c_uint * 7),
        ("arguments", POINTER(c_void_p)),
        ("extra", POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


@functools.cache
def _driver() -> Any:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        for name in ("cuStreamGetCaptureInfo_v2", "cuFuncGetParamInfo", "cuKernelGetParamInfo"):
            getattr(driver, name)
    except (OSError, AttributeError) as error:
        raise DriverError from error
    return driver


def captured_by(stream: int) -> Any:
    """The sorted 64-bit words that look like addresses, in the graph that `stream` is capturing.

    Padding in an argument may hold a stale address, so some are not really read.
    """
    driver, status, graph = _driver(), c_int(), c_void_p()
    information = byref(status), byref(c_ulonglong()), byref(graph), None, None
    _check(driver.cuStreamGetCaptureInfo_v2(c_void_p(stream), *information))
    if status.value != _CAPTURING:
        raise DriverError
    count = c_size_t()
    _check(driver.cuGraphGetNodes(graph, None, byref(count)))
    nodes = (c_void_p * count.value)()
    if count.value:
        _check(driver.cuGraphGetNodes(graph, nodes, byref(count)))
    kind, launch, data = c_int(), _Launch(), []
    for node in map(c_void_p, nodes):
        _check(driver.cuGraphNodeGetType(node, byref(kind)))
        if kind.value == _KERNEL_NODE and not driver.cuGraphKernelNodeGetParams_v2(
            node, byref(launch)
        ):
            data += _arguments(launch)
    words = np.frombuffer(b"".join(data), np.uint64)
    return np.unique(words[(words >= _LOWEST) & (words < _HIGHEST)]).astype(np.int64)


def _arguments(launch: _Launch) -> list[bytes]:
    if launch.arguments:
        arguments = launch.arguments
        sizes = _wide_arguments(launch.function, launch.kernel)
        return [ctypes.string_at(arguments[i], size) for i, size in sizes if arguments[i]]
    extra, at = {}, 0
    while launch.extra and launch.extra[at]:
        extra[launch.extra[at]] = launch.extra[at + 1]
        at += 2
    if not (extra.get(_BUFFER) and extra.get(_BUFFER_SIZE)):
        return []
    size = c_size_t.from_address(extra[_BUFFER_SIZE]).value
    return [ctypes.string_at(extra[_BUFFER], size // 8 * 8)]


@functools.cache
def _wide_arguments(function: int | None, kernel: int | None) -> list[tuple[int, int]]:
    """The index and size of each argument that is large enough to hold an address."""
    ask = _driver().cuFuncGetParamInfo if function else _driver().cuKernelGetParamInfo
    handle, offset, size, found = c_void_p(function or kernel), c_size_t(), c_size_t(), []
    for index in range(_MOST_ARGUMENTS):
        if ask(handle, c_size_t(index), byref(offset), byref(size)):  # past the last
            break
        if size.value >= 8:
            found.append((index, size.value // 8 * 8))
    return found


def _check(code: int) -> None:
    if code:
        raise DriverError(code)
