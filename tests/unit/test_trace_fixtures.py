"""The released format-1 traces, whole and damaged, through every reading command."""

import json
import shutil
import struct
import subprocess
from collections import Counter

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings

from infersan.records import Decodes
from infersan.trace.format import MARKER, pack_frame, scan_frames
from infersan.trace.reader import read
from tests.unit import damage
from tests.unit.damage import Files, command
from tests.unit.traces import record_run, start, step, violation

# Runs, steps, checks, Perfetto's events, violations, and the records of each kind.
WHOLE = {
    # As the release that wrote each of these five reads it.
    "77ce135-preemption": (
        *(1, 20, 150, 97, ["kv.written"]),
        {"admitted": 7, "step": 23, "forward": 20},
    ),
    "77ce135-skipped": (
        *(1, 10, 339, 201, ["collective.sequence", "step.progress", "collective.stall"]),
        {"admitted": 5, "step": 11, "forward": 18, "collective": 106},
    ),
    "a3a553a-preemption": (
        *(1, 24, 168, 107, ["kv.written"]),
        {"admitted": 7, "step": 27, "forward": 24},
    ),
    "a3a553a-skipped": (
        *(1, 10, 327, 198, ["collective.sequence", "collective.stall", "step.progress"]),
        {"forward": 18, "collective": 106, "admitted": 5, "step": 11},
    ),
    "a3a553a-nixl": (
        *(2, 36, 878, 659, ["transfer.order"]),
        {"gap": 4, "admitted": 8, "step": 92, "forward": 68, "transfer": 27, "collective": 384},
    ),
    "experts": (1, 12, 558, 511, [], {"admitted": 4, "step": 16, "forward": 18, "collective": 423}),
    "nixl": (
        *(2, 36, 885, 656, ["transfer.order"]),
        {"admitted": 8, "step": 91, "forward": 68, "transfer": 26, "collective": 384, "gap": 4},
    ),
    "preemption": (1, 20, 148, 97, ["kv.written"], {"admitted": 7, "step": 23, "forward": 20}),
    "skipped": (
        *(1, 9, 311, 183, ["collective.sequence", "step.progress", "collective.stall"]),
        {"admitted": 5, "step": 10, "forward": 16, "collective": 94},
    ),
    "stages": (1, 0, 1895, 1446, ["stage.sizes"], {"collective": 1427}),
}


@pytest.mark.parametrize("name", WHOLE)
def test_every_command_reads_a_released_trace_whole(name, tmp_path):
    runs, steps, checks, events, rules, records = WHOLE[name]
    folder, out = tmp_path / "traces", tmp_path / "out"
    folder.mkdir()
    subprocess.run(["tar", "xf", damage.FIXTURES / f"{name}.tar.xz", "-C", folder], check=True)

    code, text = command("report", "--json", folder)
    report = json.loads(text)
    assert (code, report["format"], report["problems"]) == (int(bool(rules)), 1, [])
    assert (report["steps"], sum(report["checks"].values())) == (steps, checks)
    assert [each["invariant"] for each in report["violations"]] == rules
    listed = json.loads(command("list", "--json", folder)[1])["runs"]
    assert (len(listed), sum(run["steps"] for run in listed)) == (runs, steps)
    assert command("export", "-f", "jsonl", folder, "-o", out)[0] == 0
    kinds = Counter(json.loads(line)["kind"] for line in out.read_text().splitlines())
    del kinds["process"], kinds["counter"]
    assert kinds == Counter(records, run=runs, violation=len(rules))
    assert command("export", "-f", "perfetto", folder, "-o", out)[0] == 0
    assert len(json.loads(out.read_text())["traceEvents"]) == events
    code, text = command("view", folder, "-o", out)
    assert (code, f" {len(rules)} violation" in text, "damaged" in text) == (0, True, False)
    assert f"infersan_steps_total {steps}.0".encode() in damage.follow(folder)
    shutil.rmtree(folder)  # a killed process's file has 20 MiB


@settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[*HealthCheck],
)
@given(damage.damaged(("nixl", "skipped")))
def test_no_damage_stops_a_command(files):
    damage.read_with_everything(files)


def test_a_region_of_false_frame_starts_is_read_in_one_pass():
    false_start = MARKER + struct.pack("<II", 4 << 20, 0)
    data = false_start * 100_000 + bytes(4 << 20) + pack_frame(b"whole")
    assert [bytes(payload) for _, payload in scan_frames(data)] == [b"whole"]


def test_a_huge_file_that_is_no_trace_is_not_read_whole(tmp_path):
    with (tmp_path / "huge.infersan").open("wb") as file:
        file.truncate(1 << 40)
    code, text = command("report", tmp_path)
    (tmp_path / "huge.infersan").unlink()
    assert (code, "not a trace" in text) == (2, True)


def test_a_violation_with_a_sound_checksum_and_unsound_fields_is_owned_up_to(tmp_path):
    record_run(tmp_path, violation(step="seven"))
    code, text = command("report", tmp_path)
    assert (code, "some violations are damaged" in text) == (2, True)


def test_a_record_that_would_unfold_into_billions_of_rows_is_damage(tmp_path):
    writer, many = start(tmp_path, max_bytes=1 << 30), [1] * 100_000
    writer.write(Decodes(0, 1, many, many, many, []))
    writer.write(step(2))
    writer.close()
    (run,) = read(tmp_path)
    assert list(run.records()) == [step(2)]
    assert "ring are damaged" in run.problems[0]


def test_a_group_that_claims_thousands_of_ranks_is_still_shown(tmp_path):
    run = damage.traces("stages")
    for trace in run.values():
        journal = bytearray(trace.regions["collectives"])
        listings = [msgspec.msgpack.decode(p) for _, p in scan_frames(journal[damage.DIRECTORY])]
        listing = next(each for each in listings if each[2])
        listing[2][1] = list(range(5000))
        journal[damage.DIRECTORY] = pack_frame(msgspec.msgpack.encode(listing)).ljust(
            16 << 10, b"\0"
        )
        trace.regions["collectives"] = bytes(journal)
    Files({path: trace.pack() for path, trace in run.items()}).write(tmp_path / "traces")
    assert command("view", tmp_path / "traces", "-o", tmp_path / "page.html")[0] == 0
    assert (tmp_path / "page.html").stat().st_size < 1 << 20
