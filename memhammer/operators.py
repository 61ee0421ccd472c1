"""`operator`: a function that launches programs, as a member of PyTorch."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from memhammer.runtime import autograd
from memhammer.runtime.program import EXECUTOR
from memhammer.runtime.replay import Replayer
from memhammer.tuning import tuned
from memhammer.views import View

Function = TypeVar("Function", bound=Callable[..., Any])
_dispatch_modes = torch._C._len_torch_dispatch_stack


def operator(
    *,
    writes: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    environment: Sequence[str] = (),
    rough: str = "",
) -> Callable[[Function], Function]:
    """Decorate a function that checks its arguments, allocates its results and calls programs.

    Repeated calls are replayed. `writes` names the arguments that are written in place.
    `backward(gradient, *args, **options)` returns a gradient for each leading argument.
    `environment` names the variables that the function reads. `rough` names an integer hint that
    may be rounded up to a power of two, so that it changes seldom.
    """

    def decorate(function: Function) -> Function:
        described = _Operator(function, tuple(writes), backward)
        replay, variables = Replayer(function).__call__, _reader(environment)
        at = [*described.signature.parameters].index(rough) if rough else sys.maxsize

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return described.traced(args, options)
            differentiating = torch.is_grad_enabled()
            if backward and differentiating and _any_requires_grad(*args, *options.values()):
                return described.differentiated(call, args, options)
            if not _is_eager():
                return function(*args, **options)
            if len(args) > at:
                args = (*args[:at], _rounded(args[at]), *args[at + 1 :])
            elif rough in options:
                options[rough] = _rounded(options[rough])
            # All that the choice of kernels and the result depend on, besides the arguments.
            return replay((tuned.generation(), variables(), differentiating), args, options)

        return cast(Function, call)

    return decorate


class _Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        writes: tuple[str, ...],
        backward: Callable[..., Any] | None,
    ) -> None:
        self.function, self.writes, self.backward = function, writes, backward
        self.name, self.signature = function.__name__, inspect.signature(function)
        self.parameters = tuple(self.signature.parameters)

    def _written(self, args: Sequence[Any], options: Mapping[str, Any], result: Any) -> list[Any]:
        given = {**dict(zip(self.parameters, args, strict=False)), **options}
        found: list[Any] = []
        for tensor in _tensors([result, *(given.get(name) for name in self.writes)]):
            if not any(tensor is other for other in found):
                found.append(tensor)
        return found

    def traced(self, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        result = self.function(*args, **options)
        given = list(_tensors([*args, *options.values()]))
        autograd.refuse_backward_when_traced(self.name, self._written(args, options, result), given)
        return result

    def differentiated(
        self, call: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        with torch.no_grad():
            result = call(*args, **options)
        bound = self.signature.bind(*args, **options)
        given = dict(bound.arguments)
        if isinstance(result, torch.Tensor) and not any(result is x for x in given.values()):
            result = result.detach()  # a view that was made under no_grad cannot join a graph
        written = self._written(args, options, result)
        others = [x for x in given.values() if not isinstance(x, torch.Tensor)]
        if _any_requires_grad(*others) or not isinstance(result, torch.Tensor):
            autograd.refuse_backward(self.name, written, list(_tensors(given.values())))
        elif autograd.can_join_graph(result):
            self._attach(result, given)
        return result

    def _attach(self, result: Any, given: Mapping[str, Any]) -> None:
        inputs = {name: None if name in self.writes else x for name, x in given.items()}
        sources = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        plain = {name: None if name in sources else x for name, x in inputs.items()}
        names, executor = list(sources), EXECUTOR.get()

        def gradients(incoming: Sequence[Any], saved: Sequence[Any]) -> list[Any]:
            assert self.backward
            bound = self.signature.bind_partial()
            bound.arguments.update(plain | dict(zip(names, saved, strict=True)))
            bound.apply_defaults()
            token = EXECUTOR.set(EXECUTOR.get() or executor)
            try:
                found = self.backward(*incoming, *bound.args, **bound.kwargs)
            finally:
                EXECUTOR.reset(token)
            by_name = dict(zip(self.parameters, found, strict=False))
            return [by_name[name] for name in names]

        tensors = list(sources.values())
        autograd.attach_backward([result], tensors, tensors, gradients)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        value = value.memory if isinstance(value, View) else value
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors(value)


def _any_requires_grad(*values: Any) -> bool:
    for value in values:
        if type(value) is torch.Tensor:
            if value.requires_grad:
                return True
        elif value is not None and any(x.requires_grad for x in _tensors([value])):
            return True
    return False


def _reader(names: Sequence[str]) -> Callable[[], Any]:
    """`os.environ.get` takes a microsecond to find that a variable is not set."""
    data = getattr(os.environ, "_data", None)
    if not names:
        return tuple
    if len(names) == 1 and isinstance(data, dict):
        return functools.partial(data.get, os.fsencode(names[0]))
    return lambda: tuple(map(os.environ.get, names))


def _rounded(hint: Any) -> Any:
    return 1 << (hint - 1).bit_length() if type(hint) is int and hint > 0 else hint


def _is_eager() -> bool:
    return (
        torch.cuda.is_initialized()
        and not _dispatch_modes()
        and not torch.cuda.is_current_stream_capturing()
    )
