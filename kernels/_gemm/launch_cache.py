"""Check and plan a call once for each form of its arguments, so that later calls are quick."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import memhammer as mh
from memhammer.arch import lookup
from memhammer.kernels._gemm.implicit_gemm import product_program
from memhammer.layout import Layout
from memhammer.schedules.tiles.decode import simulated_compute_units

_MOST_FORMS = 4096


@dataclass(frozen=True)
class Launch:
    """`run` takes the memory of two inputs, the result and any others, each as a 1-D tensor."""

    run: Callable[..., None]
    result: Layout  # of a new result
    dtype: str  # and its type


_LAUNCHES: dict[Hashable, tuple[Launch, list[int], tuple[Any, ...]]] = {}


def launch(
    prepare: Callable[[str, int], Launch],
    names: Sequence[str],
    given: Sequence[Any],
    options: Hashable,
) -> Any:
    """Run on `given`: two inputs, then the result and the others or None. Returns the result.

    `prepare` takes the architecture and its number of compute units.
    """
    args = [
        x if x is None or _is_plain(x) else mh.as_view(x, n)
        for n, x in zip(names, given, strict=True)
    ]
    if args[0] is None or args[1] is None:
        raise TypeError(f"'{names[args[0] is not None]}' must be a tensor or a view, not None")
    first = args[0].memory if isinstance(args[0], mh.View) else args[0]
    arch = mh.current_arch(first, names[0])
    device = first.device if isinstance(first, torch.Tensor) else torch.device("cpu")
    key = (names[0], arch, device, product_program.generation, options, *map(_form, args))
    if (found := _LAUNCHES.get(key)) is None:
        if len(_LAUNCHES) >= _MOST_FORMS:
            _LAUNCHES.clear()
        prepared = prepare(arch, _compute_units(arch, device))
        spans = [(prepared.result if x is None else mh.as_view(x).layout).span for x in args]
        found = _LAUNCHES[key] = (
            prepared,
            spans,
            tuple(zip(*prepared.result.components, strict=True)),
        )
    prepared, spans, shape_and_strides = found
    result = given[2]
    if result is None and isinstance(first, torch.Tensor):
        result = args[2] = first.new_empty_strided(
            *shape_and_strides, dtype=getattr(torch, prepared.dtype)
        )
    elif result is None:
        args[2] = args[0].new_empty(prepared.result, prepared.dtype)
        result = args[2].tensor()
    prepared.run(*[_memory(x, span) for x, span in zip(args, spans, strict=True) if x is not None])
    return result


def _compute_units(arch: str, device: torch.device) -> int:
    if device.type != "cuda":
        return simulated_compute_units(arch)
    reported: int = torch.cuda.get_device_properties(device).multi_processor_count
    return reported * lookup(arch).units_in_a_multiprocessor


def _is_plain(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return False
    return not (x.is_nested or x.is_neg())


def _form(x: Any) -> Hashable:
    if isinstance(x, mh.View):
        return x.layout, x.dtype, x.alignment
    return None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16)


def _memory(x: Any, span: int) -> Any:
    return x.memory if isinstance(x, mh.View) else x.as_strided((span,), (1,))
