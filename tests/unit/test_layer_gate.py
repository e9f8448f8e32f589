"""The public gate, the per-layer rule, and how loaders and layers are told apart."""

import logging
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from infersan import LayerGate
from infersan.catalog import CURES
from infersan.events.layers import BufferRead, LayerStep, LayerWait
from infersan.events.transfers import LoadOrder
from infersan.fixes.gating import vllm_layers, vllm_loaders
from infersan.invariants.transfer.order import TransferOrder

logger = logging.getLogger(__name__)

# LayerGate


def test_any_accessor_of_any_guarded_list_waits_once_for_each_layer_in_order():
    waits = []
    gate = LayerGate(range(4), waits.append)
    main, index = gate.guard(list("abcd")), gate.guard(list("ABCD"))
    with gate:
        assert (len(main), waits) == (4, [])
        assert (index[0], main[0], waits) == ("A", "a", [0])
        assert (index[-2], main[1], waits) == ("C", "b", [0, 1, 2])
    assert waits == [0, 1, 2, 3]


@pytest.mark.parametrize(("fetch", "waited"), [(list, 3), (lambda b: b[:2], 2), (max, 3)])
def test_slices_and_iteration_wait_too(fetch, waited):
    waits = []
    gate = LayerGate("xyz", waits.append)
    with gate:
        assert fetch(gate.guard([1, 2, 3])) == fetch([1, 2, 3])
        assert waits == list("xyz")[:waited]


def test_nothing_waits_between_loads_and_each_load_starts_over():
    waits = []
    gate = LayerGate(range(2), waits.append)
    buffers = gate.guard("ab")
    for _ in range(2):
        assert buffers[1] == "b"
        with gate:
            gate.wait(0)
    assert waits == [0, 1, 0, 1]


def test_a_loader_may_fill_later_layers_from_within_its_wait():
    waits = []
    gate = LayerGate(range(3), lambda layer: waits.append((layer, buffers[2])))
    buffers = gate.guard("abc")
    with gate:
        assert (buffers[0], waits) == ("a", [(0, "c")])


def test_a_second_thread_is_held_until_the_wait_is_over():
    entered, arrived, seen = threading.Event(), threading.Event(), []
    gate = LayerGate([0], lambda _: (entered.set(), arrived.wait(5)))
    buffers = gate.guard("a")

    def read():
        seen.append((buffers[0], arrived.is_set()))

    with gate:
        threads = [threading.Thread(target=read) for _ in range(2)]
        threads[0].start()
        entered.wait(5)
        threads[1].start()
        threads[1].join(0.05)
        arrived.set()
        for thread in threads:
            thread.join()
    assert seen == [("a", True)] * 2


def test_a_failed_load_reaches_the_reader_and_leaves_the_gate_usable():
    outcomes = [OSError("lost"), None]

    def wait(_):
        if error := outcomes.pop(0):
            raise error

    gate = LayerGate([0], wait)
    with pytest.raises(OSError, match="lost"), gate:
        gate.guard("a")[0]
    with gate:
        assert (gate.guard("a")[0], outcomes) == ("a", [])


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="twice"):
        LayerGate([0, 0], print)
    gate = LayerGate([0], lambda _: None)
    with pytest.raises(ValueError, match="2 buffers for 1 layers"):
        gate.guard("ab")
    with gate, pytest.raises(RuntimeError, match="earlier load"):
        gate.__enter__()


def test_the_gate_is_imported_only_when_asked_for_and_needs_no_other_package():
    code = """
import sys, infersan
print("infersan.fixes.gating" in sys.modules, end=" ")
from infersan import LayerGate
print([name for name in ("torch", "numpy", "wrapt", "msgspec") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False []\n"


# The rule

GATES = {"0.attn": {"0.attn"}, "0.index": {"0.index", "0.attn"}, "1.attn": {"1.attn"}}


def judge(script, full_graph=False):
    """A word of the script is a wait, w:NAME, or a read, r:NAME."""
    accesses = [
        LayerWait(word[2:]) if word[0] == "w" else BufferRead(word[2:], "gather")
        for word in script.split()
    ]
    loads = [LoadOrder("a", False, ([3, 4], [7])), LoadOrder("b", False, ([5], []))]
    counts = []
    handler = TransferOrder(counts.append).check
    findings = handler(LayerStep(loads, "Loader", GATES, accesses, full_graph))
    assert counts == [len(GATES)]
    return findings


@pytest.mark.parametrize(
    "script",
    [
        "w:0.attn r:0.index r:0.attn w:1.attn r:1.attn",
        "w:0.index r:0.index w:0.attn w:1.attn",
        "w:1.attn w:0.attn r:0.index r:drafter",
    ],
)
def test_reads_after_their_waits_pass(script):
    assert judge(script) == []


@pytest.mark.parametrize(
    ("script", "buffer", "detail"),
    [
        ("r:0.index w:0.attn w:1.attn", "0.index", "came after the read"),
        ("w:0.index r:0.attn w:0.attn w:1.attn", "0.attn", "came after the read"),
        ("w:0.attn w:0.attn r:1.attn", "1.attn", "never waited"),
        ("w:0.attn", "1.attn", "never waited"),
    ],
)
def test_an_early_read_or_a_missing_wait_spoils_every_load_of_the_step(script, buffer, detail):
    (finding,) = judge(script)
    assert (finding.invariant, finding.severity) == ("transfer.order", "corruption")
    assert (finding.requests, finding.spoiled) == (["a", "b"], [3, 4, 5, 7])
    assert CURES[finding.invariant, finding.symptom] == "layer-gate"
    assert finding.message.startswith(f'"{buffer}"') and detail in finding.details[-1]


def test_a_full_graph_is_named_as_the_cause():
    (finding,) = judge("", full_graph=True)
    assert "full CUDA graph" in finding.details[-1]


# Loaders


class Idle:
    def wait_for_layer_load(self, layer_name):
        """Nothing to wait for."""
        logger.debug("asked for %s", layer_name)


class Heir(Idle):
    def wait_for_layer_load(self, layer_name):
        return super().wait_for_layer_load(layer_name)


class Named:
    def wait_for_layer_load(self, layer_name):
        self.events[layer_name].wait()


class Counting:
    def __init__(self, use_layerwise):
        self.use_layerwise = use_layerwise

    def wait_for_layer_load(self, layer_name):
        for retriever in self.retrievers:
            next(retriever)


class Front:
    def __init__(self, engine):
        self._engine = engine

    def wait_for_layer_load(self, layer_name):
        if self._engine is None:
            raise AssertionError
        self._engine.wait_for_layer_load(layer_name)


@pytest.mark.parametrize(
    ("connector", "counts"),
    [
        (Idle(), []),
        (Heir(), []),
        (Front(Idle()), []),
        (Front(Counting(False)), []),
        (Front(Counting(True)), [True]),
        (Named(), [False]),
        (SimpleNamespace(_connectors=[Idle(), Named(), Front(Counting(True))]), [False, True]),
    ],
)
def test_a_connector_is_layerwise_only_if_its_wait_does_something(connector, counts):
    assert [loader.counts for loader in vllm_loaders.layerwise(connector)] == counts


# Layers


class Attention:
    pass


def test_side_buffers_join_their_layer_and_a_drafter_is_left_out():
    modules = {
        "layers.10.mixer": object(),
        "layers.2.indexer.k_cache": object(),
        "layers.2.attn": Attention(),
        "layers.11.attn": Attention(),
        "draft_model.layers.2.attn": Attention(),
        "layers.2.experts": object(),
    }
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=modules),
        model_config=SimpleNamespace(get_total_num_hidden_layers=lambda: 11),
        speculative_config=object(),
    )
    assert vllm_layers.of(config, list(modules)[:-1]) == [
        (("layers.2.attn", "layers.2.indexer.k_cache"), True),
        (("layers.10.mixer",), False),
    ]
