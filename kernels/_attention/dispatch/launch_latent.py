"""The kernel for a head of up to 576 whose values are part of its keys, and its tile sizes."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.dispatch.launch_prefill import problem_key
from memhammer.kernels._attention.dispatch.launch_segments import Kernel
from memhammer.kernels._attention.scores import masks
from memhammer.schedules.tiles import latent as schedule
from memhammer.schedules.tiles.latent import LatentTiles


@mh.define("memhammer.attention.latent", stable=True)
def program(arch: str, config: Config, tiles: LatentTiles) -> Any:
    from memhammer.kernels._attention.programs.latent import latent_attention

    return latent_attention(arch, config, tiles)


def kernel(call: Call, few_rows: bool) -> Kernel:
    return _kernel(call.arch, call.config, few_rows, program.generation)


@functools.lru_cache(maxsize=1024)
def _kernel(arch: str, config: Config, few_rows: bool, generation: Hashable) -> Kernel:
    key, serving = problem_key(config) + " -decode" * few_rows, masks.serving(config)
    default = schedule.latent_tiles(arch, few_rows)
    return Kernel(*program.choose(arch, lambda _: (serving,), key=key, default=default))
