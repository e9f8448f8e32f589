"""Speculation on a model with a sliding-window pool. `sglang_slow/test_shadow.py` has more."""

import re

from lab.gaps import particular
from lab.sglang.server import WINDOW, serve
from lab.sglang.speculation import standalone
from tests.sglang.test_scheduler import FAULTS, strike, violations
from tests.sglang.test_traffic import round_of

KV = "lab.sglang.faults.kv"
TWINS = "step_check_", "checksum_reference.py", "loading.py"  # not on a GPU, or not in a step
CASES = {"kept_draft": "spec.rollback", "short_window": "kv.written", "stray_write": "device.slots"}


def test_healthy_traffic_is_silent_and_reads_no_device_and_faults_are_recomputed(tmp_path):
    faults = f"{KV}:install,{KV}:in_speculation,{KV}:spy_on_reads"
    env = FAULTS | {"INFERSAN": "contain", "LAB_FAULT": faults, "SGLANG_SWA_EVICTION_INTERVAL": "4"}
    flags = WINDOW, "--page-size=4", "--chunked-prefill-size=64", *standalone()
    with serve(tmp_path, *flags, kind="mixed", env=env) as server:
        round_of(server, 0, False)
        gaps = {gap["invariant"] for gap in particular(server.report())}
        assert violations(server) == [] and gaps.isdisjoint(CASES.values())
        reads = set(re.findall(r"READ (\S+)", server.log.read_text()))
        # `numpy` fails on a device's tensor, so it only opens a copy that has arrived.
        waits = {read for read in reads if not (read.endswith(":numpy") or read.startswith(TWINS))}
        assert reads and not waits
        for fault in CASES:
            own, _, victim = strike(server, fault, 24)
            assert victim.tokens == server.right(own, 24)
        found = [(each["invariant"], each["action"]) for each in violations(server)]
    assert found == [(rule, "recomputed") for rule in CASES.values()]
