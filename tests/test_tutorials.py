"""Each tutorial checks its own result. The documentation names all that is public."""

import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import memhammer as mh
from memhammer import cli, kernels, schedules

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("script", sorted(ROOT.glob("tutorials/*.py")), ids=lambda path: path.stem)
def test_a_tutorial_runs(script, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    runpy.run_path(str(script), run_name="__main__")
    assert capfd.readouterr().out
    assert script.name in (ROOT / "tutorials/README.md").read_text(encoding="utf-8")


def test_every_public_name_and_command_is_documented():
    api, commands = (
        (ROOT / "docs" / f"{p}.md").read_text(encoding="utf-8") for p in ("api", "cli")
    )
    names = [*mh.__all__, *kernels.__all__, *schedules.__all__]
    assert [name for name in names if not re.search(rf"`@?(\w+\.)*{name}\b", api)] == []
    found = [m.name.replace("_", "-") for m in pkgutil.iter_modules(cli.__path__)]
    assert [name for name in found if name[0] != "-" and f"memhammer {name}" not in commands] == []
