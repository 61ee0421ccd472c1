import dataclasses
import errno
import multiprocessing
import os
import pwd
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import memhammer as mh
from memhammer import _lock, _toolchain, backend
from memhammer.runtime import cache
from memhammer.runtime.image import StoredImage
from memhammer.runtime.signature import Signature
from tests.runtime.programs import SCALE, scale, scale_function
from tests.support import parse

FILL = """
import random, sys
from memhammer.runtime import cache
from memhammer.runtime.image import StoredImage
from memhammer.runtime.signature import Signature

for step in range(60):
    key = str(step % 6)
    parts = random.Random(key).randbytes(200_000), b""
    found = cache.load(key, {})
    assert found is None or found.parts == parts
    cache.store(key, {}, StoredImage(key, "gfx942", (1, 1, 1), 0, Signature((), (), (), ()), parts))
"""


def filler(size):
    parts = random.Random(0).randbytes(size), b""
    return StoredImage("filler", "gfx942", (1, 1, 1), 0, Signature((), (), (), ()), parts)


@pytest.fixture
def builds(cache_folder, monkeypatch):
    """The architecture of each binary that is built."""
    built, build = [], backend.build
    monkeypatch.setattr(cache, "IMPORTED", time.time())
    monkeypatch.setattr(backend, "build", lambda f, arch: built.append(arch.name) or build(f, arch))
    return built


def test_a_second_program_comes_from_the_disk_and_can_do_all_that_the_first_can(builds):
    first = mh.compile(scale_function(), "gfx942")
    second = mh.compile(parse(SCALE), "gfx942")
    assert (second.binary, second.assembly) == (first.binary, first.assembly)
    assert scale().binary == first.binary
    assert builds == ["gfx942"]
    b = np.zeros((2, 64), "f4")
    with mh.simulate("gfx942"):
        second(b + 2, 3.0, b, 2)
    assert (b == 6).all()
    assert str(second.report) == str(first.report)


def test_whatever_changes_the_binary_changes_the_key(builds, monkeypatch):
    texts = [SCALE.replace("* factor", f"* T.float32({x})") for x in ("1.0000001", "1.0000002")]
    texts.append(texts[0].replace("def scale", "def other"))
    binaries = {mh.compile(parse(text), "gfx942").binary for text in texts}
    binaries.add(mh.compile(parse(texts[0]), "gfx90a").binary)
    assert len(binaries) == len(builds) == 4
    monkeypatch.setattr(cache, "source_digest", lambda: "another compiler")
    mh.compile(parse(texts[0]), "gfx90a")
    assert len(builds) == 5


def test_a_users_function_is_not_trusted_to_depend_on_its_arguments_alone(builds):
    def write(arch):
        return parse(SCALE.replace("* factor", f"* {constant}"))

    binaries = set()
    for constant in (2, 3):  # noqa: B007
        binaries.add(mh.jit(write)("gfx942").binary)
    assert len(binaries) == 2


def test_the_digest_covers_kernels_and_schedules_and_not_the_location(tmp_path):
    copy = shutil.copytree(Path(mh.__file__).parent, tmp_path / "memhammer")
    command = [
        sys.executable,
        "-c",
        "import memhammer.runtime.cache as c; print(c.source_digest())",
    ]

    def digest():
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert digest() == cache.source_digest()
    with open(copy / "kernels" / "_gemm" / "program.py", "a") as source:
        source.write("\n")
    assert digest() != cache.source_digest()


def test_another_tool_makes_an_entry_stale_but_a_missing_one_does_not(builds, tmp_path):
    cache.store("key", {"tvm": "1", "rocm": "1"}, filler(10))
    assert cache.load("key", {"tvm": "1"}) and cache.load("key", {})
    assert cache.load("key", {"tvm": "1", "rocm": "2"}) is None
    assert set(_toolchain.identities("rocm")) == {"tvm", "rocm"}


def test_nothing_is_stored_once_the_sources_differ_from_the_running_code(builds, monkeypatch):
    monkeypatch.setattr(cache, "IMPORTED", -1)
    cache.store("key", {}, filler(10))
    assert cache.load("key", {}) is None


def test_a_damaged_entry_costs_one_recompile(builds, cache_folder):
    binary = scale().binary
    (entry,) = cache_folder.iterdir()
    whole = entry.read_bytes()
    damaged = [b"", whole[:20], whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]]
    for count, data in enumerate(damaged, start=2):
        entry.write_bytes(data)
        assert scale().binary == binary == scale().binary
        assert len(builds) == count


def test_a_full_disk_leaves_nothing_behind(builds, cache_folder, monkeypatch):
    def write_half(path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    cache.store("key", {}, filler(100))
    assert not list(cache_folder.iterdir())


def test_a_folder_that_cannot_be_made_costs_only_recompiles(builds, cache_folder):
    cache_folder.parent.write_text("a file is in the way")
    assert scale().binary == scale().binary
    assert len(builds) == 2


def test_the_least_recently_used_go_first_and_strangers_stay(builds, cache_folder, monkeypatch):
    monkeypatch.setenv("MEMHAMMER_CACHE_MB", "0.25")
    for age, key in enumerate("ab"):
        cache.store(key, {}, filler(100_000))
        os.utime(cache._path(key), (age, age))
    killed, notes = cache_folder / f".{'0' * 32}.partial", cache_folder / "notes.kernel"
    for path in (killed, notes):
        path.write_text("old")
        os.utime(path, (5, 5))
    assert cache.load("a", {})
    cache.store("c", {}, filler(100_000))
    cache.store("too large", {}, filler(300_000))
    assert set(cache_folder.iterdir()) == {cache._path("a"), cache._path("c"), notes}


def test_the_settings(builds, cache_folder, monkeypatch):
    monkeypatch.setenv("MEMHAMMER_CACHE_MB", "0")
    assert scale().binary and not cache_folder.exists()
    for text in ("lots", "-1", "nan"):
        monkeypatch.setenv("MEMHAMMER_CACHE_MB", text)
        with pytest.raises(ValueError, match="MEMHAMMER_CACHE_MB must be a number"):
            cache.load("key", {})
    monkeypatch.setenv("MEMHAMMER_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert cache.folder() == Path("/somewhere/memhammer")


def test_the_default_folder_is_never_inside_the_working_folder(monkeypatch):
    monkeypatch.delenv("MEMHAMMER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", "/home/user")
    assert cache.folder() == Path("/home/user/.cache/memhammer")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert cache.folder() == Path("/.cache/memhammer")


def test_an_entry_that_is_trimmed_meanwhile_is_still_replaced_whole(builds, monkeypatch):
    cache.store("key", {}, filler(10))
    path, look, write, written = cache._path("key"), Path.stat, Path.write_bytes, []

    def look_then_lose(self, **options):
        status = look(self, **options)
        if self == path and not written:
            path.unlink()
        return status

    monkeypatch.setattr(Path, "stat", look_then_lose)
    monkeypatch.setattr(Path, "write_bytes", lambda p, data: written.append(p) or write(p, data))
    cache.store("key", {}, filler(20))
    assert [p.suffix for p in written] == [".partial"]
    assert cache.load("key", {}).parts == filler(20).parts


def test_eight_processes_fill_and_trim_one_cache(cache_folder, monkeypatch):
    monkeypatch.setenv("MEMHAMMER_CACHE_MB", "1")
    root = Path(mh.__file__).parents[1]
    workers = [subprocess.Popen([sys.executable, "-c", FILL], cwd=root) for _ in range(8)]
    assert [worker.wait() for worker in workers] == [0] * 8
    found = [image for key in "012345" if (image := cache.load(key, {}))]
    assert 0 < len(found) == len(list(cache_folder.iterdir())) <= 5


def test_threads_that_ask_at_once_compile_once(builds):
    written = []
    specialized = mh.jit(lambda arch: written.append(arch) or scale_function())
    with ThreadPoolExecutor(4) as pool:
        binaries = set(pool.map(lambda _: specialized("gfx942").binary, range(4)))
    assert len(binaries) == len(written) == len(builds) == 1


@pytest.mark.parametrize("arch", ["gfx942", "sm_80"])
def test_a_build_needs_no_temporary_folder_on_disk(arch, cache_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert mh.compile(parse(SCALE), arch).binary.startswith(b"\x7fELF")


def test_configurations_that_python_finds_equal_get_their_own_programs():
    box = dataclasses.make_dataclass("Box", ["value"], frozen=True)
    numbers = [1, 1.0, True, 0, 0.0, -0.0, False, np.float32(1), np.int8(1), float("nan")]
    configs = [wrap(x) for x in numbers for wrap in (lambda x: x, lambda x: ((x,),), box)]
    configs += [frozenset([x]) for x in numbers]
    written = []
    specialized = mh.jit(lambda _, config: written.append(config) or scale_function())
    for config in configs * 2:
        specialized("gfx942", config)
    assert repr(written) == repr(configs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_another_threads_compile_can_compile(monkeypatch):
    monkeypatch.setattr(_lock, "_FORK_PATIENCE", 0.05)
    inside, forked = threading.Event(), threading.Event()
    stuck = mh.jit(lambda _: inside.set() or (forked.wait(60) and scale_function()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stuck, "gfx942")
        inside.wait(60)
        child = multiprocessing.get_context("fork").Process(target=lambda: scale().binary)
        child.start()
        forked.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
