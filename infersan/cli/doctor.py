"""Check the engine, the settings and the GPU topology before serving."""

import argparse
import dataclasses
import json
import os
import textwrap
from collections.abc import Iterable

from infersan.cli.numbers import whole
from infersan.dashboards.text import counted, printable
from infersan.doctor import SECTIONS, child
from infersan.doctor.section import Case, Section
from infersan.instrument.topology import Topology, TopologyError, matrix, smi
from infersan.instrument.topology.placement import Layout

_MAX_LINE = 1000
_MARGIN = " " * 11


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--topology",
        metavar="FILE",
        help="saved output of `nvidia-smi topo -m`, or - for standard input (default: this host's)",
    )
    for flag, kind in (("--tp", "tensor"), ("--pp", "pipeline"), ("--dp", "data")):
        text = f"{kind}-parallel size on this host, for a rank order"
        parser.add_argument(flag, type=whole(1, 999_999), metavar="N", help=text)
    parser.add_argument(
        "--timeout",
        type=whole(1, 999_999),
        default=180,
        metavar="SECONDS",
        help="how long the engine may take to be examined (default: %(default)s)",
    )
    parser.add_argument(
        "--engine",
        type=str.lower,
        choices=child.ENGINES,
        help="which to examine where both are installed (default: vllm)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "serve",
        nargs="*",
        metavar="-- MODEL FLAG",
        help="the arguments of `vllm serve`, to check them against batch invariance",
    )
    parser.epilog = (
        "Exit codes: 0 no problem, though there may be warnings; 1 problems; "
        "2 bad usage or unreadable; 3 something could not be checked, or nothing was."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    pasted = args.topology is not None
    topology, error = None, None
    if pasted:
        topology = _read(args.topology)
    else:
        try:
            topology = smi.query()
        except TopologyError as failure:
            error = failure
    sizes = args.tp, args.pp, args.dp
    layout = Layout(*(size or 1 for size in sizes)) if any(sizes) else None
    packages = [args.engine] if args.engine else child.ENGINES
    examined = (child.examine(name, os.environ, args.timeout, args.serve) for name in packages)
    engine = next(filter(None, examined), None)
    case = Case(os.environ, engine, topology, pasted, error, layout)

    sections = {name: section(case) for name, section in SECTIONS.items()}
    verdict, code = _judge(case, sections.values())
    if args.json:
        parts = {
            name: {**section.facts, "items": [dataclasses.asdict(item) for item in section.items]}
            for name, section in sections.items()
        }
        return json.dumps({"format": 1, **parts, "verdict": verdict}, indent=2), code
    shown = [_render(section) for section in sections.values() if section.items]
    return "\n\n".join([*shown, verdict]), code


def _read(path: str) -> Topology:
    name = "standard input" if path == "-" else path
    try:
        with open(
            0 if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-"
        ) as file:
            return matrix.parse(file.read(matrix.MAX_BYTES + 1))
    except (OSError, TopologyError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise TopologyError(f"cannot read the topology in {name}: {reason}") from None


def _judge(case: Case, sections: Iterable[Section]) -> tuple[str, int]:
    levels = [item.level for section in sections for item in section.items]
    if "problem" in levels:
        return f"Found {counted(levels.count('problem'), 'problem')}.", 1
    if case.engine is None and case.topology is None:
        return "Nothing was checked but the settings: there is no engine and no topology.", 3
    if "unknown" in levels:
        return "No problem found, but not everything could be checked.", 3
    warnings = f"; {counted(levels.count('warning'), 'warning')}" if "warning" in levels else ""
    return f"No problem in what was checked{warnings}.", 0


def _render(section: Section) -> str:
    lines = [section.title]
    for item in section.items:
        lines.append(f"  {item.level:<9}{printable(item.message, _MAX_LINE)}")
        for detail in item.details:
            # Words stay whole, so that a setting can be copied.
            lines += textwrap.wrap(
                printable(detail, _MAX_LINE),
                width=110,
                initial_indent=_MARGIN,
                subsequent_indent=f"{_MARGIN}  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    return "\n".join(lines)
