"""`operator`: a function that launches programs, as a member of PyTorch."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import torch

from memhammer.runtime import autograd
from memhammer.runtime.program import DRY_RUN, EXECUTOR
from memhammer.runtime.replay import Replayer
from memhammer.tuning.tuned import generation
from memhammer.views import View

Function = TypeVar("Function", bound=Callable[..., Any])
_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_PLAIN = torch.Tensor.__torch_dispatch__  # which fake tensors and other wrappers replace
_LIBRARIES: dict[str, torch.library.Library] = {}  # dropping one takes its operator away


def operator(
    name: str | None = None,
    *,
    writes: Sequence[str] = (),
    reference: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    environment: Sequence[str] = (),
    rough: str = "",
    traceable: bool = False,
) -> Callable[[Function], Function]:
    """Decorate a function that checks its arguments, allocates its results and calls programs.

    Repeated calls are replayed. With a `name` such as "mine::softmax", it is a PyTorch operator
    too, whose schema follows the name or comes from the function's annotations.

    `writes` names the arguments that are written in place. `reference` computes the same in
    PyTorch, for the tuner. `backward(gradient, *args)` returns the gradients of the leading
    arguments, and is given `result` too if it has that parameter. `environment` names the variables
    that the function reads. `rough` names an integer hint that may be rounded up to a power of two.
    A `traceable` function has no name, and calls named operators under `torch.compile`.
    """
    if name is not None and not (isinstance(name, str) and "::" in name):
        raise ValueError(f"an operator's name is like 'mine::softmax', not {name!r}")
    if name and (traceable or (writes and backward)):
        raise ValueError(
            "a named operator is not traceable, and cannot have 'writes' and 'backward'"
        )

    def decorate(function: Function) -> Function:
        described = Operator(function, writes, reference, backward)
        at = described.place(rough) if rough else sys.maxsize
        body = described.answered if reference else function
        variables = _reader(environment)

        def differentiable(*args: Any, **options: Any) -> Any:
            if not (torch.is_grad_enabled() and _any_requires_grad(*args, *options.values())):
                return body(*args, **options)
            with torch.no_grad():
                result = eager(*args, **options)
            return described.attach(args, options, result)

        run = differentiable if backward else body
        replay = Replayer(run).__call__

        @functools.wraps(function)
        def eager(*args: Any, **options: Any) -> Any:
            if _is_dynamo_tracing():
                return (function if traceable else torch.compiler.disable(eager))(*args, **options)
            is_ready = torch.cuda.is_initialized() and not _dispatch_modes()
            if not is_ready or torch.cuda.is_current_stream_capturing():
                return run(*args, **options)
            if len(args) > at:
                args = (*args[:at], _rounded(args[at]), *args[at + 1 :])
            elif rough in options:
                options[rough] = _rounded(options[rough])
            # All that the choice of kernels and the result depend on, besides the arguments.
            return replay((generation(), variables(), torch.is_grad_enabled()), args, options)

        if name is None:
            return cast(Function, eager)
        registered = described.register(name, eager)

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if _is_traced(args, options):
                return described.traced(registered, args, options)
            return eager(*args, **options)

        return cast(Function, call)

    return decorate


class Call(NamedTuple):
    operator: Operator
    args: Sequence[Any]
    options: Mapping[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        """No property, since PyTorch 2.6 cannot trace one on a named tuple."""
        return list(tensors_in([*self.args, *self.options.values()]))

    def written(self, result: Any) -> list[torch.Tensor]:
        """The result's tensors, and then the other arguments that are written."""
        given = {
            name: self.args[i] for i, name in enumerate(self.operator.parameters[: len(self.args)])
        }
        given.update(self.options)
        found: list[torch.Tensor] = []
        for tensor in tensors_in([result, *(given.get(name) for name in self.operator.writes)]):
            if not any(tensor is other for other in found):
                found.append(tensor)
        return found


@dataclass(frozen=True)
class _Saved:
    """A call's arguments without its tensors, which autograd must hold."""

    others: dict[str, Any]
    names: list[str]  # of the tensors
    lists: dict[str, int]  # the length of each list of tensors
    is_tuple: bool  # the result
    executor: Any


class Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        writes: Sequence[str],
        reference: Callable[..., Any] | None,
        backward: Callable[..., Any] | None,
    ) -> None:
        self.function, self.reference, self.backward = function, reference, backward
        self.name, self.signature = function.__name__, inspect.signature(function)
        self.parameters = tuple(self.signature.parameters)
        self.writes = (writes,) if isinstance(writes, str) else tuple(writes)
        for written in self.writes:
            self.place(written)
        self._wants_result = bool(backward and "result" in inspect.signature(backward).parameters)

    def place(self, parameter: str) -> int:
        if parameter not in self.parameters:
            raise ValueError(f"'{self.name}' has no parameter '{parameter}'")
        return self.parameters.index(parameter)

    def answered(self, *args: Any, **options: Any) -> Any:
        """The tuner listens for calls that have a reference, and answers them itself."""
        if answer := getattr(EXECUTOR.get(), "answer", None):
            return answer(Call(self, args, options))
        return self.function(*args, **options)

    def attach(self, args: Sequence[Any], options: Mapping[str, Any], result: Any) -> Any:
        """Put an eager call's finished result into autograd's graph."""
        call, is_tuple = Call(self, args, options), isinstance(result, tuple | list)
        results, given = list(result) if is_tuple else [result], call.tensors()
        nested = (x for x in (*args, *options.values()) if not isinstance(x, torch.Tensor))
        if _any_requires_grad(*nested) or not all(isinstance(x, torch.Tensor) for x in results):
            written = call.written(result)
            autograd.refuse_backward(self.name, written, given)
            return result
        # A view that was made under no_grad cannot join a graph.
        results = [x if any(x is y for y in given) else x.detach() for x in results]
        result = tuple(results) if is_tuple else results[0]
        saved, sources, kept = self._save(args, options, result)
        joining = [autograd.can_join_graph(x) for x in results]

        def gradients(incoming: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
            each = iter(incoming)
            padded = [next(each) if joins else None for joins in joining]
            return list(self._gradients(saved, padded, tensors).values())

        if any(joining):
            joined = [x for x, joins in zip(results, joining, strict=True) if joins]
            autograd.attach_backward(joined, sources, kept, gradients)
        autograd.refuse_backward(self.name, call.written(result)[len(results) :], given)
        return result

    def _save(
        self, args: Sequence[Any], options: Mapping[str, Any], result: Any
    ) -> tuple[_Saved, list[Any], list[Any]]:
        """The call, the tensors that get gradients, and the tensors to keep."""
        bound = self.signature.bind(*args, **options)
        bound.apply_defaults()
        inputs = {name: None if name in self.writes else x for name, x in bound.arguments.items()}
        sources = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        lists = {name: x for name, x in inputs.items() if _is_tensor_list(x)}
        others = {name: None if name in sources | lists else x for name, x in inputs.items()}
        lengths, is_tuple = (
            {name: len(x) for name, x in lists.items()},
            isinstance(result, tuple | list),
        )
        saved = _Saved(others, list(sources), lengths, is_tuple, EXECUTOR.get())
        results = tensors_in([result] if self._wants_result else [])
        return (
            saved,
            [*sources.values()],
            [*sources.values(), *tensors_in(lists.values()), *results],
        )

    def _gradients(
        self, saved: _Saved, incoming: Sequence[Any], tensors: Sequence[Any]
    ) -> dict[str, Any]:
        """For each tensor among the arguments, by name."""
        kept = iter(tensors)
        sources = {name: next(kept) for name in saved.names}
        lists = {name: [next(kept) for _ in range(n)] for name, n in saved.lists.items()}
        if not self.backward:
            return autograd.raising_gradients(self.name, incoming[0], sources)
        bound, results = self.signature.bind_partial(), tuple(kept)
        bound.arguments.update(saved.others | sources | lists)
        more = {"result": results if saved.is_tuple else results[0]} if results else {}
        gradient = tuple(incoming) if saved.is_tuple else incoming[0]
        token = EXECUTOR.set(EXECUTOR.get() or saved.executor)  # `backward` may follow `simulate`
        try:
            found = self.backward(gradient, *bound.args, **bound.kwargs, **more)
        finally:
            EXECUTOR.reset(token)
        found = found if isinstance(found, tuple | list) else [found]
        by_name = dict(zip(self.parameters, found, strict=False))
        for name, tensor in sources.items():
            if tensor.requires_grad and name not in by_name:
                raise NotImplementedError(f"'{self.name}' has no backward pass for '{name}'")
        return {name: by_name.get(name) for name in sources}

    def register(self, name: str, run: Callable[..., Any]) -> Any:
        """Define the operator anew, and return it."""
        full, opening, rest = name.partition("(")
        space, _, short = full.partition("::")
        self.name = short
        schema = opening + rest or torch.library.infer_schema(
            self.function, mutates_args=self.writes
        )
        if _LIBRARIES.pop(full, None):
            # PyTorch 2.6 keeps the old operator in `torch.ops`, where a call would crash.
            vars(getattr(torch.ops, space)).pop(short, None)
        library = _LIBRARIES[full] = torch.library.Library(space, "FRAGMENT")
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
        library.define(short + schema, tags=tags)
        library.impl(short, run, "CompositeExplicitAutograd")
        fake = (lambda *args, **options: None) if schema.endswith("()") else self._allocate
        torch.library.register_fake(full, fake, lib=library)
        if not self.writes:
            torch.library.register_autograd(
                full, self._differentiate, setup_context=self._remember, lib=library
            )
        return getattr(getattr(torch.ops, space), short).default

    def _allocate(self, *args: Any, **options: Any) -> Any:
        token = EXECUTOR.set(DRY_RUN)
        try:
            return self.function(*args, **options)
        finally:
            EXECUTOR.reset(token)

    def _remember(
        self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None
    ) -> None:
        ctx.call, _, kept = self._save(inputs, keyword_only_inputs or {}, output)
        ctx.lists_need_gradients = _any_requires_grad(
            *(x for x in inputs if isinstance(x, list | tuple))
        )
        ctx.save_for_backward(*kept)

    def _differentiate(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if ctx.lists_need_gradients:
            raise NotImplementedError(f"'{self.name}' has no backward pass for a list of tensors")
        found = self._gradients(ctx.call, incoming, ctx.saved_tensors)
        found |= {name: [None] * length for name, length in ctx.call.lists.items()}
        return tuple(map(found.get, self.parameters[: len(ctx.needs_input_grad)]))

    def traced(self, registered: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        result = registered(*args, **options)
        if self.writes:  # PyTorch differentiates no operator that writes its arguments
            call = Call(self, args, options)
            autograd.refuse_backward_when_traced(self.name, call.written(result), call.tensors())
        return result


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        value = value.memory if isinstance(value, View) else value
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from tensors_in(value)


def _is_tensor_list(value: Any) -> TypeGuard[list[torch.Tensor]]:
    return isinstance(value, list) and all(isinstance(x, torch.Tensor) for x in value)


def _any_requires_grad(*values: Any) -> bool:
    for value in values:
        if type(value) is torch.Tensor:
            if value.requires_grad:
                return True
        elif value is not None and any(x.requires_grad for x in tensors_in([value])):
            return True
    return False


def _is_traced(args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether a call must go through the dispatcher. Eager calls save its time."""
    if torch.compiler.is_compiling() or _dispatch_modes():
        return True
    first = next(tensors_in([*args, *options.values()]), None)
    return first is not None and type(first).__torch_dispatch__ is not _PLAIN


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
