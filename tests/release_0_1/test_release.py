"""What users wrote and stored with release 0.1 still works.

That release made the other files in this folder. Never edit them or make them anew.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import memhammer as mh
from memhammer.benchmarks import workloads
from memhammer.benchmarks.judging import Inputs
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.trials import make_trial
from memhammer.deploy.recording import recording
from memhammer.tuning import tuned
from tests.support import emulator

HERE, ROOT = Path(__file__).parent, Path(mh.__file__).parents[1]
SERVE = """
import sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
from dataclasses import replace
import memhammer as mh
from memhammer.schedules.tiles import decode
from tests.release_0_1 import dense_conv, paged_gemm_permute
from tests.support import emulator

checked = sys.argv[1] == "True"
default = decode.decode_tiles
decode.decode_tiles = lambda *args: replace(default(*args), shortest=64)  # as if retuned since
for calls, kernels in ((paged_gemm_permute, 6), (dense_conv, 3)):
    with mh.simulate("gfx1151", emulator() if checked else lambda *_: None) as run:
        mh.load_bundle(calls.__file__.replace(".py", ".bundle"))
        calls.make_calls(checked)
    assert len({launch.kernel for launch in run.launches}) == kernels

# That bundle has no merge for longer keys, and today's merge cannot read its decode's workspace.
import pytest, torch
q, k = torch.empty(1, 2, 1, 32).half(), torch.empty(1, 2, 4096, 32).half()
with mh.simulate("gfx1151", lambda *_: None) as run, pytest.raises(mh.CompileError, match="lack"):
    mask = lambda head, query, key: key % 3 != 1
    mh.kernels.attention(q, k, k, softcap=5.0, mask_mod=mask, return_lse=True)
assert not run.launches

# A size that the bundle has no record of, and whose default tiles it lacks.
with mh.simulate("gfx1151", lambda *_: None):
    mh.kernels.gemm(torch.empty(8200, 64).half(), torch.empty(64, 8200).half())
"""


@pytest.mark.parametrize(
    "checked",
    [False, pytest.param(True, marks=pytest.mark.machine_code)],
    ids=["launch", "emulate"],
)
def test_its_bundles_serve_without_tvm(checked):
    if checked:
        emulator()
    uncached = os.environ | {"MEMHAMMER_CACHE_MB": "0"}
    subprocess.run([sys.executable, "-c", SERVE, str(checked)], cwd=ROOT, env=uncached, check=True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_its_tuning_file_is_used_whole(monkeypatch, request):
    monkeypatch.setenv("MEMHAMMER_TUNED_FILE", str(HERE / "tuned.json"))
    request.addfinalizer(tuned.reload)
    tuned.reload()
    with tuned.trying() as asked, recording("gfx1151", {}):
        for workload in workloads.load(HERE / "tuned_workloads.json"):
            make_trial(workload, Inputs("cpu")).contenders[OURS](0)
    used = {question.key: vars(question.candidates[0]) for question in asked}
    for key, entry in json.loads((HERE / "tuned.json").read_text())["winners"]["gfx1151"].items():
        assert entry["tiles"].items() <= used[key].items()


def has_changed(script):
    """The others are run as today's tutorials."""
    today = ROOT / "tutorials" / script.name
    return not today.exists() or today.read_bytes() != script.read_bytes()


@pytest.mark.parametrize(
    "script", list(filter(has_changed, sorted(HERE.glob("tutorials/*.py")))), ids=lambda x: x.stem
)
def test_its_tutorials_run(script, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    runpy.run_path(str(script), run_name="__main__")
    assert capfd.readouterr().out
