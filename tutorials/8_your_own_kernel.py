"""Your own kernel: defined, differentiable, tuned, bundled, and served without TVM."""

import os
import subprocess
import sys
import tempfile

import torch

import memhammer as mh

ARCH = "gfx942"


# A name, a configuration (here `dtype`) and tiles to choose from. With `specialize`, a length that
# is a multiple of 16 gets a program that knows it.
@mh.define("tutorial.multiply", tiles=[{"chunk": 1024}, {"chunk": 256}], specialize=True)
def program(arch: str, dtype: str, tiles):
    from tvm.script import tirx as T  # in here, so that a server can import this file without it

    @T.prim_func(s_tir=True)
    def multiply(a: T.handle, b: T.handle, out: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n,), dtype)
        B = T.match_buffer(b, (n,), dtype)
        Out = T.match_buffer(out, (n,), dtype)
        for group in T.thread_binding(T.ceildiv(n, tiles.chunk), thread="blockIdx.x"):
            for i in range(tiles.chunk):
                if group * tiles.chunk + i < n:
                    at = group * tiles.chunk + i
                    Out[at] = A[at] * B[at]

    return multiply


def backward(gradient, a, b):
    return multiply(gradient.contiguous(), b), multiply(gradient.contiguous(), a)


# The function allocates and launches. Repeated calls are replayed, and torch.compile sees one node.
@mh.operator("tutorial::multiply", reference=torch.mul, backward=backward)
def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(a)
    program(mh.current_arch(a), str(a.dtype).removeprefix("torch."))(a, b, out)
    return out


def python(*words: str, **variables: str) -> None:
    print("\n$ python", *words, flush=True)
    variables |= {"MEMHAMMER_TUNED_FILE": "tuned.json", "MEMHAMMER_CACHE_MB": "0"}
    subprocess.run([sys.executable, *words], cwd=folder, env=os.environ | variables, check=True)


a, b = torch.randn(2048, requires_grad=True), torch.randn(2048)
if os.environ.get("STEP") == "build":  # `tune` and `precompile` run this, to see the calls
    multiply(a, b)
elif os.environ.get("STEP") == "serve":  # a launcher stands in for the card
    sys.modules["tvm"] = None  # as if it were not installed
    with mh.simulate(ARCH, lambda binary, name, grid, *_: print(f"would launch {name} on {grid}")):
        mh.load_bundle("my.bundle")
        multiply(a, b)
elif __name__ == "__main__":
    with mh.simulate(ARCH):  # on a GPU, leave this out
        multiply(a, b).sum().backward()
    assert torch.equal(a.grad, b)
    script = os.path.abspath(__file__)
    with tempfile.TemporaryDirectory() as folder:
        options = "--script", script, "--arch", ARCH, "-j", "1"
        python("-m", "memhammer", "tune", *options, STEP="build")
        python("-m", "memhammer", "precompile", *options, "-o", "my.bundle", STEP="build")
        python(script, STEP="serve")
