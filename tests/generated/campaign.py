"""Run a range of generated programs against their serial reading, and print a tally."""

import argparse
import collections
import contextlib
import os
import sys
import tempfile

import numpy as np

from memhammer.arch import AMD_FAMILIES
from tests.generated.programs import KINDS, generate, kind_of
from tests.generated.shrink import shrink
from tests.generated.trial import ARCHITECTURES, FAILURES, VERDICTS, Worker
from tests.support import emulator


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def _options(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.generated.campaign", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=_seeds, required=True, metavar="FIRST[:END]")
    add("--arch", nargs="+", help="the seed picks one of these (default: one of each family)")
    add("--kind", nargs="+", choices=KINDS, default=KINDS, help="skip the seeds of other kinds")
    add("--machine-code", action="store_true", help="run AMD code objects in the emulator")
    add("--seconds", type=float, help="CPU time for a program (default: more for machine code)")
    add("--show", action="store_true", help="print each program, and its outcome whatever it is")
    add("--shrink", action="store_true", help="print each refused or failing program, cut down")
    options = parser.parse_args(argv)
    options.arch = options.arch or (AMD_FAMILIES if options.machine_code else ARCHITECTURES)
    if options.machine_code and "TINYGRAD_SRC" not in os.environ:
        parser.error("--machine-code needs TINYGRAD_SRC")
    return options


def _describe(program):
    lines = (
        f"# {name} = {np.array2string(np.ravel(value), threshold=8, max_line_width=200)}"
        for name, value in (program.arguments | program.symbols).items()
    )
    return program.text + "\n".join(lines) + "\n"


def _try_seed(seed, options, worker):
    program, arch = generate(seed), options.arch[seed % len(options.arch)]
    outcome = worker.judge(program, arch)
    is_right = outcome.verdict in ("right", "warned")
    if options.shrink and not is_right:
        program = shrink(program, lambda smaller: worker.judge(smaller, arch)[:2] == outcome[:2])
        outcome = worker.judge(program, arch)
    if options.show or not is_right:
        summary = ": ".join(filter(None, outcome)).replace("\n", " ")[:300]
        print(f"seed {seed} ({program.kind}, {arch}): {summary}", flush=True)
    if options.show or (options.shrink and not is_right):
        print(_describe(program), flush=True)
    return outcome.verdict


def _print_tally(tally):
    print(f"{'':16}" + "".join(f"{verdict:>16}" for verdict in VERDICTS))
    rows = {kind: tally[kind] for kind in KINDS if kind in tally}
    for kind, counts in (*rows.items(), ("all", sum(rows.values(), collections.Counter()))):
        print(f"{kind:16}" + "".join(f"{counts[verdict]:16}" for verdict in VERDICTS))


def main(argv=None):
    options, tally = _options(argv), collections.defaultdict(collections.Counter)
    worker = Worker(options.seconds, emulator() if options.machine_code else None)
    try:
        with contextlib.closing(worker):
            for seed in options.seeds:
                if (kind := kind_of(seed)) in options.kind:
                    tally[kind][_try_seed(seed, options, worker)] += 1
    finally:
        _print_tally(tally)
    return int(any(counts[verdict] for counts in tally.values() for verdict in FAILURES))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MEMHAMMER_CACHE_DIR"] = cache
        sys.exit(main())
