"""The sections on the GPUs: their links, the order of ranks, and NCCL's own advice."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from infersan.dashboards.text import counted
from infersan.doctor.section import Case, Section
from infersan.instrument.topology import Topology, TopologyError
from infersan.instrument.topology.links import distance, is_nvlink, meaning
from infersan.instrument.topology.placement import Layout, propose
from infersan.instrument.topology.smi import NoDriverError
from infersan.instrument.topology.visible import visible

_DEBUGGING = ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE")


def links(case: Case) -> Section:
    section = Section("GPU topology", facts={"source": None, "gpus": [], "pairs": []})
    if (topology := case.topology) is None:
        return section.add(
            "note" if isinstance(case.topology_error, NoDriverError) else "warning",
            f"not read: {case.topology_error}",
            "for another host, give its `nvidia-smi topo -m` with --topology FILE",
        )
    pairs = {pair: kind for pair, kind in sorted(topology.kinds.items()) if pair[0] < pair[1]}
    section.facts.update(
        source="pasted" if case.pasted else "live",
        gpus=[{"index": gpu, "numa": topology.numa.get(gpu)} for gpu in topology.gpus],
        pairs=[{"gpus": pair, "link": kind} for pair, kind in pairs.items()],
    )
    section.add("ok", f"{counted(len(topology.gpus), 'GPU')}, numbered as by nvidia-smi")
    for kind, count in sorted(Counter(pairs.values()).items(), key=lambda at: distance(at[0])):
        section.add("note", f"{kind}, {meaning(kind)}: {counted(count, 'pair')}", _who(pairs, kind))
    numa = topology.numa
    if any(kind == "SYS" and numa.get(a, "") == numa.get(b) for (a, b), kind in pairs.items()):
        section.add("note", "some SYS pairs have the same NUMA affinity; the matrix is followed")
    return section


def _who(pairs: dict[tuple[int, int], str], kind: str) -> str:
    near: dict[int, set[int]] = {}
    for a, b in (pair for pair in pairs if pairs[pair] == kind):
        near.setdefault(a, {a}).add(b)
        near.setdefault(b, {b}).add(a)
    phrases: dict[int, str] = {}
    sides: dict[frozenset[int], list[int]] = {}
    for gpu, circle in sorted(near.items()):
        if len(circle) > 2 and all(near[other] == circle for other in circle):
            phrases[min(circle)] = f"among {_ranges(circle)}"
        elif later := frozenset(other for other in circle if other > gpu):
            sides.setdefault(later, []).append(gpu)
    phrases |= {ours[0]: f"{_ranges(ours)} with {_ranges(them)}" for them, ours in sides.items()}
    return "; ".join(phrase for _, phrase in sorted(phrases.items()))


def _ranges(gpus: Iterable[int]) -> str:
    steps = itertools.groupby(enumerate(sorted(gpus)), lambda at: at[1] - at[0])
    runs = [[gpu for _, gpu in run] for _, run in steps]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def placement(case: Case) -> Section:
    """Raises TopologyError if the layout has more ranks than there are GPUs."""
    section = Section("Rank order", facts={"present": None, "proposed": None})
    topology, layout = case.topology, case.layout
    if layout is None:
        if topology and len(set(topology.kinds.values())) > 1:
            section.add("note", "the links differ; give --tp, --pp and --dp for a rank order")
        return section
    if topology is None:
        return section.add("unknown", "there is no topology to place the ranks on")
    try:
        gpus = visible(topology, None if case.pasted else case.environ.get("CUDA_VISIBLE_DEVICES"))
    except TopologyError as error:
        return section.add("unknown", str(error))
    present, proposed = gpus[: layout.ranks], propose(topology, layout, gpus)
    section.facts.update(present=present, proposed=proposed)
    now = _described(topology, layout, present)
    if proposed == present:
        section.add("ok", f"the present order, {_listed(present)}, is as close as any found", *now)
        if case.pasted or case.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            section.add("note", "CUDA_DEVICE_ORDER=PCI_BUS_ID makes CUDA count as nvidia-smi does")
        return section
    section.add("warning", f"the present order, {_listed(present)}, is not the closest", *now)
    return section.add(
        "note",
        "start the server with",
        f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={_listed(proposed)}",
        *_described(topology, layout, proposed),
    )


def _listed(gpus: Sequence[int]) -> str:
    return ",".join(map(str, gpus))


def _described(topology: Topology, layout: Layout, order: Sequence[int]) -> list[str]:
    def tally(pairs: Iterable[tuple[int, int]]) -> str:
        counts = Counter(topology.kinds[pair] for pair in pairs)
        return ", ".join(f"{counts[kind]} {kind}" for kind in sorted(counts, key=distance))

    lines = [
        f"tensor-parallel group {_listed(group)}: {tally(itertools.combinations(group, 2))}"
        for group in layout.groups(order)
        if layout.tp > 1
    ]
    if layout.pp > 1:
        lines.append(f"between pipeline stages: {tally(layout.pipeline_pairs(order))}")
    return lines


def nccl(case: Case) -> Section:
    """From the user guide of NCCL 2.30.7: "GPU troubleshooting", "Performance and tuning" and
    "Environment Variables"."""
    section = Section("Advice from NCCL's user guide")
    kinds = set(case.topology.kinds.values()) if case.topology else set()
    if not all(map(is_nvlink, kinds)):
        section.add(
            "note",
            "some GPUs are linked by PCIe, and the matrix does not show whether peer access works",
            "`nvidia-smi topo -p2p p` shows it for each pair",
            "ACS can slow or hang it: look for SrcValid+ in `sudo lspci -vvv | grep ACSCtl`",
            "on bare metal, disable ACS on PCI switches; a virtual machine needs it",
            "to tell whether a hang comes from peer access, compare a run with NCCL_P2P_DISABLE=1",
        )
    if "SYS" in kinds:
        section.add("note", "bind each rank to the CPUs in its GPU's CPU Affinity, as with numactl")
    for name in _DEBUGGING if kinds and not case.pasted else ():
        if case.environ.get(name, "") not in ("", "0" if name.endswith("DISABLE") else ""):
            message = f"{name}={case.environ[name]} is for debugging"
            section.add("warning", message, "keep it only while it works around a known fault")
    return section
