"""What infersan adds to an SGLang server on a GPU, beside what SGLang's own canary adds.

scripts/gpu --sglang ARCHIVE --benchmark sglang:8b

The four servers share the card, and at this shape need 120 GB of it.
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import traffic
from benchmarks.traffic import FULL_LOAD
from lab.faults import patch
from lab.gpu.catalog import ON_CPU
from lab.gpu.sglang.sides import servers

_FLAGS = (
    *("--load-format=dummy", "--skip-tokenizer-init", "--log-level=warning"),
    *(f"--max-running-requests={FULL_LOAD}", f"--max-total-tokens={FULL_LOAD * 320}"),
    f"--cuda-graph-max-bs-decode={FULL_LOAD}",
    *("--cuda-graph-bs-decode", *map(str, (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 224, 256))),
    "--sleep-on-idle",  # or those that wait for their turn would each spin on a core
    "--disable-prefill-cuda-graph",  # the canary does not work with them
)
_STEADY = {"LAB_FAULT": "benchmarks.gpu_sglang:steady"}
SIDES = {
    "off": (_FLAGS, {"INFERSAN": "0"}),
    "report": (_FLAGS, {"INFERSAN": "1", **_STEADY}),
    "contain": (_FLAGS, {"INFERSAN": "contain", **_STEADY}),
    **({} if ON_CPU else {"canary": ((*_FLAGS, "--kv-canary=log"), {"INFERSAN": "0"})}),
}


def steady() -> None:
    """As a server that has been busy for a while: the audits' credit from start-up is spent, and no
    replay is free. Between turns it would run in another side's time."""

    @patch("infersan.instrument.replay.budget:Budget.__init__")
    def _(build, budget, args, kwargs):
        build(*args, **kwargs)
        budget.credit = 0

    from infersan.instrument.sglang.replay import turns

    turns._IDLE_SECONDS = math.inf


def body(prompt: list[int], answer: int) -> dict:
    sampling = {"max_new_tokens": answer, "ignore_eos": True, "temperature": 0.7}
    return {"input_ids": prompt, "sampling_params": sampling}


def main() -> int:
    options = traffic.arguments(__doc__)
    with traffic.starting() as alone, servers(traffic.model(options.shape), **SIDES) as started:

        def turn(concurrency: int, side: str) -> float:
            return traffic.post(f"{started[side].url}/generate", concurrency, body, "meta_info")

        with ThreadPoolExecutor() as pool:  # kernels are compiled for shapes as they come
            for concurrency in [*traffic.LOADS][:3]:
                [*pool.map(partial(turn, concurrency), started)]
        alone()
        for concurrency in traffic.LOADS:
            result = traffic.compare([*started], partial(turn, concurrency), options.seconds)
            print(f"sglang:{options.shape}, {concurrency} at a time: {result}", flush=True)
        reports = [started[side].report() for side in ("report", "contain")]
    for report in reports:
        print({key: report[key] for key in ("checks", "audits", "violations_seen", "errors")})
    return int(any(report["violations"] or report["errors"] for report in reports))


if __name__ == "__main__":
    sys.exit(main())
