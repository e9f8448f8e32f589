import json
import struct

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infersan.dashboards.report import render, summarize
from infersan.records import Gap, Record
from infersan.trace.reader import read
from tests.unit.traces import record_run, start, step, violation


def test_unknown_kinds_and_extra_fields_are_skipped(tmp_path):
    class Unknown(Record, tag="from-the-future"):
        value: int

    class Longer(Gap, tag="gap"):
        extra: str = ""

    writer = start(tmp_path)
    writer.write(Unknown(1))
    writer.keep(Unknown(1))
    writer.write(Longer("rule", "why", extra="new"))
    writer.close()
    (run,) = read(tmp_path)
    assert (list(run.records()), run.problems) == ([Gap("rule", "why")], [])


def test_a_newer_format_says_so(tmp_path):
    file = record_run(tmp_path, violation())
    data = file.read_bytes()
    file.write_bytes(data[:8] + struct.pack("<I", 2) + data[12:])
    (run,) = read(tmp_path)
    assert (run.violations, list(run.records())) == ([], [])
    assert "format 2 is newer" in run.problems[0]


def test_the_header_describes_the_records_as_documented(tmp_path):
    data = record_run(tmp_path).read_bytes()
    magic, version, length, _ = struct.unpack_from("<8sIII", data)
    header = json.loads(data[20 : 20 + length])
    assert (magic, version, header["format"]) == (b"INFERSAN", 1, 1)
    ring = 20 + length + header["regions"]["ring"][0]
    _, size, _ = struct.unpack_from("<4sII", data, ring)
    position, (kind, *values) = msgspec.msgpack.decode(data[ring + 12 : ring + 12 + size])
    assert position == 0
    assert dict(zip(header["schema"][kind], values, strict=True)) == msgspec.structs.asdict(step(0))


def test_a_truncated_file_gives_what_is_left(tmp_path):
    file = record_run(tmp_path, violation())
    file.write_bytes(file.read_bytes()[:-5])
    (run,) = read(tmp_path)
    assert (run.violations, list(run.records())) == ([violation()], [step(n) for n in range(9)])
    assert "truncated" in run.problems[0]


def test_violations_outlive_the_header(tmp_path):
    file = record_run(tmp_path, violation())
    file.write_bytes(bytes(100) + file.read_bytes()[100:])
    (run,) = read(tmp_path)
    assert (run.id, run.violations, len(list(run.records()))) == ("run", [violation()], 10)
    assert "header is damaged" in run.problems[0]


@pytest.mark.parametrize("victim", ["early", "final"])
def test_a_damaged_violation_is_owned_up_to_and_costs_no_other(tmp_path, victim):
    file = record_run(tmp_path, violation("early"), violation("final"))
    file.write_bytes(file.read_bytes().replace(victim.encode(), victim.upper().encode()))
    (run,) = read(tmp_path)
    assert {each.id for each in run.violations} == {"early", "final"} - {victim}
    assert "violations are damaged" in run.problems[0]


def test_a_torn_record_in_the_ring_is_skipped(tmp_path):
    file = record_run(tmp_path)
    torn = msgspec.msgpack.encode(step(4))
    file.write_bytes(file.read_bytes().replace(torn, bytes(len(torn))))
    (run,) = read(tmp_path)
    assert [record.step for record in run.records()] == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert "ring are damaged" in run.problems[0]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    file = record_run(tmp_path_factory.mktemp("fuzz"), violation(), Gap("kv.identity", "why"))
    return file, file.read_bytes()


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_damage_never_raises_invents_a_record_or_hides_a_violation(sample, data):
    file, original = sample
    damaged = bytearray(original)
    offsets = st.integers(0, len(original))
    edits = st.tuples(offsets, st.integers(0, 16), st.binary(max_size=16), st.booleans())
    for offset, removed, inserted, in_place in data.draw(st.lists(edits, max_size=4)):
        damaged[offset : offset + (len(inserted) if in_place else removed)] = inserted
    file.write_bytes(damaged[: data.draw(st.none() | offsets)])

    (run,) = read(file)
    summary = summarize([run])
    assert all(record == step(record.step) for record in run.records())
    assert run.violations == [violation()] or (not run.violations and not summary["complete"])
    assert json.dumps(summary)
    assert render([run], summary)
