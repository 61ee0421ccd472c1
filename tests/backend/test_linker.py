import pytest

import memhammer as mh
from memhammer._toolchain import find_linker
from memhammer.backend import linker


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script that answers like a linker on an otherwise empty machine."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))

    def put(name, banner):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{banner}'\n")
        path.chmod(0o755)
        return str(path)

    return put


@pytest.mark.parametrize(
    ("banner", "cause"),
    [("", "no linker found"), ("Debian LLD 14.0.6 (compatible with GNU linkers)", "version 14")],
)
def test_without_a_usable_linker_one_line_gives_the_install_command(install, banner, cause):
    if banner:
        install("bin/ld.lld", banner)
    with pytest.raises(mh.CompileError, match=f"{cause}.*apt-get install lld-19") as caught:
        linker.link(b"")
    assert "\n" not in str(caught.value)


def test_an_old_default_does_not_hide_a_newer_version(install):
    install("bin/ld.lld", "LLD 14.0.6")
    newer = install("bin/ld.lld-16", "Debian LLD 16.0.6")
    assert find_linker() == newer


def test_rocm_comes_first(install):
    install("bin/ld.lld-19", "Debian LLD 19.1.7")
    own = install("rocm/llvm/bin/ld.lld", "AMD LLD 18.0.0")
    assert find_linker() == own


def test_rocms_pip_wheel_is_found_without_being_imported(install, tmp_path, monkeypatch):
    install("bin/ld.lld", "LLD 14.0.6")
    own = install("site-packages/_rocm_sdk_core/lib/llvm/bin/ld.lld", "AMD LLD 20.0.0")
    (tmp_path / "site-packages/_rocm_sdk_core/__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert find_linker() == own
