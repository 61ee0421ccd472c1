import importlib
import sys

import pytest

from memhammer.runtime import bundle
from memhammer.tuning import tuned

KERNEL = """
import os
import torch
import memhammer as mh

FACTOR = float(os.environ.get("FACTOR", 2))
TILES = [{"chunk": 256}, {"chunk": 64}]


@mh.define("mine.scale", tiles=TILES)
def program(arch, dtype, tiles):
    from tvm.script import tirx as T
    from my_constants import OFFSET

    @T.prim_func(s_tir=True)
    def scale(a: T.handle, b: T.handle):
        n, step = T.int32(), T.int32()
        A = T.match_buffer(a, (n,), dtype, strides=(step,))
        B = T.match_buffer(b, (n,), dtype)
        for group in T.thread_binding(T.ceildiv(n, tiles.chunk), thread="blockIdx.x"):
            for i in range(tiles.chunk):
                if group * tiles.chunk + i < n:
                    B[group * tiles.chunk + i] = A[group * tiles.chunk + i] * FACTOR + OFFSET

    return scale


@mh.operator("mine::scale", reference=lambda x: x * 2, backward=lambda gradient, x: scale(gradient))
def scale(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    program(mh.current_arch(x), str(x.dtype)[6:])(x, out)
    return out
"""


@pytest.fixture
def author(tmp_path, monkeypatch):
    """Writes an author's module, with some text replaced, and imports it as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("memhammer.definition.sources.IMPORTED", float("inf"))
    monkeypatch.setattr("memhammer.runtime.cache.IMPORTED", float("inf"))
    monkeypatch.setattr(bundle, "LOADED", [])
    monkeypatch.setattr(bundle, "TILES", [])
    monkeypatch.setenv("MEMHAMMER_CACHE_DIR", str(tmp_path / "cache"))
    tuned.reload()
    loaded = {"my_constants"}

    def forget():
        for module in loaded:
            sys.modules.pop(module, None)

    def write(*changes, name="my_kernel", offset="0.0"):
        text = KERNEL
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / f"{name}.py").write_text(text)
        (tmp_path / "my_constants.py").write_text(f"OFFSET = {offset}\n")
        (tmp_path / "calls.py").write_text(f"import torch, {name}\n{name}.scale(torch.randn(512))")
        loaded.add(name)
        forget()
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    forget()
    tuned.reload()
