"""Tell PyTorch what a kernel wrote, so that autograd never gives a wrong gradient in silence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

# The public function only adds a test for a single tensor, which a launch would notice.
increment_version = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


def record_writes(kernel: str, written: Sequence[Any], given: Sequence[Any]) -> None:
    """After a launch on the PyTorch tensors `given`, of which it wrote some."""
    increment_version(written)
    if torch.is_grad_enabled():
        for tensor in given:
            if tensor.requires_grad:
                return refuse_backward(kernel, written, given)


def refuse_backward(kernel: str, written: Sequence[Any], given: Sequence[Any]) -> None:
    """Make `backward` raise if it reaches one of the written tensors."""
    sources = [tensor for tensor in given if tensor.requires_grad]
    for tensor in map(_whole, written):
        if can_join_graph(tensor):
            _attach_refusal(tensor, kernel, *(x for x in sources if x is not tensor))


def can_join_graph(tensor: Any) -> bool:
    """A parameter stays a leaf when it is written, as it does under an optimizer."""
    whole = _whole(tensor)
    is_parameter = whole.requires_grad and whole.is_leaf
    has_gradients = whole.is_floating_point() or whole.is_complex()
    return has_gradients and not is_parameter and not whole.is_inference()


def _whole(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def no_backward(kernel: str) -> NoReturn:
    raise NotImplementedError(
        f"the kernel '{kernel}' has no backward pass. Detach its inputs, call it under "
        "torch.no_grad(), or give memhammer.operator a backward function"
    )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: Any, kernel: str, *sources: Any) -> Any:
        ctx.kernel = kernel
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        no_backward(ctx.kernel)


def attach_backward(
    results: Sequence[Any],
    sources: Sequence[Any],
    saved: Sequence[Any],
    backward: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
) -> None:
    """Put finished results into the graph. `backward(gradients, saved)` gives the sources'."""
    _attach_function(*results, *sources, (len(results), saved, backward))


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        count, saved, ctx.function = args[-1]
        ctx.mark_dirty(*args[:count])
        ctx.save_for_backward(*saved)
        return args[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        # What the results held before the kernel has no effect.
        overwritten = zip(gradients, ctx.needs_input_grad, strict=False)
        zeros = [torch.zeros_like(gradient) if needed else None for gradient, needed in overwritten]
        return *zeros, *ctx.function(gradients, ctx.saved_tensors), None


_attach_refusal: Callable[..., Any] = _NoBackward.apply
_attach_function: Callable[..., Any] = _Backward.apply


def refuse_backward_when_traced(kernel: str, written: Sequence[Any], given: Sequence[Any]) -> None:
    """`torch.compile` traces the backward pass even if it is never run, so an operator raises."""
    sources = [tensor for tensor in given if tensor.requires_grad]
    if sources and torch.is_grad_enabled():
        zero = torch.ops.memhammer.zero_without_backward(sources, kernel)
        for tensor in written:
            if tensor.is_floating_point():
                tensor.sub_(zero)


def raising_gradients(kernel: str, gradient: Any, sources: Mapping[str, Any]) -> dict[str, Any]:
    """Gradients that can be traced, and raise when they are computed."""
    never = torch.ops.memhammer.no_backward(gradient.sum(), kernel)
    return {name: never.to(x.dtype).expand(x.shape) for name, x in sources.items()}


def _zero(sources: Sequence[Any], kernel: str) -> Any:
    return sources[0].new_zeros((), dtype=torch.float32)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    sources, ctx.kernel = inputs
    ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in sources]


def _raising_gradients(ctx: Any, gradient: Any) -> Any:
    never = torch.ops.memhammer.no_backward(gradient, ctx.kernel)
    return [never.to(dtype).expand(shape) for shape, dtype in ctx.kinds], None


_LIBRARY = torch.library.Library("memhammer", "FRAGMENT")
_LIBRARY.define("zero_without_backward(Tensor[] sources, str kernel) -> Tensor")
_LIBRARY.impl("zero_without_backward", _zero, "CompositeExplicitAutograd")
_LIBRARY.define("no_backward(Tensor gradient, str kernel) -> Tensor")
_LIBRARY.impl("no_backward", lambda _, kernel: no_backward(kernel), "CompositeExplicitAutograd")
_LIBRARY.impl("no_backward", lambda gradient, _: torch.empty_like(gradient), "Meta")
torch.library.register_autograd(
    "memhammer::zero_without_backward", _raising_gradients, setup_context=_remember, lib=_LIBRARY
)
