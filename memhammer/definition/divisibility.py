"""A program for each pattern of divisible sizes and strides, so that it can use wide accesses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from memhammer.runtime.program import Program
from memhammer.runtime.tensors import is_compiling, outside_graph

_DIVISORS = (16, 8)  # few, since each combination is a compile
_UNIT = -1  # a stride of 1
Facts = tuple[tuple[int, ...], ...]  # for each argument: of its value, or its sizes and strides


class SpecializingProgram(Program):
    """Its binary and report are those of the program that assumes nothing."""

    def __init__(self, general: Program, special: Callable[[Facts], Program]) -> None:
        super().__init__(general._image)
        self._special = special
        self._variants: dict[Facts, Program] = {}

    def __call__(self, *args: Any) -> None:
        if is_compiling():
            outside_graph(self.__call__)(*args)
            return
        facts = tuple(map(_facts, args))
        if facts not in self._variants:
            self._variants[facts] = self._special(facts)
        self._variants[facts](*args)


def _divisor(number: int) -> int:
    return next((divisor for divisor in _DIVISORS if not number % divisor), 1)


def _facts(arg: Any) -> tuple[int, ...]:
    if type(arg) is int:
        return (_divisor(arg),)
    if isinstance(arg, np.ndarray):
        strides = [stride // (arg.itemsize or 1) for stride in arg.strides]
    elif str(getattr(arg, "layout", "")) == "torch.strided" and not arg.is_nested:
        strides = arg.stride()
    else:
        return ()
    if 0 in arg.shape:
        return ()
    steps = (
        1 if size == 1 else _UNIT if stride == 1 else _divisor(stride)
        for size, stride in zip(arg.shape, strides, strict=True)
    )
    return *map(_divisor, arg.shape), *steps


def assuming(func: Any, facts: Facts) -> Any:
    """The PrimFunc with the facts in it. Each launch checks them, as it does any assumption."""
    import tvm_ffi
    from tvm import tirx
    from tvm.script import tirx as T

    known = [
        (symbol, fact)
        for param, of_argument in zip(func.params, facts, strict=False)
        for symbol, fact in _symbols(param, of_argument)
        if isinstance(symbol, tirx.Var) and "int" in str(symbol.ty)
    ]
    ones = [x for x, fact in known if fact == _UNIT and not any(map(x.same_as, func.params))]
    assumptions = [tirx.Evaluate(T.assume(x % fact == 0)) for x, fact in known if fact > 1]
    if assumptions:
        func = func.with_body(tirx.SeqStmt([*assumptions, func.body]))
    return tvm_ffi.structural_map(
        func, (tirx.Var, lambda x: tirx.const(1, str(x.ty)) if any(map(x.same_as, ones)) else x)
    )


def _symbols(param: Any, known: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """An argument of the wrong kind or rank gives nothing, and the launch then refuses it."""
    if not hasattr(param, "shape"):
        return zip([param], known if len(known) == 1 else (), strict=False)
    fits = len(known) == 2 * len(param.shape)
    return zip([*param.shape, *param.strides], known if fits else (), strict=False)
