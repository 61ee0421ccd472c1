"""The compiler in a child process. Its folder is empty here, so the child finds this TVM."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import memhammer as mh
from memhammer import _toolchain, backend
from memhammer.cli import main
from memhammer.definition import child
from memhammer.deploy import compiler_setup


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One child serves the whole file, since importing PyTorch and TVM takes seconds."""
    made = tmp_path_factory.mktemp("compiler").resolve()
    (made / _toolchain.COMPILER_MARK).touch()
    yield made
    child.stop_children()


@pytest.fixture
def private(folder, monkeypatch):
    monkeypatch.setenv("MEMHAMMER_COMPILER", str(folder))
    monkeypatch.setattr(backend, "build", None)  # this process must compile nothing
    return folder


@pytest.fixture
def author(author, tmp_path):
    """Its files are older than the child, as a deployed module's are."""

    def write(**options):
        module = author(**options)
        os.utime(tmp_path / "my_constants.py", (1, 1))
        return module

    return write


def binary(module):
    return module.program("gfx942", "float32").binary


def test_a_child_builds_and_simulates_and_the_cache_keeps_its_work(author, private, monkeypatch):
    module, x = author(name="built_by_child"), torch.randn(300, 2)[:, 0]
    with mh.simulate("gfx942") as run:
        assert torch.equal(module.scale(x), x * 2)
    assert run.launches[0].lds_conflicts == 0
    monkeypatch.setattr(child, "call", None)
    assert binary(author(name="built_by_child")) == run.launches[0].binary


def test_a_childs_compile_error_reads_as_ones_own(author, private):
    module = author(name="refused_by_child")
    with pytest.raises(mh.CompileError, match="unknown architecture"):
        child.call(private, "a lookup", mh.lower, None, "gfx803")
    with pytest.raises(mh.CompileError, match="the compiler's process raised"):
        _ = module.program("gfx942", "no such type").binary


def test_a_kernel_that_the_child_would_write_otherwise_is_refused(author, private):
    module = author(name="changed_global")
    module.FACTOR = 3.0
    with pytest.raises(mh.CompileError, match=r"finds another 'mine\.scale'"):
        binary(module)
    local = mh.define("mine.local")(lambda arch: None)
    with pytest.raises(mh.CompileError, match="top level of a module"):
        _ = local("gfx942").binary


def test_a_child_that_dies_or_hangs_is_named_and_replaced(tmp_path, monkeypatch):
    def ask(function, *args):
        return child.call(tmp_path, "the work", function, *args)

    first = ask(os.getpid)
    with pytest.raises(mh.CompileError, match=r"(?s)on the work, .* by signal 6 .*last words"):
        ask(exec, "import os; os.write(2, b'last words'); os.abort()")
    with pytest.raises(mh.CompileError, match="exited with status 3"):
        ask(os._exit, 3)
    stuck = ask(os.getpid)
    with monkeypatch.context() as patch, pytest.raises(mh.CompileError, match="gave no answer"):
        patch.setenv("MEMHAMMER_COMPILER_TIMEOUT", "0.2")
        ask(os.kill, stuck, signal.SIGSTOP)
    assert not Path(f"/proc/{stuck}").exists()
    idle = ask(os.getpid)
    os.kill(idle, signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    assert len({first, stuck, idle, ask(os.getpid)}) == 4
    child._children.pop((os.getpid(), tmp_path)).stop()
    monkeypatch.setenv("MEMHAMMER_COMPILER_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="must be a number of seconds"):
        ask(os.getpid)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_workers_that_miss_at_once_build_once(author, monkeypatch):
    """The first to get its turn dies in mid-build, which must cost the others nothing."""
    module, build, fork = author(), backend.build, multiprocessing.get_context("fork")
    attempts, together = fork.Value("i"), fork.Barrier(8)

    def counted(*args):
        attempts.value += 1
        if attempts.value == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.3)
        return build(*args)

    monkeypatch.setattr(backend, "build", counted)
    workers = [fork.Process(target=lambda: (together.wait(), binary(module))) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert sorted(worker.exitcode for worker in workers) == [-signal.SIGKILL, *[0] * 7]
    assert attempts.value == 2


@pytest.mark.parametrize(
    ("place", "text", "cause"),
    [
        ("site-packages/tilelang/3rdparty", "tirx = None", "another package's own"),
        ("site-packages", "raise OSError('undefined symbol')", "undefined symbol"),
    ],
)
def test_a_tvm_that_cannot_serve_is_left_alone_and_named(tmp_path, place, text, cause):
    (tmp_path / place / "tvm").mkdir(parents=True)
    (tmp_path / place / "tvm/__init__.py").write_text(text)
    code = f"""
import contextlib, sys, memhammer as mh
sys.path.insert(0, {str(tmp_path / place)!r})
with contextlib.suppress(OSError):
    import tvm
mh.define("mine.any")(lambda arch: None)("gfx942").binary
"""
    root = Path(mh.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert "CompileError" in last and cause in last and "memhammer setup-compiler" in last


def test_setting_up_replaces_only_a_compiler_and_only_by_one_that_works(
    tmp_path, monkeypatch, capsys
):
    folder = tmp_path / "compiler"
    monkeypatch.setenv("MEMHAMMER_COMPILER", str(folder))
    folder.mkdir()
    (folder / "notes").write_text("mine")
    assert main(["setup-compiler"]) == 1
    assert "holds other files" in capsys.readouterr().err

    def install_a_broken_tvm(target):
        target.mkdir()
        (target / "tvm.py").write_text("raise ImportError('no such symbol')")

    (folder / _toolchain.COMPILER_MARK).touch()
    monkeypatch.setattr(compiler_setup, "_install", install_a_broken_tvm)
    assert main(["setup-compiler"]) == 1
    assert "no such symbol" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["compiler"] and (folder / "notes").exists()
    names = " ".join(compiler_setup.requirements())
    assert "apache-tvm-ffi" in names and "islpy" in names and "torch" not in names
