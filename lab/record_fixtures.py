"""Records the traces in tests/fixtures/traces on real engines.

scripts/engine vllm-0.36 python -m lab.record_fixtures [NAME...]
"""

import argparse
import io
import socket
import tarfile
import tempfile
from pathlib import Path

from infersan.trace import journal
from infersan.trace.format import SUFFIX, read_header
from lab.afd import cluster
from lab.afd.setup import Setup
from lab.engines import disaggregated, hosts, parallel
from lab.isolate import isolated
from lab.scenarios import defects, nixl_transfers

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures" / "traces"
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[31m\u202e<!channel>"
_POSE = slice(64, 8 << 10)  # of the journal: a Python stack, with this machine's paths


def preemption(folder: Path) -> None:
    """A defect of unmodified vLLM 0.35, contained."""
    env = {"INFERSAN": "contain", "INFERSAN_DIR": str(folder)}
    isolated(defects.priority_preemption, env=env, timeout=300)


def skipped(folder: Path) -> None:
    """Rank 1 of 2 leaves out an all-reduce, and the server hangs until it is killed."""
    env = {"INFERSAN": "1", "INFERSAN_STALL_SECONDS": "5"}
    with parallel.engine(folder, parallel.TP, env=env) as engine:
        engine.wrong_answers()
        engine.provoke("victim-skipped", "collective.stall")


def nixl(folder: Path) -> None:
    """The decode server reports a read as done before it is, for a request with a hostile id."""
    decode = disaggregated.Options(args=[parallel.TP])
    with disaggregated.pair(folder, env={"INFERSAN": "contain"}, decode=decode) as pair:
        for name in ("chat-1", "chat-2", f"early_completion{HOSTILE}", "chat-3"):
            nixl_transfers.plain(pair, name)


def stages(folder: Path) -> None:
    """Two stages of unequal size, on a transport that assumes an equal stride."""
    cluster.run(Setup(), traces=folder)


def experts(folder: Path) -> None:
    """A healthy server of two data-parallel engines. Needs what `lab.engines.hosts` needs."""
    flags, env = (*parallel.DP, parallel.EP), {"INFERSAN": "1"}
    with (
        hosts.alone() as host,
        host.entered(),
        parallel.engine(folder, *flags, kind="moe", env=env) as engine,
    ):
        engine.wrong_answers()
        engine.stop()


def pack(folder: Path, target: Path) -> None:
    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(folder.rglob(f"*{SUFFIX}")):
            with path.open("rb") as file:
                regions, body = read_header(file).regions, file.tell()
            data = bytearray(path.read_bytes())
            offset, length = regions.get(journal.REGION, (0, 0))
            pose = memoryview(data)[body + offset : body + offset + length][_POSE]
            pose[:] = bytes(len(pose))
            if str(Path.home()).encode() + b"/" in data:
                raise RuntimeError(f"{path} names a folder of this machine")
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def main() -> None:
    cases = {case.__name__: case for case in (preemption, skipped, nixl, stages, experts)}
    parser = argparse.ArgumentParser("python -m lab.record_fixtures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(cases)}")
    names = parser.parse_args().names or cases
    socket.gethostname = lambda: "node-a"  # the engines are forks of this process
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder))
            pack(Path(folder), FIXTURES / f"{name}.tar.xz")
        print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
