"""What tests of several packages share."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import memhammer as mh
from memhammer.runtime.program import Program

# One chip each with 64 lanes, with 32, and from NVIDIA.
ARCHS = ("gfx942", "gfx1151", "sm_90a")


def outside_file(name, what):
    """A file that is not ours to ship, from the folder MEMHAMMER_REFERENCES. Skips without it."""
    folder = os.environ.get("MEMHAMMER_REFERENCES")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"needs {what}, as {name} in the folder MEMHAMMER_REFERENCES")
    return Path(folder, name)


def emulator():
    """A launcher that runs AMD machine code, instruction by instruction."""
    if not os.environ.get("TINYGRAD_SRC"):
        pytest.skip("the emulator needs TINYGRAD_SRC: see `make test-machine-code` in the README")
    if sys.version_info < (3, 11):
        pytest.skip("the emulator needs Python 3.11")
    from tests.emulator import run_hsaco

    return run_hsaco


def parse(text, **names):
    import tvm
    from tvm.script import tirx as T

    return tvm.script.from_source(text, {"T": T, **names})


def in_order(func, *args):
    """Copies of the arguments after TVM has run the function's loops in order on the CPU."""
    import tvm

    text = re.sub(r'T\.thread_binding\((.*), thread="[\w.]+"', r"T.serial(\1", func.script())
    text = re.sub(r', scope="[\w.]+"|(?m:^ *T\.(sblock_attr|reads|writes|assume)\(.*\n)', "", text)
    moves = ["s_tir.CompactBufferAllocation", "s_tir.PlanAndUpdateBufferAllocationLocation"]
    with tvm.transform.PassContext(disabled_pass=moves):
        compiled = tvm.tirx.build(parse(text), "llvm")
    given = [tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in args]
    compiled(*given)
    return [a.numpy() if hasattr(a, "numpy") else a for a in given]


def simulated(func, arch, *args, launcher=None):
    """Copies of the arguments after a simulated launch, and that launch. No binary is built."""
    copies = [a.copy() if isinstance(a, np.ndarray) else a for a in args]
    with mh.simulate(arch, launcher) as run:
        (func if isinstance(func, Program) else mh.jit(lambda _: func)(arch))(*copies)
    return copies, run.launches[0]
