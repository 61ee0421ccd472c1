"""Launch the programs of the backward pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.dispatch import launch_masks
from memhammer.kernels._attention.scores import masks
from memhammer.schedules.tiles import backward
from memhammer.schedules.tiles.backward import LISTED_BLOCK, LISTED_CHUNK, GradientTiles

STATISTICS = 4  # for each row. The last is its part of the sink's gradient.


def _tiles(arch: str, config: Config, of_keys: bool) -> list[GradientTiles]:
    heavy = not config.plain or any(table.name != "sinks" for table in config.tables)
    size = max(config.size, config.value_size)
    return backward.gradient_tiles(arch, size, of_keys, heavy, config.summarized)


@mh.define("memhammer.attention.statistics", stable=True)
def statistics_program(arch: str, config: Config) -> Any:
    from memhammer.kernels._attention.programs.backward.statistics import statistics

    return statistics(config)


@mh.define(
    "memhammer.attention.query_gradient",
    tiles=partial(_tiles, of_keys=False),
    stable=True,
)
def query_program(arch: str, config: Config, tiles: GradientTiles) -> Any:
    from memhammer.kernels._attention.programs.backward.queries import query_gradient

    return query_gradient(config, tiles)


@mh.define(
    "memhammer.attention.key_gradients",
    tiles=partial(_tiles, of_keys=True),
    stable=True,
)
def key_program(arch: str, config: Config, tiles: GradientTiles) -> Any:
    from memhammer.kernels._attention.programs.backward.keys import key_gradients

    return key_gradients(config, tiles)


def launch(call: Call, *tensors: torch.Tensor) -> None:
    """`call` is the forward pass's. `tensors` are the gradients of out, q, k, v and lse, and the
    statistics."""
    config, arguments = call.config, call.arguments
    for_queries = for_keys = tensors
    if not config.packed and (summary := launch_masks.summary(call)) is not None:
        config, arguments = masks.serving(config), launch_masks.with_bits(call, summary)
        for_queries += (launch_masks.chunk_lists(call, summary, LISTED_BLOCK, LISTED_CHUNK, 1),)
        for_keys += (launch_masks.token_lists(call, summary, LISTED_BLOCK, LISTED_CHUNK),)
    statistics_program(call.arch, config)(*arguments, *for_queries)
    query_program(call.arch, config)(*arguments, *for_queries)
    key_program(call.arch, config)(*arguments, *for_keys)
