import itertools
import random
import re

import pytest

from infersan.instrument.topology import Topology, TopologyError, live, matrix, parse, smi
from infersan.instrument.topology.links import distance
from infersan.instrument.topology.placement import Layout, propose
from infersan.instrument.topology.visible import visible
from tests.unit.machines import INTERLEAVED, UUIDS, install_smi

PLAIN = re.sub(r"\x1b\[\dm", "", INTERLEAVED)
LINES = PLAIN.splitlines(keepends=True)
LINKS = {(0, 1): "SYS", (0, 2): "PIX", (0, 3): "SYS", (1, 2): "SYS", (1, 3): "NV4", (2, 3): "SYS"}
PEER_ACCESS = "\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n"
PASTES = {
    "as printed": INTERLEAVED.encode(),
    "escape byte lost": INTERLEAVED.replace("\x1b", ""),
    "escape byte spelt": INTERLEAVED.replace("\x1b", "^["),
    "tabs as spaces": PLAIN.expandtabs(),
    "no-break spaces": PLAIN.replace("\t", "\xa0"),
    "fused cells": PLAIN.replace("\t", ""),
    "one line": " ".join(PLAIN.split()),
    "wrapped": PLAIN.replace("\tGPU2", "\nGPU2").replace("\tPIX", "\nPIX"),
    "prompt and notice": f"me@GPU7:~$ nvidia-smi topo -m\n70 NICs found, showing 56\n{PLAIN}",
    "markdown fence": f"Is GPU1 slow?\n```text\n{PLAIN}```\nThanks",
    "markdown table": PLAIN.replace("\t", " | "),
    "log prefix": "".join(f"[node-3] 10:02:11 {line}" for line in LINES),
    "crlf and bom": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "old driver": PLAIN.replace("SYS", "SOC").replace("NIC0", "mlx5_0"),
    "twice": PLAIN * 2,
    "beside peer access": PEER_ACCESS + PLAIN,
    "square with no header": "".join("\t".join(line.split()[:5]) + "\n" for line in LINES[1:5]),
}


@pytest.mark.parametrize("paste", PASTES.values(), ids=PASTES)
def test_every_form_of_a_paste_gives_the_same_links(paste):
    topology = parse(paste)
    assert topology.gpus == (0, 1, 2, 3)
    assert topology.kinds == LINKS | {(b, a): kind for (a, b), kind in LINKS.items()}


def test_numa_nodes_are_read_only_where_the_driver_prints_them():
    assert parse(INTERLEAVED).numa == {0: "0", 1: "1", 2: "0", 3: "1"}
    assert parse("\tGPU0\tCPU Affinity\nGPU0\t X \t0-7\n") == Topology((0,), {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "it is empty"),
        ("sh: nvidia-smi: not found", "starts with 'sh: nvidia-smi: not found'"),
        (PLAIN.encode("utf-16-le"), "not UTF-8"),
        (PEER_ACCESS, "output of `nvidia-smi topo -p2p`"),
        (LINES[0], "header but no rows"),
        ("".join(LINES[:4]), "GPU3 has no row"),
        ("".join(LINES[1:]), "header line .* is missing"),
        (PLAIN.replace("\tGPU3", ""), "GPU3 has a row but no column"),
        (PLAIN.replace("\tGPU3", "\tGPU2"), "names a GPU twice"),
        (PLAIN.replace("PIX", "WARP", 1), "GPU0 has 2 of 4 links, then 'WARP'"),
        (PLAIN.replace("PIX", "PHB", 1), "GPU0 to GPU2 is PHB, but GPU2 to GPU0 is PIX"),
        (PLAIN.replace("GPU1\tSYS", "GPU1"), "GPU1 must have X in its own column"),
        (PLAIN + PLAIN.replace("PIX", "PHB"), "one host's matrix"),
        (PLAIN + " " * matrix.MAX_BYTES, "larger than 1 MiB"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_bad_paste_is_refused_with_its_cause(text, cause):
    with pytest.raises(TopologyError, match=cause):
        parse(text)


def test_live_links_are_found_by_uuid(tmp_path, monkeypatch):
    install_smi(tmp_path, monkeypatch)
    topology = live()
    assert topology.link(UUIDS[0], f"GPU-{UUIDS[1]}") == "SYS: across NUMA nodes"
    assert topology.link(UUIDS[3].upper(), UUIDS[1]) == "NV4: 4 bonded NVLinks"
    assert topology.link(UUIDS[0], UUIDS[0]) == "the same GPU"
    assert topology.link(UUIDS[0], "elsewhere") == topology.link("", "") == ""


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'no driver'; exit 9", "status 9: no driver"),
        ("echo hello", "holds no matrix"),
        ("exec sleep 30", "no answer in 0.5 s"),
    ],
)
def test_live_is_none_when_nvidia_smi_fails(tmp_path, monkeypatch, script, cause):
    install_smi(tmp_path, monkeypatch, script)
    monkeypatch.setattr(smi, "TIMEOUT", 0.5)
    assert live() is None
    with pytest.raises(TopologyError, match=cause):
        smi.query()


def test_live_is_none_without_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert live() is None


def test_visible_devices_go_by_number_or_by_the_start_of_a_uuid(tmp_path, monkeypatch):
    install_smi(tmp_path, monkeypatch)
    topology = live()
    assert visible(topology, None) == [0, 1, 2, 3]
    assert visible(topology, "3, GPU-2222,") == [3, 1]
    for value, cause in {"": "empty", "1,1": "twice", "4": "'4'", "GPU-": "no GPU"}.items():
        with pytest.raises(TopologyError, match=cause):
            visible(topology, value)


@pytest.mark.parametrize(
    ("layout", "present", "proposed"),
    [
        (Layout(tp=2), [0, 1, 2, 3], [1, 3]),
        (Layout(tp=2), [0, 1, 2], [0, 2]),
        (Layout(tp=2, pp=2), [0, 1, 2, 3], [1, 3, 0, 2]),
        (Layout(pp=2, dp=2), [2, 0, 3, 1], [2, 0, 3, 1]),
        (Layout(tp=4), [3, 2, 1, 0], [3, 2, 1, 0]),
        (Layout(dp=2), [0, 1, 2, 3], [0, 1]),
    ],
)
def test_an_order_changes_only_to_bring_ranks_closer(layout, present, proposed):
    assert propose(parse(INTERLEAVED), layout, present) == proposed


def random_tree(seed, size):
    chance = random.Random(seed)
    places = [[chance.randrange(2) for _ in range(2)] for _ in range(size)]

    def kind(a, b):
        return "SYS" if a[0] != b[0] else "NODE" if a[1] != b[1] else "PIX"

    pairs = itertools.permutations(range(size), 2)
    return Topology(tuple(range(size)), {(a, b): kind(places[a], places[b]) for a, b in pairs})


@pytest.mark.parametrize("layout", [Layout(3), Layout(2, 3), Layout(3, dp=2), Layout(2, dp=2)])
def test_tensor_parallel_groups_are_as_close_as_trying_every_order_makes_them(layout):
    def spread(topology, order):
        return sorted(distance(topology.kinds[pair]) for pair in layout.tensor_pairs(order))[::-1]

    for seed in range(15):
        host = random_tree(seed, 6)
        best = min(spread(host, order) for order in itertools.permutations(host.gpus))
        assert spread(host, propose(host, layout, host.gpus)) == best, seed
