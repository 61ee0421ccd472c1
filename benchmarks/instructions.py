"""Wave-instructions for 1,000 (query row, key) pairs in attention's steady loop.

Two contexts are run, and the difference in instructions is divided by the difference in pairs, so
that all that is done once cancels. Fewer instructions is evidence of speed, not a timing.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import memhammer as mh
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.workloads import Attention, Workload

ARCHS = ("gfx942", "gfx1151", "gfx1201")
# Each is run at this context and at twice this context.
WORKLOADS = (
    Attention("prefill", "prefill-bf16-4/1", "bfloat16", 4, 1, 128, [(1, 256, 512)]),
    Attention("decode", "decode-fp16-4/4", "float16", 4, 4, 128, [(1, 1, 16384)]),
    Attention("decode", "decode-bf16-8/2", "bfloat16", 8, 2, 128, [(1, 1, 16384)]),
)


def load_launcher(name: str) -> Callable[..., Any]:
    """The function that `FILE.py:FUNCTION` or `MODULE:FUNCTION` names."""
    source, _, function = name.rpartition(":")
    if not source:
        raise ValueError(f"the launcher must be FILE.py:FUNCTION or MODULE:FUNCTION, not '{name}'")
    try:
        if spec := importlib.util.spec_from_file_location(f"_{Path(source).stem}", source):
            assert spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
        launcher: Callable[..., Any] = getattr(module, function)
    except (AttributeError, ImportError) as error:
        raise ValueError(f"cannot load the launcher '{name}': {error}") from None
    return launcher


def _instructions(workload: Attention, arch: str, launcher: Callable[..., Any]) -> int:
    from memhammer.benchmarks.measure import Setup

    trial = Setup(simulate=arch).trial(workload, 1)
    with mh.simulate(arch, launcher) as run:
        result = trial.contenders[OURS](0)
    counts = [launch.result for launch in run.launches]
    if not all(isinstance(count, Mapping) and "instructions" in count for count in counts):
        raise ValueError('the launcher must return a mapping with "instructions"')
    if fault := trial.make_judge()(result):
        raise ValueError(f"{workload.name} on {arch}: {fault}")
    return sum(int(count["instructions"]) for count in counts)


def per_thousand_pairs(short: Workload, arch: str, launcher: Callable[..., Any]) -> float:
    if not isinstance(short, Attention):
        raise ValueError(f"instructions are counted for attention only, not for '{short.name}'")
    long = replace(short, seqs=[(count, queries, 2 * keys) for count, queries, keys in short.seqs])
    if long.pairs == short.pairs:
        raise ValueError(f"the window of '{short.name}' hides all of a longer context")
    more = _instructions(long, arch, launcher) - _instructions(short, arch, launcher)
    return 1000 * more / (long.pairs - short.pairs)
