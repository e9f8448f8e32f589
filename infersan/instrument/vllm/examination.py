"""Looks at the installed vLLM for `infersan doctor`, in a process of its own and with no model."""

import argparse
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from infersan.fixes.vllm import invariance_policy
from infersan.instrument import examining
from infersan.instrument.examining import Record
from infersan.instrument.vllm import table

# What the hooks mean by these names for a variable.
_CLASSES = {
    "scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "kv_cache_manager": "vllm.v1.core.kv_cache_manager:KVCacheManager",
    "kv_cache_config": "vllm.v1.kv_cache_interface:KVCacheConfig",
    "block_pool": "vllm.v1.core.block_pool:BlockPool",
    "request": "vllm.v1.request:Request",
    "new": "vllm.v1.core.sched.output:NewRequestData",
    "cached": "vllm.v1.core.sched.output:CachedRequestData",
    "model_runner_output": "vllm.v1.outputs:ModelRunnerOutput",
    "vllm_config": "vllm.config:VllmConfig",
    **{
        f"{part}_config": f"vllm.config:{part.title()}Config"
        for part in ("cache", "compilation", "device", "load", "model", "parallel", "scheduler")
    },
}
# Of Starlette, NIXL and torch.
_FOREIGN = (
    "index_fill",
    "add_route",
    "_released",
    "_handle",
    "getXferStatus",
    "initial_seed",
    "fork_rng",
)
_V1_RUNNER = "vllm.v1.worker.gpu_model_runner"


def examine(serve: Sequence[str] = ()) -> Iterator[Record]:
    yield from examining.examine("vllm", table)
    unused = () if _V1_RUNNER in sys.modules else ("runner_v1", "drafter", "seeds")
    yield from examining.look_up_reads("vllm", _CLASSES, _FOREIGN, unused)
    yield {"kind": "doing", "what": "running the self-test"}
    for outcome in importlib.import_module("infersan.instrument.vllm.selftest").run():
        yield {"kind": "selftest", **outcome._asdict()}
    yield {"kind": "doing", "what": "building the server's configuration"}
    yield {"kind": "invariance", **_invariance(serve)}


def _invariance(serve: Sequence[str]) -> Record:
    record: Record = {"on": None, "verdicts": None, "reason": ""}
    try:
        record["on"] = invariance_policy.is_on()
        if record["on"] and serve:
            arguments = _engine_arguments(serve)
            chosen = invariance_policy.sizes_chosen(arguments)
            usage = importlib.import_module("vllm.usage.usage_lib").UsageContext
            # The default token budget differs between a server and a script.
            config = arguments.create_engine_config(usage.OPENAI_API_SERVER)
            record["verdicts"] = [
                found._asdict() for found in invariance_policy.review(config, chosen)
            ]
    except Exception as error:
        record["reason"] = examining.told(error)
    return record


def _engine_arguments(serve: Sequence[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def fail(message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    parser = FlexibleArgumentParser(prog="vllm")
    command = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parser.error = command.error = fail
    words = list(serve[2:] if list(serve[:2]) == ["vllm", "serve"] else serve)
    parsed = parser.parse_args(["serve", *words])
    parsed.model = parsed.model_tag or parsed.model
    return AsyncEngineArgs.from_cli_args(parsed)
