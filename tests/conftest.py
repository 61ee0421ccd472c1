import gc
import inspect
import os
import tempfile

import pytest
from hypothesis import settings

from memhammer import CompileError

os.environ["MEMHAMMER_CACHE_DIR"] = os.environ.get("MEMHAMMER_TEST_CACHE") or tempfile.mkdtemp()
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Sweeping PyTorch's and TVM's objects again and again took a quarter of the tests' time.
gc.set_threshold(100_000, 20, 20)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "machine_code: runs AMD code in the emulator")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that calls `emulator()` itself needs no marker, unless it takes `emulated`."""
    for item in items:
        marks_itself = "emulated" in item.fixturenames
        if "emulator" in inspect.unwrap(item.function).__code__.co_names and not marks_itself:
            item.add_marker("machine_code")


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except CompileError as error:
        if error.cause.startswith("no ptxas found"):
            pytest.skip("needs ptxas")
        raise


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
