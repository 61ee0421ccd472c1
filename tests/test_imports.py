"""The structure that the design promises, read from the source."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import memhammer as mh
from memhammer.arch import ARCHITECTURES

ROOT = Path(__file__).parents[1]
FRONT = {"layout", "ir", "errors"}
USERS = {
    "memhammer",
    "_lazy",
    "_files",
    "arch",
    "layout",
    "views",
    "problems",
    *mh.__all__,
}
MAY_IMPORT = {
    "layout": set(),
    "arch": {"layout", "errors"},
    "ir": {"errors", "tvm"},
    "frontend": FRONT,
    "plan": FRONT | {"arch", "frontend"},
    "lower": FRONT | {"arch", "frontend", "plan"},
    "source": FRONT | {"frontend", "tvm"},
    "lockstep": FRONT | {"arch", "frontend", "plan", "lower"},
    "report": FRONT | {"arch", "frontend", "plan"},
    "backend": {"_files", "_toolchain", "arch", "ir", "errors", "tvm"},
    "sim": {"arch", "ir", "errors"},
    "runtime": {"_files", "_lazy", "_lock", "_version", "arch", "errors"},
    "views": {"layout", "runtime"},
    "problems": {"_files", "layout", "views"},
    # The file of winners lives in the runtime's cache folder, and the benchmarks time candidates.
    "tuning": USERS | {"_script", "runtime", "benchmarks", "definition", "tvm"},
    "definition": {"_lazy", "_lock", "_toolchain", "arch", "compiler", "errors", "runtime"}
    | {"tuning", "tvm", "views"},
    "deploy": USERS
    | {"runtime", "benchmarks", "errors", "definition", "tuning", "_script", "_toolchain"},
    "tvm_pipeline": {"_toolchain", "_tvm_runtime", "arch", "backend", "compiler", "definition"}
    | {"errors", "ir", "runtime", "schedules", "tvm"},
    "schedules": USERS - {"kernels"} | {"_per_chip", "tvm"},
    "kernels": USERS | {"tvm"},
}
TOP = {"cli", "benchmarks"}  # may import anything


def sources(folder):
    return {path: ast.parse(path.read_bytes()) for path in sorted(folder.rglob("*.py"))}


def packages_imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *inside in (f"{prefix}{a.name}".split(".") for a in node.names):
                if top in ("tvm", "tvm_ffi"):
                    yield "tvm"
                elif top == "memhammer":
                    yield inside[0] if inside and inside[0] != "__version__" else top


def test_every_package_has_its_arrows():
    packages = {path.parent.name for path in ROOT.glob("memhammer/*/__init__.py")}
    assert packages - TOP == MAY_IMPORT.keys()


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(package):
    for path, tree in sources(ROOT / "memhammer" / package).items():
        assert set(packages_imported(tree)) - MAY_IMPORT[package] - {package} == set(), path


def deciding_strings(tree):
    """(string, is a table's key) for what something is compared with or looked up by."""
    for node in ast.walk(tree):
        searches = getattr(getattr(node, "func", None), "attr", "") in ("startswith", "match")
        parts = [node] if searches or isinstance(node, ast.Compare | ast.MatchValue) else []
        table = isinstance(node, ast.Dict)
        for part in filter(None, node.keys if table else parts):
            yield from ((n.value, table) for n in ast.walk(part) if isinstance(n, ast.Constant))


def test_only_arch_and_the_tile_tables_test_an_architectures_name():
    families = "|".join({chip.family for chip in ARCHITECTURES.values()})
    found = {
        (folder, path.relative_to(ROOT / folder).as_posix(), table)
        for folder in ("memhammer", "kernels", "schedules")
        for path, tree in sources(ROOT / folder).items()
        for text, table in deciding_strings(tree)
        if re.match(f"gfx|sm_|{families}", str(text))
    }
    tables = {(folder, name) for folder, name, table in found if table and folder == "schedules"}
    assert tables, "the search no longer sees a tile table"
    others = {(folder, name) for folder, name, _ in found} - tables
    assert [name for _, name in others if not name.startswith("arch/")] == []


def test_kernels_name_no_lane_intrinsic_barrier_or_architecture():
    words = r"threadIdx\.x|call_llvm|call_\w*(extern|intrin)|func_call|storage_sync|warp_shuffle"
    words += r"|\bT\.(ptx|cuda|tvm_\w+|vectorized)\b|__syncthreads|gfx\d|\bsm_\d"
    for path in sources(ROOT / "kernels"):
        assert re.search(words, path.read_text(encoding="utf-8")) is None, path


def test_the_package_and_the_commands_help_import_neither_tvm_nor_torch():
    script = """
import contextlib, sys, memhammer.cli, memhammer.kernels, memhammer.schedules
with contextlib.suppress(SystemExit):
    memhammer.cli.main(["--help"])
print(sorted({"tvm", "tvm_ffi", "torch"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.endswith("[]\n"), done.stderr
    assert all(command in done.stdout for command in ("build", "lower", "explain", "demo"))
