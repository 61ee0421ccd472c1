"""Finding a race or a bank conflict with the simulator.

Shared memory is 32 banks of 4 bytes, and each bank serves one word in a cycle:

    bank       0   1   2  ...  31        Lanes that read words 0, 1, 2, ... take one cycle.
    words      0   1   2  ...  31        Lanes that read words 0, 32, 64, ... queue at bank 0.
              32  33  34  ...  63
"""

import numpy as np
import tvm
from tvm.script import tirx as T

import memhammer as mh

ARCH, WORDS = "gfx1151", 4096


@T.prim_func(s_tir=True)
def every_nth(A: T.Buffer((WORDS,), "float32"), step: T.int32, B: T.Buffer((64,), "float32")):
    for _wave in T.thread_binding(2, thread="threadIdx.y"):
        with T.sblock():
            table = T.sblock_alloc_buffer((WORDS,), "float32", scope="shared")
            with T.sblock("load"):
                T.sblock_attr({"auto_copy": 1})
                for i in range(WORDS):
                    table[i] = A[i]
            with T.sblock("pick"):
                T.sblock_attr({"auto_copy": 1, "vector_bytes": 4})  # one word for each lane
                for i in range(64):
                    B[i] = table[i * step]


def conflicts(func, step: int) -> int:
    a, b = np.arange(WORDS, dtype="float32"), np.empty(64, "float32")
    with mh.simulate(ARCH) as run:
        mh.compile(func, ARCH)(a, step, b)
    assert np.array_equal(b, a[::step][:64])
    return run.launches[0].lds_conflicts


def show_fault(func, step: int) -> None:
    try:
        conflicts(func, step)
    except mh.SimulationError as error:
        print(f"  SimulationError: {error}")
    else:
        raise AssertionError("the fault went unseen")


if __name__ == "__main__":
    # The compiler swizzles away the conflicts that it can foresee, and `program.report` lists any
    # that are left. These depend on an argument, so only a run shows them.
    print("Cycles lost to bank conflicts. An odd step, such as a row padded by one, loses none.")
    for step in (1, 2, 4, 8, 16, 32, 33):
        lost = conflicts(every_nth, step)
        print(f"  step {step:2}: {lost:2} {'#' * lost}")

    print("\nA step that is too long would read garbage on a GPU. Here it names the thread:")
    show_fault(every_nth, 66)

    # The compiler places every barrier, so a race takes some help: edit the per-thread code.
    print("\nWithout its barrier, one wave reads what the other may not have written yet:")
    lines = mh.lower(every_nth, ARCH).script().splitlines()
    racy = "\n".join(line for line in lines if "storage_sync" not in line)
    show_fault(tvm.script.from_source(racy), 33)
