"""Takes the fixtures' real traces apart, damages them, and reads them with every command."""

import contextlib
import functools
import io
import json
import os
import struct
import tarfile
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from zlib import crc32

import msgspec
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest

from infersan.cli import main
from infersan.dashboards.metrics import health, series
from infersan.dashboards.metrics.prometheus import TraceCollector
from infersan.dashboards.text import describe
from infersan.trace.follower import Follower
from infersan.trace.format import lay_out, pack_frame, read_header, scan_frames

FIXTURES = Path(__file__).parents[1] / "fixtures" / "traces"
NAMES = sorted(path.name.partition(".")[0] for path in FIXTURES.glob("*.tar.xz"))
DIRECTORY = slice(8 << 10, 24 << 10)  # of the journal


@dataclass
class Trace:
    """A file without the zeros at the end of each region."""

    header: dict
    regions: dict[str, bytes]
    places: dict = field(default_factory=dict)  # claims that replace regions' true places

    def pack(self) -> bytes:
        places = lay_out({name: len(data) for name, data in self.regions.items()})
        text = json.dumps({"regions": places | self.places, **self.header}).encode()
        preamble = struct.pack("<8sIII", b"INFERSAN", 1, len(text), crc32(text))
        return b"".join([preamble, text, *self.regions.values()])


@functools.cache
def _taken_apart(name: str) -> dict[str, tuple[str, dict[str, bytes]]]:
    traces = {}
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        for member in (each for each in archive if each.isfile()):
            file = io.BytesIO(archive.extractfile(member).read())
            header = msgspec.to_builtins(read_header(file))
            regions = {}
            for region, (_, size) in header.pop("regions").items():
                data = file.read(size)
                # A frame or an entry may itself end in zeros.
                regions[region] = data[: len(data.rstrip(b"\0")) + 64]
            traces[member.name] = json.dumps(header), regions
    return traces


def traces(name: str) -> dict[str, Trace]:
    parts = _taken_apart(name).items()
    return {path: Trace(json.loads(header), dict(regions)) for path, (header, regions) in parts}


NUMBERS = st.sampled_from(
    [
        0,
        1,
        -1,
        2,
        255,
        4096,
        1 << 31,
        1 << 32,
        1 << 40,
        1 << 53,
        (1 << 63) - 1,
        -(1 << 63),
        (1 << 64) - 1,
    ]
)
TEXTS = st.sampled_from(
    ["", '"', "\0\x1b[2J\n", "a/b/c", "tp:0", "x" * 20_000, "pulse/limit", "lost/x"]
)
ANYTHING = st.sampled_from([None, 0.5, float("nan"), [], [[]], {}, "text", 7])


def _spoil(draw, value):
    """Mostly keeps the type, or the decoder would turn nearly everything away."""
    if draw(st.integers(0, 19)) == 7:
        return draw(ANYTHING)
    if isinstance(value, dict) and value:
        key = draw(st.sampled_from(sorted(value)))
        return value | {key: _spoil(draw, value[key])}
    if isinstance(value, list):
        way = draw(st.integers(0, 9))
        if not value or way == 7:
            return draw(st.lists(NUMBERS, max_size=3))
        if way == 8:
            return list(range(1500)) if isinstance(value[0], int) else value * 40
        at = draw(st.integers(0, len(value) - 1))
        return [*value[:at], _spoil(draw, value[at]), *value[at + 1 :]]
    return draw(TEXTS if isinstance(value, str) else NUMBERS)


def _spoil_frames(draw, data: bytes) -> bytes:
    payloads = [bytes(payload) for _, payload in scan_frames(data)]
    for _ in range(draw(st.integers(1, 4)) if payloads else 0):
        at, way = draw(st.integers(0, len(payloads) - 1)), draw(st.integers(0, 9))
        payload = payloads[at]
        if way == 7:  # an array, a text or a map that claims four billion items
            cut = draw(st.integers(0, len(payload)))
            claim = draw(st.sampled_from([b"\xdd", b"\xdb", b"\xdf"])) + b"\xff" * 4
            payloads[at] = payload[:cut] + claim + payload[cut:]
        elif way == 8:
            payloads[at:at] = [payload] * 50
        else:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                value = msgspec.msgpack.decode(msgspec.msgpack.decode(payload, type=msgspec.Raw))
                payloads[at] = msgspec.msgpack.encode(_spoil(draw, value))
    return b"".join(map(pack_frame, payloads))


def _spoil_bytes(draw, data: bytes, start: int = 0) -> bytes:
    at = draw(st.integers(min(start, len(data)), len(data)))
    noise = draw(st.binary(min_size=1, max_size=24) | st.just(b"\xff" * 64))
    return data[:at] + noise + data[at + len(noise) :]


def _damage(draw, trace: Trace) -> None:
    """Checksums stay valid."""
    regions = trace.regions
    what = draw(
        st.sampled_from(
            [
                *["ring"] * 4,
                "violations",
                "violations",
                "notes",
                "names",
                "counters",
                "header",
                "places",
                "directory",
                "directory",
                "lanes",
            ]
        )
    )
    journal = regions["collectives"]
    if what == "header":
        trace.header = trace.header | {
            key: _spoil(draw, trace.header[key])
            for key in [draw(st.sampled_from(["run", "info", "started", "ended"]))]
        }
    elif what == "places":
        trace.places[draw(st.sampled_from(sorted(regions)))] = [draw(NUMBERS), draw(NUMBERS)]
    elif what == "counters":
        regions[what] = _spoil_bytes(draw, regions[what])
    elif what == "lanes":
        regions["collectives"] = _spoil_bytes(draw, journal, DIRECTORY.stop)
    elif what == "directory":
        size = DIRECTORY.stop - DIRECTORY.start
        listings = _spoil_frames(draw, journal[DIRECTORY])[:size].ljust(size, b"\0")
        regions["collectives"] = journal[: DIRECTORY.start] + listings + journal[DIRECTORY.stop :]
    else:
        regions[what] = _spoil_frames(draw, regions[what])


@st.composite
def damaged(draw, names=tuple(NAMES)) -> "Files":
    run = traces(draw(st.sampled_from(names)))
    victims = st.sampled_from(sorted(run))
    for _ in range(draw(st.integers(1, 5))):
        _damage(draw, run[draw(victims)])
    files = Files({path: trace.pack() for path, trace in run.items()})
    victim, way = draw(victims), draw(st.integers(0, 7))
    if way == 5:
        files[victim] = _spoil_bytes(draw, files[victim])
    elif way == 6:
        files[victim] = files[victim][: draw(st.integers(0, len(files[victim])))]
    return files


class Files(dict[str, bytes]):
    def __repr__(self) -> str:
        return f"Files({sorted(self)})"

    def write(self, folder: Path) -> Path:
        for name, data in self.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder


def command(*words) -> tuple[int, str]:
    """Its exit code, and all that it printed."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        code = main(list(map(str, words)))
    return code, text.getvalue()


def follow(folder: Path) -> bytes:
    """What `infersan watch` does with each look. Returns its /metrics."""
    follower, registry = Follower(folder, past=True), CollectorRegistry()
    runs, _ = follower.look()
    health.judge(runs)
    assert all(describe(violation) for run in runs for violation in run.violations)
    registry.register(TraceCollector(lambda: series.sample(follower)))
    return generate_latest(registry)


def read_with_everything(files: Files) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = files.write(Path(scratch, "traces"))
        code, text = command("report", folder)
        assert code in (0, 1, 2, 3)
        assert all(line.isprintable() for line in text.split("\n"))
        assert code != 2 or "Damaged or unreadable" in text
        assert json.loads(command("report", "--json", folder)[1])["runs"]
        assert command("list", folder)[0] == 0
        for words in ("view",), ("export", "-f", "jsonl"), ("export", "-f", "perfetto"):
            assert command(*words, folder, "-o", os.path.join(scratch, "out"))[0] == 0
            assert os.path.getsize(os.path.join(scratch, "out")) < 200 << 20
        assert follow(folder)
