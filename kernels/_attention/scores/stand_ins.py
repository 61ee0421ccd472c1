"""Trace a score function under `torch.compile`, which follows every operator only on tensors.

Each `Value` gets an empty tensor as its stand-in, with its number in the shape. Nothing uses those
tensors, so the graph drops them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from memhammer.kernels._attention.scores.tracing import Value, apply_by_name, where


class StandIns(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: list[tuple[torch.Tensor, Value]] = []

    def call(self, function: Callable[..., Any], /, *args: Value, **options: Value) -> Any:
        tensors = [self._stand_in(value) for value in args]
        named = {name: self._stand_in(value) for name, value in options.items()}
        with self:
            result = function(*tensors, **named)
        return self._value(result)

    def _stand_in(self, value: Value) -> torch.Tensor:
        self._known.append((torch.empty(0, len(self._known), dtype=torch.complex64), value))
        return self._known[-1][0]

    def _value(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple([self._value(part) for part in x])
        if isinstance(x, (int, float)):  # a number that changes between calls may be symbolic
            return torch.fx.experimental.symbolic_shapes.guard_scalar(x)
        if not isinstance(x, torch.Tensor) or x.dim() != 2 or x.shape[0]:
            return x
        tensor, value = self._known[x.shape[1]]
        if x is tensor:
            return value
        if x.dtype == tensor.dtype:
            raise TypeError("under torch.compile, write a score function with torch's functions")
        return value.__abs__()  # Python's `abs` passes us by, and makes a complex tensor real

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        values = self._value(tuple(args))
        options = {name: self._value(x) for name, x in (kwargs or {}).items()}
        if not _holds_value((values, *options.values())):
            return func(*args, **kwargs or {})
        if func is torch.Tensor.where:
            return self._stand_in(where(values[1], values[0], *values[2:], **options))
        return self._stand_in(apply_by_name(f"{func.__name__}", values, options))


def _holds_value(x: Any) -> bool:
    return any(map(_holds_value, x)) if isinstance(x, tuple) else isinstance(x, Value)
