"""`build`, `lower` and `explain`, on files as people save them."""

import codecs
import os
from pathlib import Path

import pytest

import memhammer as mh
from memhammer.cli import main
from tests.samples import copy_func, copy_text

HEAD = "import tvm\nfrom tvm.script import tirx as T\n"
PLAIN = HEAD + copy_text()
MODULE = f"\n@tvm.script.ir_module\nclass Both:{copy_text('    ', name='a')}"
MODULE += copy_text("    ", name="b", dtype="float32")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Saves k.py in an empty folder, runs a command on it, and returns (status, out, err)."""
    monkeypatch.chdir(tmp_path)

    def command(line, source=PLAIN):
        Path("k.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        name, *options = line.split()
        return main([name, "k.py", "--arch", "gfx1151", *options]), *capsys.readouterr()

    return command


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"# coding: latin-1\n# caf\xe9\n{text}".encode("latin-1"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
        lambda text: f"{text}\nif __name__ == '__main__':\n    raise SystemExit".encode(),
        lambda text: f"{text}\nalias = copy".encode(),
    ],
)
def test_build_writes_what_compile_gives(run, save):
    assert run("build -o out.hsaco", save(PLAIN))[0] == 0
    assert Path("out.hsaco").read_bytes() == mh.compile(copy_func(), "gfx1151").binary
    assert sorted(os.listdir()) == ["k.py", "out.hsaco"]


def test_outputs_are_named_after_the_file(run):
    assert "kernel copy for gfx1151" in run("build")[1]
    run("build -S")
    run("explain --html")
    assert Path("k.hsaco").read_bytes().startswith(b"\x7fELF")
    assert "global_load_b128" in Path("k.s").read_text()
    assert "<svg" in Path("k.html").read_text()


def test_a_file_may_import_its_neighbours_and_print(run):
    Path("neighbour_of_k.py").write_text("ROWS = 64")
    source = f"{HEAD}from neighbour_of_k import ROWS\nprint('hello')\n{copy_text(rows='ROWS')}"
    status, out, err = run("lower", source)
    assert (status, err) == (0, "hello\n")
    assert "hello" not in out


def test_several_programs(run):
    source = f"{HEAD}{MODULE}{copy_text()}\nsch = tvm.s_tir.Schedule(copy)"
    status, _, err = run("build", source)
    assert status == 1
    assert "--func one of Both.a, Both.b, sch.main\n" in err
    assert "kernel b " in run("build --func b", source)[1]
    assert run("build --func copy", source)[0] == 0
    assert "no 'c', only Both.a" in run("build --func c", source)[2]
    assert run("explain --func Both", source)[1].count(" for gfx1151") == 2
    assert run("lower", HEAD + MODULE)[1].count("def ") == 2


def test_what_lower_prints_builds_to_the_same_code(run):
    status, lowered, _ = run("lower")
    assert status == 0
    assert "threadIdx.x" in lowered
    assert run("build", lowered)[0] == 0
    assert Path("k.hsaco").read_bytes() == mh.compile(copy_func(), "gfx1151").binary


def test_old_spellings_get_the_new_ones(run):
    old = PLAIN.replace("tirx", "tir").replace("(s_tir=True)", "")
    status, _, err = run("explain", old.replace("sblock_alloc", "alloc").replace("sblock", "block"))
    assert status == 1
    for new in ("tirx as T", "s_tir=True", "T.sblock\n", "T.sblock_attr", "T.sblock_alloc_buffer"):
        assert new in err
    half = PLAIN.replace("T.sblock(", "T.block(")
    assert "line 8: T.block  ->  T.sblock" in run("explain", half)[2]


@pytest.mark.parametrize(
    ("options", "source", "message"),
    [
        ("", "", "defines no PrimFunc"),
        ("", "def f(:", "k.py:1: SyntaxError"),
        ("", "\n1 / 0", "k.py:2: ZeroDivisionError"),
        ("", "raise SystemExit(0)", "SystemExit"),
        ("", b"\x7fELF\xff\0", "not Python source"),
        ("", HEAD + copy_text(load="C[i, j]"), "k.py:13"),
        ("", HEAD + copy_text(rows=1024, a=(2048, 64), store="S[i, j] + S[1023 - i, j]"), "LDS"),
        ("--arch gfx1", None, "unknown architecture 'gfx1'"),
        ("-o missing/k.hsaco", None, "missing/k.hsaco: No such file"),
        ("-o .", None, "Is a directory"),
        ("-o k.py", None, "is the source file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_failure_is_a_message_and_changes_no_file(run, options, source, message):
    Path("k.hsaco").write_text("the last good build")
    status, out, err = run(f"build {options}", PLAIN if source is None else source)
    assert (status, out) == (1, "")
    assert err.startswith("memhammer: ")
    assert message in err
    assert sorted(os.listdir()) == ["k.hsaco", "k.py"]
    assert Path("k.hsaco").read_text() == "the last good build"
