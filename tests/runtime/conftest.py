import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from memhammer.runtime import drivers, gpu
from tests.runtime.rocm import CHIPS, Rocm


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    """Loaded from a folder that no search path names, as PyTorch's own copy is."""
    if torch.version.hip or not shutil.which("cc"):
        pytest.skip("the stand-in for HIP needs a C compiler, and no real HIP beside it")
    pytest.importorskip("elftools")
    path = tmp_path_factory.mktemp("rocm lib") / "libamdhip64.so.7"
    source = Path(__file__).with_name("hip_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", path], check=True)
    return ctypes.CDLL(path)


def _forget_the_gpus():
    for remembered in (drivers.driver, gpu.arch_of, gpu._load):
        remembered.cache_clear()


@pytest.fixture
def rocm(hip_library, monkeypatch):
    machine = Rocm(hip_library)
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(CHIPS))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n: SimpleNamespace(gcnArchName=CHIPS[n])
    )
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", machine.streams.__getitem__, raising=False
    )
    _forget_the_gpus()
    yield machine
    _forget_the_gpus()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMHAMMER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MEMHAMMER_CACHE_MB", raising=False)
    return tmp_path / "cache" / "kernels"
