"""Runs a scenario in a forked child: patches and engines die with it, and imports are paid once."""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from typing import IO, Any, NoReturn, TypeVar

from lab.engines.processes import end_group
from lab.engines.versions import VLLM

T = TypeVar("T")

# What starting an engine would import in every child. Not every release has every one.
_HEAVY = (
    "lab.engines.driver",
    "lab.models",
    "lab.models.oracle",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.entrypoints.common.cli_args",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.model_executor.layers.mamba.ops.ssd_combined",
    "vllm.model_executor.models.granitemoehybrid",
    "vllm.model_executor.models.mistral",
    "vllm.model_executor.models.transformers.causal",
    "transformers.models.llama.modeling_llama",
    "transformers.models.ministral.modeling_ministral",
)
_HEAVY_SGLANG = (
    "lab.models",
    "lab.models.oracle",
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "mcp",
    "openai_harmony",
    "transformers.tokenization_mistral_common",
    "transformers.models.llama.modeling_llama",
)


class ChildExited(Exception):
    """The child ended without a result. `code` is its exit status, or minus the signal."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class ChildTraceback(Exception):
    """Carries the child's traceback, as the cause of the exception that it raised."""


def isolated(
    fn: Callable[..., T], *args: Any, env: Mapping[str, str] | None = None, timeout: float = 180
) -> T:
    """Returns `fn(*args)` from a child in which `env` is set and no plugin has loaded yet."""
    preload()
    require_no_plugins()
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile() as channel:
        pid = os.fork()
        if pid == 0:
            _child(functools.partial(fn, *args), env or {}, channel)
        code = _wait(pid, timeout)
        channel.seek(0)
        reply = channel.read()
    if code or not reply:
        raise ChildExited(code)
    value, trace = pickle.loads(reply)
    if trace is not None:
        raise value from ChildTraceback(f"\n{trace}")
    return value


def require_no_plugins() -> None:
    if VLLM:
        engine, loaded = "vLLM", sys.modules["vllm.plugins"].plugins_loaded
    else:
        engine, loaded = "SGLang", sys.modules["sglang.srt.plugins"]._plugins_loaded
    if loaded:
        raise RuntimeError(
            f"{engine}'s plugins are loaded in this process, so a child would ignore its INFERSAN "
            "and LAB_FAULT; build engines and their arguments only inside isolated()"
        )


@functools.cache
def preload() -> None:
    for module in _HEAVY if VLLM else _HEAVY_SGLANG:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not module.startswith(error.name or ""):
                raise
    if VLLM:
        # Checking a model's quantization imports every method.
        from vllm.model_executor.layers.quantization import get_quantization_config

        get_quantization_config("fp8")
    # Otherwise the child's collector walks, and so copies, every page of the imported modules.
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report leaks at exit


def _child(call: Callable[[], object], env: Mapping[str, str], channel: IO[bytes]) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)  # so that the parent can end the engine's workers with it
        os.environ.update(env)
        channel.write(_reply(call))
        channel.flush()
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    finally:
        with contextlib.suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _reply(call: Callable[[], object]) -> bytes:
    try:
        return pickle.dumps((call(), None))
    except SystemExit:
        raise
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            reply = pickle.dumps((error, trace))
            pickle.loads(reply)  # many exceptions can be pickled but not rebuilt
        except Exception:
            reply = pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
        return reply


def _wait(pid: int, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    try:
        # WNOWAIT leaves the child unreaped, so its id cannot be reused before the kill below.
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the child gave no result in {timeout} s")
            time.sleep(0.01)
    finally:
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
        end_group(pid)
    return os.waitstatus_to_exitcode(status)
