import collections
import contextlib
import dataclasses
import enum
import json
import pickle
import sys

import pytest
import torch

import memhammer as mh
from memhammer.benchmarks import harness
from memhammer.cli import main
from memhammer.definition import keys
from memhammer.tuning import tuned
from tests.cli.test_tune import InThisProcess

ARCH = "gfx942"
STABLE = ("tiles=TILES", "tiles=TILES, stable=True")
SPECIALIZED = ("tiles=TILES", "tiles=TILES, specialize=True")
EDIT = ("* FACTOR + OFFSET", "* FACTOR - OFFSET + 1.0")
PRECOMPILE = ["precompile", "--script", "calls.py", "--arch", ARCH, "-o", "bundle", "-j", "1"]


@contextlib.contextmanager
def without_tvm():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tvm", "tvm.script"):
            patch.setitem(sys.modules, name, None)
        patch.setenv("MEMHAMMER_CACHE_MB", "0")
        yield patch


def launched(module, x=None):
    with mh.simulate(ARCH, lambda *_: None) as run:
        module.scale(torch.ones(512) if x is None else x)
    return run.launches[0]


def test_a_key_holds_values_and_no_names():
    pair = collections.namedtuple("Pair", "a b")
    record = dataclasses.make_dataclass("Record", ["x", "y"], frozen=True)
    assert keys.plain(pair(1, (2.0,))) == keys.plain(record(1, (2.0,))) == [1, [2.0]]
    member = enum.Enum("Kind", "one").one
    values = 1, 1.0, True, "1", (1,), frozenset({1}), 0.0, -0.0, member, "one", torch.half, None
    assert len({json.dumps(keys.plain(value)) for value in values}) == len(values)
    with pytest.raises(TypeError, match="not a function"):
        keys.plain((1, lambda: 0))


def test_a_record_may_gain_fields_that_keep_their_defaults():
    grown = dataclasses.make_dataclass("Grown", ["x", ("y", int, 0)], frozen=True)
    assert keys.matches([[1]], (grown(1),)) and keys.matches([1, 5], grown(1, 5))
    for other in (grown(1, 5), grown(1.0), grown(1, False), (1, 0), ()):
        assert not keys.matches([1], other)


def test_the_cache_serves_without_tvm_and_never_after_an_edit(author, monkeypatch):
    first = launched(author()).binary

    def from_cache(*changes, **options):
        with without_tvm() as patch:
            patch.delenv("MEMHAMMER_CACHE_MB")
            return launched(author(*changes, **options)).binary

    assert from_cache(("import os", "import os  # a comment"), name="moved") == first
    for changes, options in (([EDIT], {}), ([], {"offset": "1.5"})):
        with pytest.raises(mh.CompileError, match=r"'mine\.scale' .* is not compiled yet"):
            from_cache(*changes, **options)
    monkeypatch.setenv("FACTOR", "3")
    assert launched(author()).binary != first


def test_a_file_that_is_edited_after_its_import_poisons_nothing(author, tmp_path):
    module, file = author(), tmp_path / "my_kernel.py"
    file.write_text(file.read_text() + "FACTOR = 2.0\n")
    assert module.program(ARCH, "float32")._image.identity.source is None


def test_a_value_that_no_digest_covers_is_found_by_text_and_not_bundled(author, capsys):
    table = (
        ('float(os.environ.get("FACTOR", 2))', "torch.tensor(2.0)"),
        ("* FACTOR", "* FACTOR.item()"),
    )
    assert launched(author(*table)).binary
    assert main(PRECOMPILE) == 1
    assert "it reads 'FACTOR', a Tensor" in capsys.readouterr().err


def test_a_bundle_serves_until_the_source_changes(author):
    binary = launched(author()).binary
    assert main(PRECOMPILE) == 0
    with mh.simulate(ARCH):
        mh.load_bundle("bundle")
    with without_tvm():
        assert launched(author(name="moved")).binary == binary
        with pytest.raises(mh.CompileError, match="has changed since its bundle was built"):
            launched(author(EDIT))
    with pytest.warns(UserWarning, match="has changed"):
        assert launched(author(EDIT)).binary != binary


def test_a_stable_kernel_is_served_by_version(author):
    binary = launched(author(STABLE)).binary
    assert main(PRECOMPILE) == 0
    with mh.simulate(ARCH):
        mh.load_bundle("bundle")
    with without_tvm():
        assert launched(author(STABLE, EDIT)).binary == binary
        module = author(("tiles=TILES", "tiles=TILES, stable=True, version=2"))
        with pytest.raises(mh.CompileError, match=r"lack 'mine\.scale' \(version 2\)"):
            launched(module)
        old, _ = module.program.bundled(ARCH, 1, lambda _: ("float32",))
        assert old.binary == binary
        assert module.program.bundled(ARCH, 1, lambda _: ("float16",)) is None
    with pytest.raises(mh.CompileError, match="only a bundle's binary is left"):
        _ = old.report


def test_divisible_sizes_and_unit_strides_get_wider_accesses(author):
    module, x = author(SPECIALIZED), torch.randn(1100)
    with mh.simulate(ARCH) as run:
        for part in (x[:512], x[:1024], x[:1024:2], x[:509]):
            assert torch.equal(module.scale(part), part * 2)
    dense, longer, strided, _ = (launch.assembly for launch in run.launches)
    assert dense == longer and "load_dwordx4 v" in dense and "load_dwordx4 v" not in strided
    assert main(PRECOMPILE) == 0
    with mh.simulate(ARCH):
        mh.load_bundle("bundle")
    with without_tvm():
        module = author(SPECIALIZED)
        assert launched(module).assembly == dense
        assert launched(module, x[:509]).binary == module.program(ARCH, "float32").binary


def test_the_default_steps_down_to_tiles_that_fit(author):
    huge = ('{"chunk": 256}', '{"chunk": 256, "room": 1 << 16}'), ("64}", '64, "room": 64}')
    staged = (
        "            for i in range(tiles.chunk):\n",
        '            tile = T.sblock_alloc_buffer((tiles.room,), dtype, scope="shared")\n'
        "            for i in range(tiles.room):\n"
        "                tile[i] = A[i % n]\n"
        "            for i in range(tiles.chunk):\n",
    )
    module = author(*huge, staged, ("+ OFFSET", "+ tile[(i * n) % tiles.room]"))
    assert launched(module).grid == (8, 1, 1)
    with pytest.raises(mh.CompileError, match=r"LDS|shared"):
        _ = module.program(ARCH, "float32", tiles=module.TILES[0]).binary


def test_a_script_is_tuned_against_its_reference(author, monkeypatch, capsys):
    monkeypatch.setattr(harness, "start_workers", lambda *_, **__: InThisProcess())
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = author(("+ OFFSET", "+ OFFSET + float(tiles.chunk == 256)"))
    assert main(["tune", "--script", "calls.py", "--arch", ARCH]) == 0
    assert "Left out, chunk=256: wrong result" in capsys.readouterr().out
    assert tuned.winners()[ARCH]['mine.scale ["float32"]']["tiles"] == {"chunk": 64}
    assert launched(module).grid == (8, 1, 1)


def test_another_process_can_be_told_what_to_build(author):
    image = author().program(ARCH, "float32", tiles={"chunk": 64})._image
    assert pickle.loads(pickle.dumps(image.start))().binary == image.binary


def test_a_bad_definition_is_refused():
    with pytest.raises(ValueError, match="name is a word"):
        mh.define(lambda arch: None)
    with pytest.raises(ValueError, match="same fields"):
        mh.define("uneven", tiles=[{"a": 1}, {"b": 1}])(lambda arch, tiles: None)
    with pytest.raises(TypeError, match="not a list"):
        mh.define("listed")(lambda arch, sizes: None)(ARCH, [1])


def test_a_function_that_reads_the_environment_is_never_stale(author, monkeypatch):
    reading, binaries = ("* FACTOR", '* float(os.environ["LATE"])'), set()
    for factor in "23":
        monkeypatch.setenv("LATE", factor)
        binaries.add(launched(author(reading)).binary)
    assert len(binaries) == 2
