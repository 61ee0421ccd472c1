"""`make setup`, with scripts in place of Python, sudo and apt."""

import shutil
import subprocess
from pathlib import Path

import pytest

PYTHON = """
case "$*" in
*find_linker*) test -e linker && echo "Linker: found" ;;
*"pip "*install*) echo "pip's chatter"; test ! -e offline ;;
*show*) false ;;
esac
"""
STEPS = ["Installing torch", "Installing memhammer and its dependencies"]


@pytest.fixture
def make(tmp_path):
    if not shutil.which("make"):
        pytest.skip("needs make")
    shutil.copy(Path(__file__).parents[1] / "Makefile", tmp_path)
    apt = 'echo "apt\'s chatter"; touch asked; test ! -e denied && touch linker'
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, text in {"python": PYTHON, "sudo": '"$@"', "apt-get": apt}.items():
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def run(*files):
        for name in ("pyproject.toml", *files):
            (tmp_path / name).touch()
        path = {"PATH": f"{tmp_path}/.venv/bin:/usr/bin:/bin"}
        command = [shutil.which("make"), "setup", "TORCH=torch"]
        done = subprocess.run(command, cwd=tmp_path, env=path, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines(), (tmp_path / "asked").exists()

    return run


def test_with_a_linker_apt_is_not_asked_and_each_step_has_one_line(make):
    assert make("linker") == (0, [*STEPS, "Linker: found"], False)


def test_without_one_it_is_installed(make):
    assert make() == (0, [*STEPS, "Installing lld-19 with apt", "Linker: found"], True)


@pytest.mark.parametrize(
    ("fault", "shown"), [("offline", "pip's chatter"), ("denied", "ROCM_PATH")]
)
def test_a_step_that_fails_shows_why(make, fault, shown):
    status, lines, _ = make(fault)
    assert status and shown in lines[-1]
