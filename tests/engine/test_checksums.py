"""The block checksum: its properties on each device, and the kernel and twin against its text."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from infersan.instrument.kernels import checksums
from infersan.instrument.kernels.checksums import BlockChecksums

KEY = 0x7EDC_BA98_F654_3210
BLOCKS = 11
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def noise(*shape, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.to(device).view(dtype).squeeze(-1)


def layouts(device):
    def of(*shape, dtype=torch.bfloat16):
        return noise(*shape, dtype=dtype, device=device)

    return {
        "dense": of(BLOCKS, 4, 5, 136),
        "tokens outside heads": of(BLOCKS, 3, 4, 16).transpose(1, 2),
        "keys and values outside blocks": of(2, BLOCKS, 3, 4, 8).permute(1, 3, 0, 2, 4),
        "padded pages": of(BLOCKS, 100, dtype=torch.float32)[:, :96].unflatten(1, (4, 24)),
        "word-aligned": of(BLOCKS, 4, 262, dtype=torch.float32)[..., 1:],
        "odd length": of(BLOCKS, 4, 131, dtype=torch.float8_e4m3fn),
        "odd address": of(BLOCKS, 65, dtype=torch.int8)[:, 1:].unflatten(1, (4, 16)),
        "every other element": of(BLOCKS, 4, 3, 6)[..., ::2],
        "scalar heads": of(BLOCKS, 8),
        "scalar blocks": of(BLOCKS, dtype=torch.int64),
        "empty blocks": of(BLOCKS, 4, 0),
    }


def of_all(buffer, key=KEY, shard=0):
    return BlockChecksums([buffer], shard).start([0], range(len(buffer)), key)()[0]


def by_definition(block, key, shard):
    """In Python's integers, for a block whose dims after the heads are in memory order."""

    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    words = []
    for head in torch.atleast_1d(block).cpu():
        raw = head.unsqueeze(-1).view(torch.uint8).numpy().tobytes()
        words += [int.from_bytes(raw[at : at + 4], "little") for at in range(0, len(raw), 4)]
    total = 0
    for number, word in enumerate(words, shard * len(words)):
        salt = mix(mix(number + key % 2**32) + key // 2**32)
        total += mix(word ^ salt) * (salt | 1)
    return total % 2**32


def assert_follows_definition(device, blocks):
    names, buffers = zip(*layouts(device).items(), strict=True)
    order = range(len(buffers))[::-1]
    sums = BlockChecksums(buffers, shard=3).start(order, blocks, KEY)()
    assert sums.dtype == np.uint32
    for index, row in zip(order, sums, strict=True):
        expected = [by_definition(buffers[index][block], KEY, 3) for block in blocks]
        assert row.tolist() == expected, names[index]
    ids = torch.tensor([-1, BLOCKS, 0, BLOCKS - 1, *blocks], device=device)
    on_device = BlockChecksums(buffers, shard=3).on_device
    assert on_device(ids[:0], KEY).shape == (len(buffers), 0)
    kept = on_device(ids, KEY).cpu().numpy().view(np.uint32)
    assert np.array_equal(kept[::-1, 4:], sums)
    assert np.array_equal(kept[:, :2], kept[:, 2:4])


def test_every_layout_follows_the_definition(device):
    assert_follows_definition(device, [10, 0, 3, 3, 9, 1, 2, 8, 7, 5])


def test_the_kernel_follows_the_definition_under_the_interpreter():
    pytest.importorskip("triton")
    # Triton chooses its interpreter once, on import.
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_shards_add_up_to_the_whole(device):
    for name, whole in layouts(device).items():
        for count in (2, 4) if whole.dim() > 1 else ():
            parts = [of_all(part, shard=s) for s, part in enumerate(whole.chunk(count, 1))]
            assert np.array_equal(np.sum(parts, 0, np.uint32), of_all(whole)), name


def test_where_a_block_lies_does_not_matter(device):
    original = noise(3, 4, 5, 8, device=device)
    heads_inside = original.transpose(1, 2).contiguous().transpose(1, 2)
    moved = noise(9, 4, 5, 11, device=device)[::3, :, :, 1:9].copy_(original)
    buffers = [original, heads_inside, moved, original.view(torch.int8)]
    sums = BlockChecksums(buffers).start(range(4), range(3), KEY)()
    assert (sums == of_all(original.cpu())).all()
    assert np.array_equal(of_all(original.flip(0)), sums[0, ::-1])


def test_a_heads_bytes_are_taken_in_memory_order(device):
    buffer = noise(3, 4, 5, 8, device=device)
    assert np.array_equal(of_all(buffer.transpose(2, 3)), of_all(buffer))
    assert (of_all(buffer.transpose(2, 3).contiguous()) != of_all(buffer)).all()


def test_every_bit_of_the_view_counts_and_no_other(device):
    flips = np.packbits(np.eye(2 * 9 * 8, dtype=np.uint8), axis=1).reshape(-1, 2, 9)
    block = noise(1, 2, 9, dtype=torch.uint8, device=device)
    flipped = block ^ torch.from_numpy(flips).to(device)
    changed = of_all(flipped[..., :7]) != of_all(block[..., :7])
    assert np.array_equal(changed, flips[..., :7].any((1, 2)))


@pytest.mark.parametrize("dim", [1, 2, 3], ids=["heads", "tokens", "words"])
def test_a_swap_shows(device, dim):
    buffer = noise(50, 4, 4, 4, dtype=torch.int32, device=device)
    swapped = buffer.index_select(dim, torch.tensor([0, 2, 1, 3], device=device))
    assert (of_all(swapped) != of_all(buffer)).all()


@pytest.mark.parametrize("bits", [0x80000000, 0x80008000, 1], ids=hex)
def test_the_same_flip_in_two_words_does_not_cancel(device, bits):
    first, second = np.triu_indices(256, 1)
    blocks = np.zeros((len(first) + 1, 1, 256), np.uint32)
    rows = np.arange(len(first))
    blocks[rows, 0, first] = blocks[rows, 0, second] = bits
    *flipped, untouched = of_all(torch.from_numpy(blocks.view(np.int32)).to(device))
    assert untouched not in flipped


def test_values_that_compare_alike_are_told_apart(device):
    zeros_and_nans = torch.tensor([0, -0x8000, 0x7FC0, 0x7FC1], dtype=torch.int16, device=device)
    assert len(set(of_all(zeros_and_nans.view(torch.bfloat16)))) == 4


def test_every_bit_of_the_key_counts_even_for_zeros(device):
    zeros = BlockChecksums([torch.zeros(1, 2, 64, device=device)])
    sums = {zeros.start([0], [0], key)().item() for key in [0, *(1 << n for n in range(63))]}
    assert len(sums - {0}) == 64


def test_outstanding_results_are_of_the_memory_at_their_start(device):
    buffer = torch.zeros(4, 2, 64, device=device)
    subject, pending = BlockChecksums([buffer]), []
    for value in range(5):
        buffer.fill_(value)
        pending.append(subject.start([0], range(4), KEY))
    buffer.fill_(-1)
    with ThreadPoolExecutor(1) as thread:
        for value in reversed(range(5)):
            expected = of_all(torch.full((4, 2, 64), float(value)))
            assert np.array_equal(thread.submit(pending[value]).result()[0], expected)


@pytest.mark.parametrize(
    ("buffers", "blocks", "words"),
    [
        ([0, 1], [0, 3], "block 3"),
        ([0], [-1], "block -1"),
        ([0], [2**32], "block 4294967296"),
        ([2], [0], "buffer 2"),
        ([-1], [0], "buffer -1"),
    ],
)
def test_an_index_out_of_range_raises_on_the_host(device, buffers, blocks, words):
    subject = BlockChecksums([noise(5, 2, 8, device=device), noise(3, 2, 8, device=device)])
    with pytest.raises(IndexError, match=words):
        subject.start(buffers, blocks, KEY)
    assert subject.start([0], [4], KEY)().shape == (1, 1)


def test_nothing_to_check_gives_an_empty_result(device):
    subject = BlockChecksums([noise(2, 2, 8, device=device)])
    assert subject.start([0], [], KEY)().shape == (1, 0)
    assert subject.start([], [0, 1], KEY)().shape == (0, 2)


def test_buffers_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="cpu, meta"):
        BlockChecksums([torch.zeros(1, 1), torch.zeros(1, 1, device="meta")])


def test_a_result_does_not_keep_the_buffers_alive(device):
    buffer = noise(2, 2, 8, device=device)
    memory, expected = StorageWeakRef(buffer.untyped_storage()), of_all(buffer.cpu())
    pending = BlockChecksums([buffer]).start([0], [0, 1], KEY)
    del buffer
    gc.collect()
    assert memory.expired()
    assert np.array_equal(pending()[0], expected)


@needs_gpu
def test_blocks_beyond_four_gigabytes_agree_with_the_twin():
    pool = torch.empty(2, 140_000, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    buffer = pool.permute(1, 3, 0, 2, 4)
    buffer[-20:] = last = noise(20, 8, 2, 16, 128)
    sums = BlockChecksums([buffer]).start([0], range(139_980, 140_000), KEY)()
    assert np.array_equal(sums[0], of_all(last))


@needs_gpu
def test_start_neither_waits_nor_compiles_and_a_result_waits_only_for_itself(monkeypatch):
    from infersan.instrument.kernels import checksum_kernel

    buffers = list(layouts("cuda").values())
    subject = BlockChecksums(buffers)
    monkeypatch.setattr(checksum_kernel._checksums, "compile", None)
    stream, before = torch.cuda.Stream(), torch.cuda.Event()
    half_a_second = 10**9
    with torch.cuda.stream(stream):
        buffers[0].zero_().add_(1)  # a kernel's first use can wait for the device
        torch.cuda._sleep(half_a_second)
        before.record()
        buffers[0].zero_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = [subject.start([0] * n, [1] * n, KEY >> n) for n in (1, 2, 16, 33)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not before.query()
        torch.cuda._sleep(half_a_second)
    sums = [read() for read in pending]
    assert not stream.query()
    for each in sums:
        assert (each == of_all(buffers[0].cpu(), KEY >> len(each))[1]).all()
    stream.synchronize()


if __name__ == "__main__":
    from infersan.instrument.kernels.checksum_kernel import Kernel

    checksums._backend = Kernel
    assert_follows_definition("cpu", [10, 0, 3, 3, 9, 1, 2, 8, 7])
