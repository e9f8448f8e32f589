"""Reads the addresses that a CUDA graph holds, from its kernels' arguments in the driver."""

import functools
import itertools
from ctypes import POINTER, c_size_t, c_void_p, cast, string_at
from typing import Any

import numpy as np

_BUFFER, _BUFFER_SIZE = 1, 2  # keys in a launch's `extra`
_LOWEST, _HIGHEST = 1 << 32, 1 << 57


class DriverError(Exception):
    """cuda-bindings is missing, or the driver is not NVIDIA's, or is older than 12.4."""


def captured_by(stream: int) -> Any:
    """The sorted 64-bit words that look like addresses, in the graph that `stream` is capturing.

    Padding in an argument may hold a stale address, so some are not really read.
    """
    try:
        from cuda.bindings import driver

        status, _, graph, *_ = _checked(driver.cuStreamGetCaptureInfo(stream))
        if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            raise DriverError
        _, count = _checked(driver.cuGraphGetNodes(graph))
        data = []
        for node in _checked(driver.cuGraphGetNodes(graph, count))[0]:
            (kind,) = _checked(driver.cuGraphNodeGetType(node))
            if kind == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                error, launch = driver.cuGraphKernelNodeGetParams(node)
                data += [] if error else _arguments(driver, launch)
    except (ImportError, RuntimeError) as error:  # the latter if the driver lacks a function
        raise DriverError from error
    words = np.frombuffer(b"".join(data), np.uint64)
    return np.unique(words[(words >= _LOWEST) & (words < _HIGHEST)]).astype(np.int64)


def _arguments(driver: Any, launch: Any) -> list[bytes]:
    """The bindings give `kernelParams` and `extra` as the bare addresses of pointer arrays."""
    if arguments := cast(launch.kernelParams, POINTER(c_void_p)):
        function = int(launch.func)
        ask = driver.cuFuncGetParamInfo if function else driver.cuKernelGetParamInfo
        sizes = enumerate(_sizes(ask, function or int(launch.kern)))
        return [string_at(arguments[i], size) for i, size in sizes if size and arguments[i]]
    pairs, extra, at = cast(launch.extra, POINTER(c_void_p)), {}, 0
    while pairs and pairs[at]:
        extra[pairs[at]] = pairs[at + 1]
        at += 2
    if not (extra.get(_BUFFER) and extra.get(_BUFFER_SIZE)):
        return []
    return [string_at(extra[_BUFFER], c_size_t.from_address(extra[_BUFFER_SIZE]).value // 8 * 8)]


@functools.cache
def _sizes(ask: Any, handle: int) -> list[int]:
    """Of each argument, rounded down to whole words. The driver refuses an index past the last."""
    answers = (ask(handle, index) for index in range(4096))
    return [size // 8 * 8 for _, _, size in itertools.takewhile(lambda a: not a[0], answers)]


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise DriverError(result[0])
    return result[1:]
