"""A compiled kernel, ready to launch."""

from __future__ import annotations

import contextvars
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from memhammer.runtime import gpu, tensors
from memhammer.runtime.image import Dim3, Image
from memhammer.runtime.signature import Geometry, Signature, scalar

__all__ = ["EXECUTOR", "ON_THE_CPU", "Executor", "Image", "Program"]


class Executor(Protocol):
    """What takes the place of a GPU inside `simulate`."""

    @property
    def arch(self) -> str: ...
    def image_for(self, image: Image) -> Image | None:
        """What runs in the image's place. With None, the call is neither checked nor run."""

    def launch(self, image: Image, grid: Dim3, args: Sequence[Any]) -> None: ...


EXECUTOR: contextvars.ContextVar[Executor | None] = contextvars.ContextVar("executor", default=None)
ON_THE_CPU = 'is on the CPU: move it to a GPU, or run it under `with memhammer.simulate("gfx942"):`'
_REMEMBERED = 4096  # kinds of call, for each program
# What a tensor's role is in a call, and a scalar's: it takes part in formulas, or is only passed.
_TENSOR, _DECIDES, _PASSED = range(3)


class _Checked(NamedTuple):
    """A call that passed its checks. The next of its kind needs only its addresses checked."""

    kernel: gpu.Kernel
    configuration: tuple[Any, ...]
    geometry: Geometry
    symbols: list[Any]


class Program:
    """Call it with one argument for each parameter. Outputs are written in place."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._kernels: dict[int, gpu.Kernel] = {}
        self._roles: tuple[int, ...] = ()
        self._checked: dict[tuple[Any, ...], _Checked] = {}

    @property
    def name(self) -> str:
        return self._image.name

    @property
    def arch(self) -> str:
        return self._image.arch

    @property
    def binary(self) -> bytes:
        """The .hsaco or cubin."""
        return self._image.binary

    @property
    def assembly(self) -> str:
        return self._image.assembly

    @property
    def report(self) -> Any:
        """What the compiler decided. For a program from the disk cache, it decides again."""
        return self._image.report  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<memhammer program '{self.name}' for {self.arch}>"

    def __call__(self, *args: Any) -> None:
        if executor := EXECUTOR.get():
            return self._simulate(executor, args)
        try:
            kind, values = self._kind_of(args)
            kernel, configuration, geometry, symbols = self._checked[kind]
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return self._check_and_launch(args)
        geometry.check_addresses(values)
        try:
            kernel.launch(configuration, values + symbols)
        except (OverflowError, TypeError, struct.error):  # a scalar that the full check will name
            self._check_and_launch(args)

    def _kind_of(self, args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """All that the checks depend on but the addresses, and the values to pass. Kept lean."""
        kind: list[Any] = []
        values = []
        for role, arg in zip(self._roles, args, strict=True):
            if role == _TENSOR:
                kind += type(arg), arg.dtype, arg.shape, arg.stride(), arg.device, arg.is_neg()
                values.append(arg.data_ptr())
            else:
                kind += type(arg), role == _DECIDES and arg
                values.append(arg)
        return tuple(kind), values

    def _check_and_launch(self, given: Sequence[Any]) -> None:
        signature = self._image.signature
        args, _, values, geometry = _bind(signature, given)
        device = geometry.device
        if device is None or device == tensors.CPU:
            raise ValueError(f"'{self._first_tensor(signature)}' {ON_THE_CPU}")
        if 0 in geometry.grid:
            return
        if device not in self._kernels:
            self._kernels[device] = gpu.Kernel(self._image, device)
        kernel, symbols = self._kernels[device], list(map(_packable, geometry.symbols))
        checked = _Checked(kernel, kernel.configure(geometry.grid), geometry, symbols)
        kernel.launch(checked.configuration, [*map(_packable, values), *symbols])
        if all(a is b for a, b in zip(args, given, strict=True)):
            self._remember(signature, args, checked)

    def _remember(self, signature: Signature, args: Sequence[Any], checked: _Checked) -> None:
        if all(param.shape is not None or param.dtype in gpu.CODES for param in signature.params):
            self._roles = self._roles or tuple(
                _TENSOR if p.shape is not None else _DECIDES if p in signature.deciding else _PASSED
                for p in signature.params
            )
            if len(self._checked) >= _REMEMBERED:
                self._checked.clear()
            self._checked[self._kind_of(args)[0]] = checked

    def _simulate(self, executor: Executor, given: Sequence[Any]) -> None:
        image = executor.image_for(self._image)
        if image is None:
            return
        args, kinds, values, geometry = _bind(image.signature, given)
        if geometry.device not in (tensors.CPU, None):
            first = self._first_tensor(image.signature)
            raise ValueError(f"'{first}' is on a GPU, but simulate() runs CPU tensors")
        if 0 not in geometry.grid:
            flat = [
                tensors.flat_view(arg, kind) if isinstance(kind, tensors.TensorType) else value
                for arg, kind, value in zip(args, kinds, values, strict=True)
            ]
            executor.launch(image, geometry.grid, [*flat, *geometry.symbols])

    def _first_tensor(self, signature: Signature) -> str:
        return next((p.name for p in signature.params if p.shape is not None), None) or self.name


def _packable(value: Any) -> Any:
    if isinstance(value, int):
        return value
    return value.item() if value.dtype.name in gpu.CODES else value.tobytes()


def _bind(
    signature: Signature, given: Sequence[Any]
) -> tuple[list[Any], list[Any], list[Any], Geometry]:
    """Each argument, its type, and its address or value, once all are checked."""
    if len(given) != len(signature.params):
        names = ", ".join(param.name for param in signature.params)
        raise TypeError(f"expected {len(signature.params)} arguments ({names}), got {len(given)}")
    args, kinds, values = list(given), list[Any](), list[Any]()
    for position, (param, arg) in enumerate(zip(signature.params, given, strict=True)):
        if param.shape is None:
            values.append(scalar(param, arg))
            kinds.append(values[-1].item() if param in signature.deciding else None)
            continue
        if hasattr(arg, "_as_argument"):  # a view
            arg = arg._as_argument(param.name, len(param.shape), param.written)
        arg = args[position] = tensors.adopt(arg, param.name)
        if param.written and tensors.is_read_only(arg):
            raise ValueError(f"'{param.name}' is read-only, but the kernel writes it")
        kind, address = tensors.describe(arg, param.name)
        kinds.append(kind)
        values.append(address)
    geometry = signature.geometry(tuple(kinds))
    geometry.check_addresses(values)
    return args, kinds, values, geometry
