"""What the stand-in for HIP cannot vouch for, on a real GPU of either kind."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import memhammer as mh
from tests.runtime.programs import SCALE, scale
from tests.support import parse

pytestmark = pytest.mark.gpu
SERVE = """
import sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
import torch
import memhammer as mh

mh.load_bundle(sys.argv[1])
k, v = torch.randn(2, 256, 16, 2, 128, device="cuda", dtype=torch.bfloat16)
for queries, keys in ((300, 700), (1, 4000), (4, 2000), (1, 20)):
    q = torch.randn(queries, 8, 128, device="cuda", dtype=torch.bfloat16)
    batch = (torch.tensor(x).int().cuda() for x in ([0, queries], [keys], [range(256)]))
    out = mh.kernels.paged_attention(q, k, v, *batch, max_seqlen_q=queries)
    dense = (x.float().transpose(0, 1) for x in (q, *(c.flatten(0, 1)[:keys] for c in (k, v))))
    seen = torch.ones(queries, keys, dtype=torch.bool, device="cuda").tril(keys - queries)
    expected = torch.nn.functional.scaled_dot_product_attention(*dense, seen, enable_gqa=True)
    assert (out - expected.transpose(0, 1)).norm() < 0.01 * expected.norm()
"""


@pytest.fixture
def ones():
    return torch.ones(3, 64, device="cuda")


def test_a_first_launch_can_be_captured_and_replayed(ones):
    never_loaded = parse(SCALE.replace("def scale", "def captured"))
    program, out = mh.jit(lambda _: never_loaded)(mh.current_arch(ones)), torch.zeros_like(ones)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        program(ones, 2.0, out, 3)
        program(out, 3.0, ones, 3)
    assert not out.any()
    del program
    graph.replay()
    graph.replay()
    assert (ones == 36).all()


def test_new_threads_need_no_context(ones):
    """They make no call to PyTorch that would give them one."""
    program = mh.compile(parse(SCALE.replace("def scale", "def threaded")), mh.current_arch(ones))
    outs = torch.zeros(8, 100, 3, 64, device="cuda")
    rows = [list(each) for each in outs]

    def work(thread):
        for step, out in enumerate(rows[thread]):
            program(ones, thread * 100 + step, out, 3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert (outs.view(800, -1) == torch.arange(800, device="cuda")[:, None]).all()


def test_a_launch_waits_for_the_current_stream(ones):
    program, out = scale(mh.current_arch(ones)), torch.zeros_like(ones)
    program(ones, 1.0, out, 3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        ones.fill_(5)
        program(ones, 2.0, out, 3)
    torch.cuda.synchronize()
    assert (out == 10).all()


def test_a_bundle_that_was_built_without_a_gpu_serves_without_a_compiler(ones, tmp_path):
    root, bundle = Path(mh.__file__).parents[1], tmp_path / "bundle"
    model = ["--heads", "8", "--kv-heads", "2", "--head-size", "128", "--dtype", "bfloat16"]
    command = ["-m", "memhammer", "precompile", *model, "--arch", mh.current_arch(ones)]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *command, "-o", bundle], cwd=root, env=hidden, check=True)
    bare = os.environ | {"PATH": "", "MEMHAMMER_CACHE_MB": "0"}
    subprocess.run([sys.executable, "-c", SERVE, bundle], cwd=root, env=bare, check=True)


def test_repeated_calls_of_each_kernel_follow_their_new_tensors():
    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.float16)

    kernels, kept = mh.kernels, []
    batch = [torch.tensor(x).int().cuda() for x in ([0, 1], [2000], [range(125)])]
    for _ in range(4):
        a, b, q = random(96, 64), random(64, 80), random(1, 4, 64)
        k, v, out = random(125, 16, 4, 64), random(125, 16, 4, 64), random(1, 4, 64)
        kept += a, b, q, k, v, out
        assert torch.equal(kernels.permute(a, (1, 0)), a.T)
        torch.testing.assert_close(kernels.gemm(a, b), a @ b, atol=0.03, rtol=0)
        dense = [x.view(1, -1, 4, 64).transpose(1, 2) for x in (q, k, v)]
        expected = torch.nn.functional.scaled_dot_product_attention(*dense).view_as(q)
        rest = (batch[0], 1, batch[1], 2000, 0.125, True, (-1, -1), batch[2], 0, None, None, None)
        kernels.unified_attention(q, k, v, out, *rest)
        for result in (out, kernels.paged_attention(q, k, v, *batch), kernels.attention(*dense)):
            torch.testing.assert_close(result.view_as(q), expected, atol=1e-3, rtol=0)
