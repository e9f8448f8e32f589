"""What infersan adds to an SGLang server on a GPU, beside what SGLang's own canary adds.

scripts/gpu --sglang ARCHIVE --benchmark sglang:8b
"""

import sys
from functools import partial

from benchmarks import traffic
from lab.gpu.catalog import ON_CPU
from lab.gpu.sglang.sides import servers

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


def body(prompt: list[int], answer: int) -> dict:
    sampling = {"max_new_tokens": answer, "ignore_eos": True, "temperature": 0.7}
    return {"input_ids": prompt, "sampling_params": sampling}


def main() -> int:
    options = traffic.arguments(__doc__)
    with traffic.starting() as alone, servers(traffic.model(options.shape), **SIDES) as started:

        def turn(concurrency: int, side: str) -> float:
            return traffic.post(f"{started[side].url}/generate", concurrency, body, "meta_info")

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
