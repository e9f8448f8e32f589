"""`vllm serve`, entered in a fork of this process, so that many servers pay for one import."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from lab import isolate
from lab.engines.processes import detach, end_group, free_port
from lab.engines.server import Server, flags

# What every server would import. Not every release has every one.
_FRONT_END = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl",
)


class _Process(multiprocessing.get_context("fork").Process):
    """With the part of Popen's interface that a `Server` needs."""

    @property
    def returncode(self) -> int | None:
        return self.exitcode

    def poll(self) -> int | None:
        return self.exitcode


@contextlib.contextmanager
def launch(model: str, *cli_args: str, env: Mapping[str, str], log: Path) -> Iterator[Server]:
    """Like `server.serve`, but does not wait for the server to be healthy."""
    _preload()
    if sys.modules["vllm.plugins"].plugins_loaded:
        raise RuntimeError("vLLM's plugins are loaded here, so a fork would ignore its INFERSAN")
    port = free_port()
    command = ["vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", *flags(), *cli_args]
    log.touch()
    process = _Process(target=_serve, args=(command, env, log))
    process.start()
    try:
        yield Server(f"http://127.0.0.1:{port}", process, log)
    finally:
        process.terminate()
        process.join(10)
        process.kill()
        process.join()
        end_group(process.pid)


@functools.cache
def _preload() -> None:
    isolate.preload()
    for module in _FRONT_END:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    gc.freeze()


def _serve(command: list[str], env: Mapping[str, str], log: Path) -> None:
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models import registry

    detach(log)
    os.environ.update({"VLLM_WORKER_MULTIPROC_METHOD": "fork", **env})
    # vLLM inspects a new architecture in a fresh interpreter, to keep CUDA out of this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    sys.argv = command
    main()
