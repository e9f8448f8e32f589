"""Reads the output of `nvidia-smi topo -m`, as it is printed and as people paste it."""

import codecs
import itertools
import re

from infersan.instrument.topology.links import Topology, TopologyError

MAX_BYTES = 1 << 20
MAX_GPUS = 64

# The header is underlined even in a file. A paste may lose the escape byte, or spell it out.
_STYLE = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|\\e|ESC|\u241b|\ufffd)?\[[0-9;]{0,20}m")
_TABLE_MARKS = re.compile(r"[|*`\"]|\\t")
# Pastes lose tabs and line ends, so cells are known by their spelling and not by what parts them.
_CELL = r"X|NV[1-9][0-9]{0,8}|PIX|PXB|PHB|NODE|SYS|SOC"
_LABEL = re.compile(r"GPU([0-9]{1,4})")
_HEADER = re.compile(r"(?:GPU[0-9]{1,4}[\s,;]*)+")
_ROW = re.compile(rf"GPU([0-9]{{1,4}})((?:[\s,;]*(?:{_CELL}))+)")
_NUMA = re.compile(r"[ \t]+[0-9][0-9,-]*[ \t]+([0-9][0-9,-]*)(?!\S)")
_PEER_ACCESS = re.compile(r"GPU[0-9]{1,4}\s+X\s+(?:OK|[CGT]?NS)\b")  # a row of `topo -p2p`
_OLD_NAMES = {"SOC": "SYS"}


def parse(data: str | bytes) -> Topology:
    """Raises TopologyError unless `data` holds one whole matrix. Text around it is ignored."""
    if len(data) > MAX_BYTES:
        raise TopologyError(f"it is larger than {MAX_BYTES >> 20} MiB; give only the matrix")
    text = data if isinstance(data, str) else _decode(data)
    text = _TABLE_MARKS.sub(" ", _STYLE.sub("", text))
    found = [row for row in _ROW.finditer(text) if not _PEER_ACCESS.match(text, row.start())]
    if not found:
        raise TopologyError(_why_no_matrix(text))
    rows: dict[int, re.Match[str]] = {}
    for row in found:
        if _cells(rows.setdefault(int(row[1]), row)) != _cells(row):
            raise TopologyError(f"GPU{row[1]} has two different rows; give one host's matrix")
    preamble = text[: found[0].start()]
    gpus = _columns(preamble, rows)
    kinds = {
        (gpu, other): kind
        for gpu in gpus
        for other, kind in _links(gpu, gpus, rows).items()
        if other != gpu
    }
    for a, b in itertools.combinations(gpus, 2):
        if kinds[a, b] != kinds[b, a]:
            raise TopologyError(
                f"GPU{a} to GPU{b} is {kinds[a, b]}, but GPU{b} to GPU{a} is {kinds[b, a]}; "
                "a cell was lost or changed"
            )
    tails = {gpu: _NUMA.match(text, rows[gpu].end()) for gpu in gpus}
    numa = {gpu: tail[1] for gpu, tail in tails.items() if tail and "NUMA" in preamble}
    return Topology(gpus, kinds, numa)


def _decode(data: bytes) -> str:
    # Windows PowerShell redirects to UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _cells(row: re.Match[str]) -> list[str]:
    return [_OLD_NAMES.get(cell, cell) for cell in re.findall(_CELL, row[2])]


def _columns(preamble: str, rows: dict[int, re.Match[str]]) -> tuple[int, ...]:
    headers = [tuple(map(int, _LABEL.findall(run))) for run in _HEADER.findall(preamble)]
    # A remark or a prompt may name a GPU too.
    gpus = max(reversed(headers), key=len, default=())
    if len(gpus) < 2 and all(len(_cells(row)) == len(rows) for row in rows.values()):
        gpus = tuple(rows)  # with no header, only a square shows that no row is missing
    if not gpus:
        raise TopologyError("the header line (GPU0 GPU1 ...) is missing")
    if len(gpus) > MAX_GPUS:
        raise TopologyError(f"it has {len(gpus)} GPUs, and the limit is {MAX_GPUS}")
    if len(set(gpus)) < len(gpus):
        raise TopologyError("the header names a GPU twice")
    if strays := [gpu for gpu in rows if gpu not in gpus]:
        raise TopologyError(f"GPU{strays[0]} has a row but no column; is the header cut short?")
    return gpus


def _links(gpu: int, gpus: tuple[int, ...], rows: dict[int, re.Match[str]]) -> dict[int, str]:
    if gpu not in rows:
        raise TopologyError(
            f"the header names {len(gpus)} GPUs, but GPU{gpu} has no row that starts with a link; "
            "is the text cut short?"
        )
    row = rows[gpu]
    cells = _cells(row)
    if len(cells) < len(gpus):
        rest = row.string[row.end() :].partition("\n")[0].split()
        then = f", then {rest[0][:20]!r}, which is not a known link" if rest else ""
        raise TopologyError(f"the row of GPU{gpu} has {len(cells)} of {len(gpus)} links{then}")
    links = dict(zip(gpus, cells, strict=False))  # the rest are links to NICs
    if [other for other, kind in links.items() if kind == "X"] != [gpu]:
        raise TopologyError(f"the row of GPU{gpu} must have X in its own column, and only there")
    return links


def _why_no_matrix(text: str) -> str:
    if not text.strip():
        return "it is empty"
    if "\0" in text:
        return "it is not UTF-8 text, or UTF-16 with a byte order mark"
    if _PEER_ACCESS.search(text):
        return "it is the output of `nvidia-smi topo -p2p`, not of `nvidia-smi topo -m`"
    if _HEADER.search(text) and "Affinity" in text:
        return "it has a header but no rows; is the text cut short?"
    start = text.strip().splitlines()[0][:100]
    return f"it holds no matrix from `nvidia-smi topo -m`; it starts with {start!r}"
