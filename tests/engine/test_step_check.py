"""The step check's kernel against its reference: in Triton's interpreter, and on any GPU."""

import copy
import math
import os
import random
import subprocess
import sys
from array import array
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from infersan.events import Sampling
from infersan.instrument.kernels import step_check
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_kernel import Kernel
from infersan.instrument.kernels.step_check_reference import Reference
from infersan.instrument.sglang.values.check import Check, Sampled
from infersan.instrument.sglang.values.requests import Followed
from infersan.instrument.values.choices import Judging
from lab.isolate import isolated

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GROUPS = at.Group(0, 16, 60, 0, 2), at.Group(2, 48, 20, 100)
SHAPE = at.Shape(DEVICE, GROUPS, 400, 1000, 4, 2100)
DAMAGES = 25
LINES = [0, 1, 2, 5]  # the third row verifies two drafts
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from infersan.instrument.kernels.step_check_triton import check_step

source = triton.compiler.ASTSource(check_step, dict.fromkeys(check_step.arg_names, "i64"))
print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])
"""


class Step:
    """Three rows: a decode, a prefill, and one with drafts whose request edits its logits."""

    def __init__(self, seed):
        draw, _ = random.Random(seed), torch.manual_seed(seed)
        counts = [1, draw.choice([1, 4, 300]), 3]
        starts = [draw.randrange(200, 500) for _ in counts]
        self.edges = edges = [0, *accumulate(counts)]
        tokens = [(row, starts[row] + i) for row, n in enumerate(counts) for i in range(n)]
        self.kept = kept = at.Kept(SHAPE, 200)
        slots, tables = torch.full((3, len(tokens) + 2), -1), []
        for lane, (group, size, entries, _, split) in enumerate(GROUPS):
            kept.tables[lane][:3] = 1 + torch.arange(entries) + 60 * torch.arange(3)[:, None]
            pieces = kept.tables[lane][:3, :, None] * split + torch.arange(split)
            tables.append(pieces.flatten(1).int().to(DEVICE))
            for token, (row, position) in enumerate(tokens):
                block = 1 + 60 * row + position // size
                kept.owners[lane, block] = (5 + row) * at.SERIAL + position // size
                slots[group, token] = block * size + position % size
        tables[1][:, :2] = 0  # behind the window
        positions = torch.tensor([position for _, position in tokens] + [0, 0])
        lengths = torch.tensor([s + n for s, n in zip(starts, counts, strict=True)] + [0]).int()
        ids = torch.randint(7, (len(tokens) + 2,), dtype=torch.int32)
        self.prompt, kept.last[0] = ids.tolist(), torch.tensor([5 * at.SERIAL + starts[0], ids[0]])

        dtype, width = draw.choice([*at.KINDS]), draw.choice([7, 2048, 2100])
        # NaN on both sides of each line, which no load may take in.
        self.logits = logits = torch.full((5, width + 3), torch.nan, dtype=dtype)[:, 1:-2]
        logits.normal_(std=3)[:, 2] = -torch.inf
        edits = torch.zeros(2, 2, SHAPE.vocabulary, dtype=torch.int32)
        edits[1, 0].view(torch.float32)[5] = 40  # it wins until it has been sampled twice
        edits[1, 1, 5], logits[2:, 5], logits[2:, 6] = at.IN_PROMPT, 0, 14
        kept.edits, ids[edges[2] + 1 : edges[3]] = edits.to(DEVICE), 5
        sampled = torch.tensor([[logits[0].argmax(), 0, 0], [logits[1].argmax(), 0, 0], [5, 5, 6]])
        sampled = sampled.to(draw.choice([torch.int32, torch.int64])).to(DEVICE)
        self.settings = [[-1, at.JUDGED, 1 << 30, 0, 1, 1, math.inf, 1, 0, 0] for _ in counts]
        self.settings[2] = [1, at.JUDGED, 1, 0, 1, 1, math.inf, 1.25, 10, 1]
        most = [*starts[:2], starts[2] + draw.randrange(4)]
        self.numbers = [*edges, *most, 0, 0, 3, 0, counts[1], 0, *LINES]

        ratio = draw.choice([1, 4])
        indices = (((positions + 1) // ratio)[:, None] - torch.arange(1, 1101)).clamp(min=-1).int()
        self.selection = at.Selection(indices.to(DEVICE), ratio)
        tensors = [t.to(DEVICE) for t in (positions, lengths, torch.tensor(edges).int(), slots)]
        reads = [(table, lengths.clone().to(DEVICE)) for table in tables]
        sizes = 3, len(tokens), 4, len(tokens) + 2
        self.inputs = at.Inputs(*tensors, *sizes, ids.to(DEVICE), reads)
        self.logits = torch.full((5, width + 3), torch.nan, dtype=dtype, device=DEVICE)[:, 1:-2]
        self.logits.copy_(logits)
        hidden = torch.randn(len(tokens) + 2, 24, dtype=dtype).to(DEVICE)
        sources = torch.tensor([0, edges[2] - 1, *range(edges[2], edges[3])], device=DEVICE)
        taken = torch.tensor([1, 1, 3], dtype=torch.int32, device=DEVICE)
        self.choices = at.Choices(hidden, sources, hidden[sources], self.logits, sampled, taken)

    def damage(self, seed):
        """Returns the plane that must show it, and for a choice, what is wrong with that."""
        draw, inputs, choices, logits = random.Random(seed), self.inputs, self.choices, self.logits
        token, column = draw.randrange(inputs.tokens - 3), draw.choice([0, -1])
        bound = (inputs.positions[token] + 1) // self.selection.ratio
        second = int(logits[0].float().where(logits[0] < logits[0].max(), -99).argmax())
        unlikely, settings = int(logits[0].where(logits[0].isfinite(), 99).argmin()), self.settings
        plane, *changes = [
            (at.POSITION, inputs.positions, token, inputs.positions[token] + 1),
            (at.LENGTH, inputs.lengths, 1, inputs.lengths[1] - 1),
            (at.LENGTH, inputs.lengths, 3, draw.choice([-1, 1001])),
            (at.END, inputs.edges, 1, 2),
            (at.SLOT, inputs.slots, (0, token), draw.choice([-1, 1 << 40])),
            (at.SLOT + 2, inputs.slots, (2, token), inputs.slots[2, token] + draw.choice([1, 48])),
            (at.SLOT + 2, inputs.slots, (2, -1), 0),
            (at.LOGIT, logits, (1, column), torch.nan),
            (at.LOGIT, logits, (0, column), torch.inf),
            (at.LOGIT, logits, 1, 0.5),
            (at.INDEX, self.selection.indices, (token, column), draw.choice([bound, -2])),
            (at.FED, inputs.ids, 0, 9),
            (at.FED, inputs.ids, self.edges[2] - 1, 9),
            (at.SLOT + 1, inputs.reads[0][0], (1, 3), draw.choice([-1, 0, 999])),
            (at.SLOT + 3, inputs.reads[1][0], (0, int(inputs.positions[0]) // 48), 0),
            (at.READ_LENGTH, inputs.reads[1][1], 2, 1),
            (at.SOURCE, choices.indices, 1, 0),
            (at.SOURCE, choices.picked, 3, choices.hidden[0]),
            (at.NO_TOKEN, choices.sampled, (0, 0), draw.choice([-2, logits.shape[1]])),
            (at.MASKED, choices.sampled, (1, 0), 2),
            (at.TOP_K, choices.sampled, (0, 0), second, settings[0], 2, 1),
            (at.TOP_K, choices.sampled, (2, 2), 5),
            (at.TOP_P, choices.sampled, (0, 0), unlikely, settings[0], 5, 0.5),
            (at.MIN_P, choices.sampled, (0, 0), unlikely, settings[0], 6, 1.0),
            (at.NO_DRAFT, inputs.ids, self.edges[2] + 2, 3),
        ][seed % DAMAGES]
        for owner, where, value in zip(*[iter(changes)] * 3, strict=True):
            owner[where] = value
        return (at.CHOICE, plane) if seed % DAMAGES >= 18 else (plane, None)

    def evidence(self, backend):
        """With all that the check keeps."""
        page, kept, inputs = at.Page(SHAPE), copy.copy(self.kept), self.inputs
        kept.last, kept.edits = kept.last.clone(), kept.edits.clone()
        records = (at.RECORD.pack(5 + row, row, *its) for row, its in enumerate(self.settings))
        page.prompt[: len(self.prompt)] = array("i", self.prompt)
        ticket = page.fill(b"".join(records) + array("i", self.numbers).tobytes())
        examined = inputs.rows, len(self.logits), inputs.tokens if self.selection else 0
        assert not page.proves(ticket, *examined)
        backend.launch(page, kept, inputs, self.logits, self.choices, self.selection)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        assert page.proves(ticket, *examined)
        for part in range(3):
            assert not page.proves(ticket, *(n + (i == part) for i, n in enumerate(examined)))
        return page.take(), page.chosen[:5].tolist(), kept.last[:3].tolist(), kept.edits.tolist()


def test_the_kernel_and_the_twin_find_the_same():
    def compare():
        from vllm.plugins import load_general_plugins

        load_general_plugins()  # for the lab's repairs to the interpreter
        for shape in (SHAPE, SHAPE._replace(groups=())):
            step_check.prove(Kernel(shape), shape)
        kernel = Kernel(SHAPE)
        for seed in range(DAMAGES * (8 if DEVICE.type == "cuda" else 1)):
            step = Step(seed)
            assert not any(step.evidence(Reference(SHAPE))[0])
            plane, breach = step.damage(seed)
            if step.inputs.tokens > 100 and plane != at.INDEX:  # too slow to interpret
                step.selection = None
            found, *_ = seen = step.evidence(kernel)
            assert seen == step.evidence(Reference(SHAPE)), seed
            assert found[at.FLAG] and len(found[plane]) == 1, seed
            assert breach is None or [n // at.SERIAL for n in found[plane].values()] == [breach]

    compare() if DEVICE.type == "cuda" else isolated(compare, env={"INFERSAN": "0"})


def test_sglangs_steps_are_judged_alike_by_the_kernel_and_the_twin():
    """Token 1 has been sampled once. It wins, with 1 - 2 doubled and then 8 added, only in SGLang's
    order of penalties, and loses once it has been sampled again."""
    shape = SHAPE._replace(groups=())
    sampling = Sampling(1, 1, 1, 0, (2, 2, 0), bias={1: 8}, subtracts_first=True)

    def breaches(backend, tokens):
        check, rows = Check(shape, print), [Followed(None, 0, False) for _ in range(2)]
        check._check, judging = backend, Judging(shape, check.kept, None, print)
        rows[0].judge_by(judging.rules("plain", Sampling(1, 1, 1, 0, (1, 0, 0)), array("i"), 0))
        rows[1].judge_by(judging.rules("edited", sampling, array("i", [2, 1]), 1))
        judging.take_turns(())
        logits = torch.tensor([[0.0, 1, 5, 0]] * 2 * len(tokens), device=DEVICE)
        sampled = torch.tensor([[2] * len(tokens), tokens], device=DEVICE)
        drafts = sampled.roll(1, 1).flatten().int() if len(tokens) > 1 else None
        requests = SimpleNamespace(rows=rows, names=["plain", "edited"])
        launched = check.launch(requests, judging, logits, Sampled(logits, sampled, None, drafts))
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        assert launched.page.proves(launched.ticket, 2, len(logits), 0)
        return {plane: [*its] for plane, its in enumerate(launched.page.take()) if its}

    def compare():
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        for backend in Kernel(shape), Reference(shape):
            assert breaches(backend, [1]) == breaches(backend, [1, 2]) == {}
            assert breaches(backend, [2]) == {at.FLAG: [0], at.CHOICE: [1]}
            assert breaches(backend, [1, 1]) == {at.FLAG: [0], at.CHOICE: [3]}

    compare() if DEVICE.type == "cuda" else isolated(compare, env={"INFERSAN": "0"})


def test_a_check_that_finds_nothing_fails_its_self_test():
    class Blind(Reference):
        def launch(self, page, *step):
            super().launch(page, *step)
            page.take()

    with pytest.raises(RuntimeError, match="wrong input"):
        step_check.prove(Blind(SHAPE), SHAPE)


def test_the_kernel_compiles_for_hopper(tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert ".entry check_step" in done.stdout, done.stderr
