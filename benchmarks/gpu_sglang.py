"""What infersan adds to an SGLang server on a GPU, beside what SGLang's own canary adds.

scripts/gpu --sglang ARCHIVE --benchmark sglang:8b
"""

import argparse
import asyncio
import os
import sys
import time
from functools import partial

import aiohttp

from benchmarks import traffic
from lab.gpu.command import ON_CPU
from lab.gpu.sglang import servers

LOADS = [*traffic.LOADS][:3]
_FLAGS = (
    *("--load-format=dummy", "--skip-tokenizer-init", "--log-level=warning"),
    *(f"--max-running-requests={LOADS[-1]}", f"--max-total-tokens={LOADS[-1] * 480}"),
    *("--cuda-graph-bs-decode", *["1", "2", "4", "8", "16", "32", "48", "64", "96", "128"]),
    "--disable-prefill-cuda-graph",  # the canary does not work with them
)
SIDES = {
    "off": (_FLAGS, {"INFERSAN": "0"}),
    "report": (_FLAGS, {"INFERSAN": "1"}),
    **({} if ON_CPU else {"canary": ((*_FLAGS, "--kv-canary=log"), {"INFERSAN": "0"})}),
}


async def serve(url: str, concurrency: int) -> float:
    salt = os.urandom(8).hex()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=concurrency)) as session:

        async def ask(prompt: list[int], answer: int) -> None:
            sampling = {"max_new_tokens": answer, "ignore_eos": True, "temperature": 0.7}
            body = {"input_ids": prompt, "sampling_params": sampling, "cache_salt": salt}
            async with session.post(f"{url}/generate", json=body) as reply:
                assert (await reply.json())["meta_info"]["completion_tokens"] == answer

        asked, began = traffic.requests(concurrency), time.perf_counter()
        await asyncio.gather(*(ask(*each) for each in asked))
        return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=traffic.SHAPES)
    parser.add_argument("--seconds", type=float, default=30, help="for each concurrency")
    options = parser.parse_args()
    with traffic.starting() as alone, servers(traffic.model(options.shape), **SIDES) as started:

        def turn(concurrency: int, side: str) -> float:
            return asyncio.run(serve(started[side].url, concurrency))

        for side in started:
            turn(LOADS[-1], side)
        alone()
        for concurrency in LOADS:
            result = traffic.compare([*started], partial(turn, concurrency), options.seconds)
            print(f"sglang:{options.shape}, {concurrency} at a time: {result}", flush=True)
        report = started["report"].report()
    print({key: report[key] for key in ("checks", "violations_seen", "errors", "not_covered")})
    return int(bool(report["violations"] or report["errors"]))


if __name__ == "__main__":
    sys.exit(main())
