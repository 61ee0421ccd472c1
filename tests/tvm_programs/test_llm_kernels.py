"""The attention kernels that TVM ships for MLC-LLM, taken from the installed TVM as they are."""

import functools
import math

import pytest
import torch
from tvm.relax.frontend.nn.llm import _decode_kernels, _prefill_kernels
from tvm.relax.frontend.nn.llm.tree_attn import tree_attn, tree_attn_with_paged_kv_cache

import memhammer as mh
from tests.support import emulator

CHIPS = ("gfx942", "gfx1151")
KV_HEADS, HEADS, SIZE, PAGE, HALF = 1, 4, 64, 16, "float16"
ROPE_SCALE, ROPE_THETA, SCALE = 1.0, 1e4, 0.15
NO_SCALING = object()  # of the rotary embedding: an empty dict, which a cache cannot hash
SHAPE = (KV_HEADS, HEADS, SIZE, HALF)
each_chip = pytest.mark.parametrize("arch", CHIPS)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    return ints([0, *lengths]).cumsum(0, dtype=torch.int32)


def rotated(x, positions):
    angles = positions[:, None, None] / ROPE_THETA ** (torch.arange(SIZE) * 2 % SIZE / SIZE)
    first, second = x.float().chunk(2, -1)
    return (angles.cos() * x + angles.sin() * torch.cat([-second, first], -1)).half()


class Batch:
    def __init__(self, queries, keys, size=SIZE, value_size=None):
        torch.manual_seed(0)
        self.queries, self.keys = queries, keys
        self.q = torch.randn(sum(queries), HEADS, size).half()
        self.k, self.v = torch.randn(2, sum(keys), KV_HEADS, size).half()
        self.v = self.k[..., :value_size] if value_size else self.v
        self.out = torch.zeros(sum(queries), HEADS, value_size or size).half()
        self.lse = torch.zeros(sum(queries), HEADS)
        self.positions = ints(
            [n - m + i for m, n in zip(queries, keys, strict=True) for i in range(m)]
        )
        self.offsets = ints([0] * len(keys))

    def paged(self):
        """The pages, where each sequence's start in the table, the table and the last's length."""
        counts = [-(-n // PAGE) for n in self.keys]
        table = torch.randperm(sum(counts)).int()
        pages = torch.zeros(len(table), 2, KV_HEADS, PAGE, self.k.shape[-1]).half()
        for own, *pair in zip(
            table.split(counts), self.k.split(self.keys), self.v.split(self.keys), strict=True
        ):
            for side, rows in enumerate(pair):
                for page, part in zip(own, rows.split(PAGE), strict=True):
                    pages[page, side, :, : len(part), : part.shape[-1]] = part.transpose(0, 1)
        return pages, starts(counts), table, ints([(n - 1) % PAGE + 1 for n in self.keys])

    def check(self, rope=False, masks=None):
        parts = self.q.split(self.queries), self.k.split(self.keys), self.v.split(self.keys)
        results = self.out.split(self.queries), self.lse.split(self.queries)
        for number, (q, k, v, out, lse) in enumerate(zip(*parts, *results, strict=True)):
            places = torch.arange(len(k))
            seen = places <= places[-len(q) :, None]
            if masks:
                seen[:, -len(q) :] = masks[number]
            if rope:
                q, k = rotated(q, places[-len(q) :]), rotated(k, places)
            scores = torch.einsum("qhd,kd->hqk", q.float(), k[:, 0].float()) * SCALE
            scores = scores.masked_fill(~seen, -math.inf)
            want = (scores.softmax(-1) @ v[:, 0].float()).transpose(0, 1)
            torch.testing.assert_close(out.float(), want, atol=4e-3, rtol=2e-3)
            torch.testing.assert_close(lse, scores.logsumexp(-1).T / math.log(2), atol=4e-3, rtol=0)


@functools.cache
def kernel(make, *args):
    """Both chips have the limits that TVM reads, so they share the slow parsing."""
    return make(*({} if arg is NO_SCALING else arg for arg in args), mh.target(CHIPS[0]))


def run(func, arch, *args, launcher=None):
    with mh.simulate(arch, launcher):
        mh.jit(lambda _: func)(arch)(*args)


def trees(sizes):
    """A root with leaves: the table of each node's interval, and whom each node sees."""
    table = ints([[i, i + 1] if i else [0, n] for n in sizes for i in range(n)])
    return table, [torch.eye(n, dtype=bool) | (torch.arange(n) == 0) for n in sizes]


def check_prefill(arch, rope, launcher=None):
    func = kernel(_prefill_kernels._attention_prefill, *SHAPE, False, NO_SCALING)
    b = Batch([5, 9], [19, 9])
    args = b.q, starts(b.queries), *b.paged(), b.offsets, b.positions, b.out, b.lse
    run(func, arch, *args, 1, rope, ROPE_SCALE, ROPE_THETA, SCALE, launcher=launcher)
    b.check(rope)


def check_decode(arch, rope, launcher=None):
    func = kernel(_decode_kernels._attention_decode, *SHAPE, False, NO_SCALING)
    b = Batch([1, 1], [37, 3])
    args = b.q, *b.paged(), b.offsets, b.positions, b.out, b.lse
    run(func, arch, *args, rope, ROPE_SCALE, ROPE_THETA, SCALE, launcher=launcher)
    b.check(rope)


@pytest.mark.parametrize("check", [check_prefill, check_decode])
@pytest.mark.parametrize(("arch", "rope"), [("gfx942", 1), ("gfx1151", 0)])
def test_paged(check, arch, rope):
    check(arch, rope)


@pytest.mark.parametrize("check", [check_prefill, check_decode])
@each_chip
def test_paged_as_machine_code(check, arch):
    check(arch, 1, emulator())


@each_chip
def test_ragged(arch):
    func = kernel(
        _prefill_kernels._attention_prefill_ragged, KV_HEADS, HEADS, SIZE, SIZE, HALF, NO_SCALING
    )
    b = Batch([5, 2], [12, 2])
    args = b.q, starts(b.queries), b.k, b.v, starts(b.keys), b.positions, b.offsets, b.out, b.lse
    run(func, arch, *args, 1, 0, ROPE_SCALE, ROPE_THETA, SCALE)
    b.check()


@each_chip
def test_mla(arch):
    func = kernel(_prefill_kernels._attention_prefill_mla, HEADS, 64, 32, HALF, False)
    b = Batch([3, 1], [18, 4], size=96, value_size=64)
    pages, *tables = b.paged()
    latent = pages[:, 0, 0].contiguous()
    run(func, arch, b.q, starts(b.queries), latent, *tables, b.out, b.lse, 1, SCALE)
    b.check()


@each_chip
def test_tree(arch):
    b, (table, masks) = Batch([5, 3], [5, 3]), trees([5, 3])
    first = starts(b.queries)
    args = b.q, first, b.k, b.v, first, b.positions, first, table, b.out, b.lse
    func = kernel(tree_attn, *SHAPE, NO_SCALING)
    run(func, arch, *args, 0, ROPE_SCALE, ROPE_THETA, SCALE)
    b.check(masks=masks)


@each_chip
def test_paged_tree(arch):
    b, (table, masks) = Batch([5, 3], [18, 3]), trees([5, 3])
    first = starts(b.queries)
    args = b.q, first, *b.paged(), b.offsets, b.positions, b.out, b.lse
    func = kernel(tree_attn_with_paged_kv_cache, *SHAPE, NO_SCALING)
    run(func, arch, *args, 0, ROPE_SCALE, ROPE_THETA, SCALE, first, table)
    b.check(masks=masks)


@each_chip
@pytest.mark.parametrize("size", [64, 512])  # at 512, several waves read what one of them replaces
def test_merge(arch, size):
    torch.manual_seed(0)
    values, lses = torch.randn(2, 3, HEADS, size).half(), torch.randn(2, 3, HEADS)
    weights = (lses * math.log(2)).softmax(0)
    want, total = (values * weights[..., None]).sum(0), lses.exp2().sum(0).log2()
    func = kernel(_decode_kernels._merge_state_inplace, HEADS, size, HALF)
    run(func, arch, values[0], lses[0], values[1], lses[1])
    torch.testing.assert_close(values[0], want.half())
    torch.testing.assert_close(lses[0], total)
