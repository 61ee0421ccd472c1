"""The generated programs on real hardware, where waves do run side by side."""

import numpy as np
import pytest
import torch

import memhammer as mh
from tests.generated.programs import generate

BATCH = 10


def run_on(device, program):
    """Returns the guarded arguments, as the program left them."""
    guarded = program.guarded()
    raw = {n: torch.tensor(g.memory.view(np.uint8), device=device) for n, g in guarded.items()}
    tensors = {
        name: g.view_of(raw[name].view(getattr(torch, g.memory.dtype.name)))
        for name, g in guarded.items()
    }
    arch = mh.current_arch(next(iter(raw.values())))
    mh.compile(program.func(), arch)(*(program.arguments | tensors).values())
    for name, g in guarded.items():
        g.memory.view(np.uint8)[:] = raw[name].cpu().numpy()
    return guarded


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(3000, 3200, BATCH))
def test_on_the_gpu(first):
    for seed in range(first, first + BATCH):
        program = generate(seed)
        assert program.difference(run_on("cuda", program)) == "", f"seed {seed}"
