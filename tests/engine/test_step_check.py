"""The step check's kernel against its reference: in Triton's interpreter, and on any GPU."""

import os
import random
import subprocess
import sys
from array import array
from itertools import accumulate

import pytest
import torch

from infersan.instrument.kernels import step_check
from infersan.instrument.kernels import step_check_layout as at
from infersan.instrument.kernels.step_check_kernel import Kernel
from infersan.instrument.kernels.step_check_reference import Reference
from lab.isolate import isolated

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE = at.Shape(DEVICE, ((0, 16), (2, 48)), 400, 1000)
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from infersan.instrument.kernels.step_check_kernel import check_step

source = triton.compiler.ASTSource(check_step, dict.fromkeys(check_step.arg_names, "i64"))
print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])
"""


def sound_step(seed):
    draw = random.Random(seed)
    counts = [1, draw.choice([1, 4, 300]), 3]
    starts = [draw.randrange(500) for _ in counts]
    edges, slacks = [0, *accumulate(counts)], [0, 0, 3]
    most = [*starts[:2], starts[2] + draw.randrange(4)]
    job = array("i", [*edges, 5, 6, 7, *most, *slacks]).tobytes()
    tokens = [(row, starts[row] + i) for row, n in enumerate(counts) for i in range(n)]
    owners = at.shared(SHAPE, 2, 200)
    slots = torch.full((3, len(tokens) + 2), -1)
    for lane, (group, size) in enumerate(SHAPE.groups):
        for token, (row, position) in enumerate(tokens):
            block = 1 + 60 * row + position // size
            owners[lane, block] = (5 + row) * at.SERIAL + position // size
            slots[group, token] = block * size + position % size
    positions = torch.tensor([position for _, position in tokens] + [0, 0])
    lengths = torch.tensor([s + n for s, n in zip(starts, counts, strict=True)] + [0]).int()
    dtype, width = draw.choice([*at.EXPONENTS]), draw.choice([7, 8192, 8195])
    # NaN on both sides of each row, which the kernel's wide loads take in.
    logits = torch.full((3, width + 3), torch.nan, dtype=dtype, device=DEVICE)[:, 1:-2]
    logits.normal_()[:, 2:4] = torch.tensor([-torch.inf, torch.finfo(dtype).max])
    ratio = draw.choice([1, 4])
    indices = (((positions + 1) // ratio)[:, None] - torch.arange(1, 1101)).clamp(min=-1).int()
    tensors = (t.to(DEVICE) for t in (positions, lengths, torch.tensor(edges).int(), slots))
    inputs = at.Inputs(*tensors, 3, len(tokens), 4, len(tokens) + 2)
    return job, owners, inputs, logits, at.Selection(indices.to(DEVICE), ratio)


def damage(seed, inputs, logits, selection):
    """Returns the plane that must show it."""
    draw = random.Random(seed)
    token, column = draw.randrange(inputs.tokens - 3), draw.choice([0, -1])
    bound = (inputs.positions[token] + 1) // selection.ratio
    plane, tensor, where, value = [
        (at.POSITION, inputs.positions, token, inputs.positions[token] + 1),
        (at.LENGTH, inputs.lengths, 1, inputs.lengths[1] - 1),
        (at.LENGTH, inputs.lengths, 3, draw.choice([-1, 1001])),
        (at.END, inputs.edges, 1, 2),
        (at.SLOT, inputs.slots, (0, token), draw.choice([-1, 1 << 40])),
        (at.SLOT + 1, inputs.slots, (2, token), inputs.slots[2, token] + draw.choice([1, 48])),
        (at.SLOT + 1, inputs.slots, (2, -1), 0),
        (at.LOGIT, logits, (1, column), torch.nan),
        (at.LOGIT, logits, (2, column), torch.inf),
        (at.INDEX, selection.indices, (token, column), draw.choice([bound, -2])),
    ][seed % 10]
    tensor[where] = value
    return plane


def evidence(backend, job, owners, inputs, logits, selection):
    page = at.Page(SHAPE)
    ticket = page.fill(job)
    examined = inputs.rows, len(logits), inputs.tokens if selection else 0
    assert not page.proves(ticket, *examined)
    backend.launch(page, owners, inputs, logits, selection)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    assert page.proves(ticket, *examined)
    for part in range(3):
        assert not page.proves(ticket, *(n + (i == part) for i, n in enumerate(examined)))
    return page.take()


def test_the_kernel_and_the_twin_find_the_same():
    def compare():
        from vllm.plugins import load_general_plugins

        load_general_plugins()  # for the lab's repairs to the interpreter
        for shape in (SHAPE, SHAPE._replace(groups=())):
            step_check.prove(Kernel(shape), shape)
        for seed in range(30):
            step = sound_step(seed)
            assert not any(evidence(Reference(SHAPE), *step))
            plane = damage(seed, *step[2:])
            if step[2].tokens > 100 and plane != at.INDEX:  # too slow to interpret
                step = (*step[:4], None)
            found = evidence(Kernel(SHAPE), *step)
            assert found == evidence(Reference(SHAPE), *step)
            assert found[at.FLAG] and len(found[plane]) == 1

    compare() if DEVICE.type == "cuda" else isolated(compare, env={"INFERSAN": "0"})


def test_a_check_that_finds_nothing_fails_its_self_test():
    class Blind(Reference):
        def launch(self, page, *step):
            super().launch(page, *step)
            page.take()

    with pytest.raises(RuntimeError, match="wrong input"):
        step_check.prove(Blind(SHAPE), SHAPE)


def test_the_kernel_compiles_for_hopper_with_wide_loads(tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert "ld.global.v4.b32" in done.stdout, done.stderr
