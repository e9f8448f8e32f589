"""What the reference may take of a container."""

import time

import pytest

from infersan.reference import background, headroom
from infersan.reference.settings import Choices

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/pod/container",
    "sys/fs/cgroup/pod/container/memory.max": "max",
    "sys/fs/cgroup/pod/container/cpu.stat": "usage_usec 5\nnr_throttled 3",
    "sys/fs/cgroup/pod/memory.max": 8 * GIB,
    "sys/fs/cgroup/pod/memory.current": 7 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"shmem {GIB}\ninactive_file {GIB}\nactive_file {GIB}",
}
V1 = {  # which shows the container its own cgroup at the top
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu/cpu.stat": "nr_periods 9\nnr_throttled 3",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 6 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("files", "spare", "throttlings"),
    [(V2, 3, 3), (V1, 3, 3), ({"proc/self/cgroup": "0::/"}, 100, 0)],
    ids=["v2", "v1", "no limit"],
)
def test_the_tightest_limit_counts(files, spare, throttlings, tmp_path):
    for name, text in {"proc/meminfo": f"MemAvailable: {100 << 20} kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert headroom.spare_bytes(tmp_path) == spare * GIB
    assert headroom.throttlings(tmp_path) == throttlings


def outcome_of(tmp_path, peak):
    begun = background.Pass(background.Job(tmp_path, [], Choices(), peak))
    deadline = time.monotonic() + 120
    while not begun.outcome and time.monotonic() < deadline:
        time.sleep(0.05)
    return begun.outcome


def test_a_pass_does_not_begin_without_memory_to_spare(tmp_path):
    outcome = outcome_of(tmp_path, 1 << 50)
    assert outcome.may_pass and "GiB of memory to spare" in outcome.reason


def test_a_pass_is_ended_when_memory_runs_short(tmp_path, monkeypatch):
    monkeypatch.setattr(headroom, "spare_bytes", lambda: 0)
    monkeypatch.setattr(background, "_LOOK_SECONDS", 0)
    assert outcome_of(tmp_path, 0).reason == "the container ran short of memory"
