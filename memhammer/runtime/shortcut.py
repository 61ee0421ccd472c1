"""A signature's requirements as one straight-line Python function, for the usual call on a GPU.

Interpreting a signature takes hundreds of microseconds, and this takes a few, whatever the shapes.
It only ever accepts. Whatever it is unsure of goes to the full check, which explains or allows it.
The text holds numbers and names of our own making, and no string from the signature.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from memhammer.runtime import tensors
from memhammer.runtime.formulas import OPERATIONS, Fact, Formula
from memhammer.runtime.gpu import CODES
from memhammer.runtime.image import Dim3
from memhammer.runtime.overlap import overlap, overlaps_itself
from memhammer.runtime.requirements import requirements_of
from memhammer.runtime.signature import Param, Signature

# The device, the grid and the values to pass. It may also refuse by raising.
Shortcut = Callable[..., tuple[int, Dim3, tuple[Any, ...]] | None]


def no_shortcut(*args: Any) -> None:
    return None


def make_shortcut(signature: Signature, grid_limits: Dim3, classes: set[type]) -> Shortcut:
    """`classes` are the kinds of tensor to accept. The caller may add to them later."""
    import torch

    if any(p.shape is None and p.dtype not in CODES for p in signature.params):
        return no_shortcut
    names: dict[str, Any] = {
        "classes": classes,
        "dtypes": [getattr(torch, param.dtype) for param in signature.params],
        "floats": {float, int, np.float64, np.float32},
        "integer": np.integer,
        "share": _share,
        "repeats": _repeats,
        **{f"_{name}": function for name, (_, function) in OPERATIONS.items()},
    }
    try:
        lines = list(_Writer(signature).lines(grid_limits))
    except KeyError:  # a formula reads a float, which only the full check rounds as the kernel does
        return no_shortcut
    exec("\n    ".join(lines), names)
    shortcut: Shortcut = names["shortcut"]
    return shortcut


def _share(first: Any, second: Any) -> bool:
    (a, start), (b, other) = (tensors.describe(tensor, "") for tensor in (first, second))
    return overlap(a, b, other - start)


@functools.lru_cache(maxsize=1024)
def _repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return overlaps_itself(tensors.TensorType("int8", tuple(shape), strides, tensors.CPU))


def _unless(condition: str) -> str:
    return f"if not ({condition}): return None"


def _listed(items: Iterator[str] | Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


# An empty tensor goes to the full check, so every tensor here has elements.
_FACTS = {
    "size": "n{position}_{dim}",
    "stride": "s{position}_{dim}",
    "is_contiguous": "a{position}.is_contiguous()",
    "has_elements": "True",
}


class _Writer:
    """Argument i is a{i}, with address p{i}, sizes n{i}_{d}, strides s{i}_{d} and extent e{i}."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.needs = signature, requirements_of(signature)
        self.params = list(enumerate(signature.params))
        self.names = {
            p.name: f"a{i}" for i, p in self.params if p.shape is None and "float" not in p.dtype
        }

    def lines(self, grid_limits: Dim3) -> Iterator[str]:
        signature, needs = self.signature, self.needs
        first = next(iter(needs.tensors))
        yield f"def shortcut{_listed([f'a{i}' for i, _ in self.params])}:"
        yield f"device = a{first}.get_device()"
        yield _unless(f"a{first}.is_cuda")
        for i, param in self.params:
            yield from self._scalar(i, param) if param.shape is None else self._tensor(i, param)
        for number, (name, source) in enumerate(needs.sources.items()):
            self.names[name] = self._python(source.value(keep_idle=False))
            if not self.names[name].isidentifier():
                yield f"v{number} = {self.names[name]}"
                self.names[name] = f"v{number}"
        yield from (_unless(self._python(condition.holds)) for condition in needs.conditions)
        for i in needs.written:
            if needs.tensors[i].strides:
                yield _unless(f"a{i}.is_contiguous() or not repeats(a{i}.shape, a{i}.stride())")
        for i, j in needs.disjoint:
            yield f"if -e{j} < p{j} - p{i} < e{i} and share(a{i}, a{j}): return None"
        # Of `needs.limits`, the device's own grid is stricter, and packing checks the ranges.
        for axis, extent, most in zip("xyz", signature.grid, grid_limits, strict=True):
            yield f"{axis} = {self._python(extent)}"
            yield _unless(f"0 < {axis} <= {most:d}")
        values = [f"a{i}" if p.shape is None else f"p{i}" for i, p in self.params]
        values += [self.names[symbol.name] for symbol in signature.symbols]
        yield f"return device, (x, y, z), {_listed(values)}"

    def _python(self, formula: Formula) -> str:
        if isinstance(formula, str):
            return self.names[formula]
        if isinstance(formula, Fact):
            return _FACTS[formula.kind].format(**formula._asdict())
        if not isinstance(formula, list):
            return repr(formula + 0)
        sign, parts = OPERATIONS[formula[0]][0], [self._python(part) for part in formula[1:]]
        if formula[0] == "select":
            return "({1} if {0} else {2})".format(*parts)
        if formula[0] == "not":
            return f"(not {parts[0]})"
        if sign and formula[0] not in ("div", "mod"):  # those two round as C does
            return f"({f' {sign} '.join(parts)})"
        return f"_{formula[0]}({', '.join(parts)})"

    def _scalar(self, i: int, param: Param) -> Iterator[str]:
        """Packing checks the range."""
        if "float" in param.dtype:
            yield _unless(f"type(a{i}) in floats")
        elif param.dtype == "bool":
            yield _unless(f"type(a{i}) is bool")
        else:
            yield f"if type(a{i}) is not int:"
            yield f"    {_unless(f'isinstance(a{i}, integer)')}"
            yield f"    a{i} = int(a{i})"

    def _tensor(self, i: int, param: Param) -> Iterator[str]:
        size, dims = tensors.item_size(param.dtype), range(len(param.shape or ()))
        yield _unless(f"type(a{i}) in classes and a{i}.dtype is dtypes[{i}]")
        yield f"p{i} = a{i}.data_ptr()"
        yield _unless(f"p{i} and not p{i} % {self.needs.alignments[i]:d}")
        yield _unless(f"a{i}.get_device() == device")
        if "float" in param.dtype:
            yield _unless(f"not a{i}.is_neg()")
        yield f"{_listed([f'n{i}_{d}' for d in dims])} = a{i}.shape"
        yield from (_unless(f"n{i}_{d}") for d in dims)
        if param.strides:
            yield f"{_listed([f's{i}_{d}' for d in dims])} = a{i}.stride()"
            span = "".join(f" + (n{i}_{d} - 1) * s{i}_{d}" for d in dims)
            yield f"e{i} = {size} * (1{span})"
        else:
            yield f"e{i} = {size}{''.join(f' * n{i}_{d}' for d in dims)}"
