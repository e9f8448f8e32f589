"""One run of `scripts/gpu` with SGLang: python -m lab.gpu.sglang CASE RESULT_FILE."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from lab import models
from lab.gpu.catalog import ON_CPU
from lab.gpu.sglang import faults, ranks, transfers
from lab.gpu.sglang.healthy import healthy
from lab.gpu.sglang.sides import Seen
from lab.models import wide
from lab.sglang import recurrent, server, speculation

_RECURRENT = [
    f"{recurrent.__name__}:{each}" for each in ["install"] * ON_CPU + ["misplaced_states"]
]
CASES: dict[str, Callable[[], Seen]] = {
    "sglang-healthy": lambda: healthy(wide.llama()),
    "sglang-window": lambda: healthy(
        models.tiny("mixed"),
        [server.WINDOW],
        {"short_window": "kv.written"},
        *["lab.sglang.plugin:whole_window"] * (not ON_CPU),
    ),
    "sglang-drafts": lambda: healthy(
        models.tiny("llama"),
        speculation.standalone(),
        {"kept_draft": "spec.rollback", "stray_write": "device.slots"},
        "lab.sglang.faults.kv:in_speculation",
    ),
    "sglang-recurrent": lambda: healthy(
        models.tiny("hybrid"), recurrent.FLAGS, {"shared_state": "state.continuity"}, *_RECURRENT
    ),
    "sglang-audits": faults.audits,
    "sglang-faults": faults.faults,
    "sglang-graphs": faults.graphs,
    "sglang-host-tier": faults.host_tier,
    "sglang-nccl": ranks.two_ranks,
    "sglang-nixl": transfers.nixl_pair,
}


def main(case: str, result_file: str) -> None:
    seen = CASES[case]()
    said = {name: f"{'passed' if ok else 'FAILED'}, {what}" for name, (ok, what) in seen.items()}
    passed = all(ok for ok, _ in seen.values())
    Path(result_file).write_text(json.dumps({"passed": passed, "seen": said, "report": None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
