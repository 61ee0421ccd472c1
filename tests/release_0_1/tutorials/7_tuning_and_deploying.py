"""Tuning and deploying.

    where you build                                      where you serve
    memhammer tune        ->  tuned.json   ----------->  MEMHAMMER_TUNED_FILE=tuned.json
    memhammer precompile  ->  model.bundle ----------->  memhammer.load_bundle("model.bundle")
    (TVM and a linker)                                   (PyTorch, and nothing to compile)

Tune first: a bundle holds each kernel with the tiles that were chosen when it was built.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ARCH = "gfx942"
SHAPE = {"q_heads": 8, "kv_heads": 2, "head_size": 64, "dtype": "float16"}
WORKLOADS = {"prefill": [{"name": "mine", **SHAPE, "seqs": [[1, 512, 512]]}]}

# What the server does. A script adds the kernels that it launches: here, that for long prompts.
MODEL = """
import torch
from memhammer import kernels

q, cache = torch.zeros(512, 8, 64).half(), torch.zeros(32, 16, 2, 64).half()
starts, lengths = torch.tensor([0, 512]).int(), torch.tensor([512]).int()
kernels.paged_attention(q, cache, cache, starts, lengths, torch.arange(32).int()[None])
"""

# With a GPU, `load_bundle` is all that a server adds. Here a launcher stands in for the card.
SERVER = """
import sys
sys.modules["tvm"] = None  # as if it were not installed
import memhammer as mh

def launcher(binary, kernel, grid, block, args, dynamic_lds):
    print(f"would launch {kernel}, {len(binary)} bytes, on grid {grid} and block {block}")

mh.load_bundle("model.bundle")
with mh.simulate(sys.argv[1], launcher):
    import model
"""

with tempfile.TemporaryDirectory() as folder:

    def python(line: str, **variables: str) -> None:
        print(f"\n$ python {line}", flush=True)
        environment = os.environ | {"MEMHAMMER_TUNED_FILE": "tuned.json"} | variables
        subprocess.run([sys.executable, *line.split()], cwd=folder, env=environment, check=True)

    Path(folder, "mine.json").write_text(json.dumps(WORKLOADS))
    Path(folder, "model.py").write_text(MODEL)
    Path(folder, "server.py").write_text(SERVER)

    # With --arch, candidates are ranked by an estimate. Leave it out to time them on your GPU.
    python(f"-m memhammer tune --workloads mine.json --arch {ARCH} --limit 2 -j 1")
    # Name a model's config.json in place of a script to get the kernels for every batch.
    python(f"-m memhammer precompile --script model.py --arch {ARCH} -o model.bundle -j 1")
    python(f"server.py {ARCH}", MEMHAMMER_CACHE_DIR="empty")
