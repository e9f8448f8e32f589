"""Two attention ranks, and an FFN rank that keeps a graph for each total of rows.

The transport is sound: it cuts each sender's own count. The graph is a stand-in, whose replay runs
no hook and cuts the counts that it was captured with.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import infersan
from lab.afd import halves
from lab.afd.kernels import Windows
from lab.afd.workload import Piece, Request

RANKS = 3
_SENDERS = 1, 2
# Four requests on each rank decode; then prompts of 7 tokens and of 1 arrive: 8 rows both times.
_LENGTHS = [*[5] * 8, 7, 1]
REQUESTS = [Request(tuple(range(9 * i + 1, 9 * i + 1 + n)), 3) for i, n in enumerate(_LENGTHS)]
_WAVES = [range(4), range(4, 8)], [[8], [9]]


class Graph:
    def capture_begin(self) -> None:
        pass

    def capture_end(self) -> None:
        pass

    def replay(self) -> None:
        self.run()


def program(network: Any, folder: Path, on_any_path: bool, on_replay: Any, rank: int) -> None:
    """`on_any_path`: a graph is replayed whenever it exists, even if the senders run a prefill.

    Each attention rank leaves its answers in `folder`.
    """
    torch.set_grad_enabled(False)
    group = dist.group.WORLD
    wire, windows = infersan.StageWire(group.get_group_store(), rank, RANKS), Windows(group)
    if rank in _SENDERS:
        answers = _attend(network, wire, windows, _SENDERS.index(rank))
        (folder / f"answers-{rank}").write_text(json.dumps(answers))
    else:
        _serve(network, wire, windows, on_any_path, on_replay)
    windows.drain()
    dist.barrier()
    wire.close()


def answers(folder: Path) -> list[list[int]]:
    given = {}
    for rank in _SENDERS:
        given |= json.loads((folder / f"answers-{rank}").read_text())
    return [given[str(index)] for index in range(len(REQUESTS))]


def _steps() -> Any:
    """Each step's pieces by sender, their rows, and whether they decode."""
    for wave in _WAVES:
        for done in range(REQUESTS[0].new_tokens):
            pieces = [[Piece(i, 1 if done else _LENGTHS[i]) for i in own] for own in wave]
            yield pieces, [sum(piece.rows for piece in own) for own in pieces], done > 0


def _attend(network: Any, wire: Any, windows: Windows, index: int) -> dict[int, list[int]]:
    half = halves.AttentionHalf(network, REQUESTS)
    for pieces, counts, _ in _steps():
        wire.publish([counts], index)
        hidden = half.embed(pieces[index], counts[index])
        for layer in range(len(network.model.layers)):
            hidden = half.attend(layer, pieces[index], hidden)
            windows.write(0, 0, *wire.outgoing(0, 0, half.ffn_input(layer, hidden)))
            hidden = hidden + windows.read(0, 0, 0, *hidden.shape)
        half.sample(pieces[index], hidden)
    return half.answers


def _serve(network: Any, wire: Any, windows: Windows, on_any_path: bool, on_replay: Any) -> None:
    layers, width = range(len(network.model.layers)), network.config.hidden_size

    def host(counts: list[int]) -> None:
        for _ in layers:
            for sender, rows in zip(_SENDERS, counts, strict=True):
                wire.sliced(sender, 0, rows)

    def device(counts: list[int]) -> None:
        for layer in layers:
            shares = zip(_SENDERS, counts, strict=True)
            whole = torch.cat([windows.read(sender, 0, 0, rows, width) for sender, rows in shares])
            replies = halves.ffn(network, layer, whole).split(counts)
            for sender, reply in zip(_SENDERS, replies, strict=True):
                windows.write(sender, 0, reply)

    captured, graph = [4, 4], torch.cuda.CUDAGraph()
    graph.capture_begin()
    host(captured)
    graph.capture_end()
    graph.run = lambda: device(captured)
    for _, counts, decodes in _steps():
        if sum(counts) == sum(captured) and (decodes or on_any_path):
            on_replay(decodes)
            graph.replay()
        else:
            host(counts)
            device(counts)
