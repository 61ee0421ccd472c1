import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ("benchmarks", "kernels", "schedules")


def files(folder):
    return {p.relative_to(folder) for p in folder.rglob("*") if p.suffix in (".py", ".json")}


def test_the_package_is_whole_where_links_became_files(tmp_path):
    pytest.importorskip("setuptools", "69")
    for name in ("memhammer", *LINKED):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in LINKED:
        (tmp_path / "memhammer" / name).unlink()
        (tmp_path / "memhammer" / name).write_text(f"../{name}")
    command = [sys.executable, "setup.py", "-q", "build_py", "-d", "built"]
    subprocess.run(command, cwd=tmp_path, check=True)
    linked = {name / path for name in LINKED for path in files(ROOT / name)}
    assert files(tmp_path / "built/memhammer") == files(tmp_path / "memhammer") | linked
