"""The random programs on real hardware, where waves do run side by side."""

import ml_dtypes
import numpy as np
import pytest
import torch

import memhammer as mh
from memhammer.runtime import tensors
from tests.generated.test_generated import assert_serial_reading, batches, for_each_program


def on_gpu(array):
    kind, _ = tensors.describe(array, "array")
    flat = tensors.flat_view(array, kind)
    memory = torch.from_numpy(flat.view(np.uint8).copy()).cuda().view(getattr(torch, kind.dtype))
    return memory.as_strided(kind.shape, kind.strides)


def on_cpu(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    raw = tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return raw.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


@pytest.mark.gpu
@batches("MEMHAMMER_PROGRAMS", 80)
def test_on_the_gpu(batch):
    def check(program):
        args = [on_gpu(a) if isinstance(a, np.ndarray) else a for a in program.args()]
        first = next(arg for arg in args if isinstance(arg, torch.Tensor))
        mh.compile(program.func(), mh.current_arch(first))(*args)
        results = [on_cpu(a) if isinstance(a, torch.Tensor) else a for a in args]
        assert_serial_reading(program, results)

    for_each_program(3000 + batch, check)
