"""A compiled kernel, ready to launch."""

from __future__ import annotations

import contextvars
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

from memhammer.errors import issue
from memhammer.runtime import gpu, tensors
from memhammer.runtime.full_check import Geometry, geometry_of
from memhammer.runtime.image import Dim3, Image
from memhammer.runtime.shortcut import Shortcut, make_shortcut, no_shortcut
from memhammer.runtime.signature import Signature, scalar

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


class Executor(Protocol):
    """What takes the place of a GPU inside `simulate`."""

    @property
    def arch(self) -> str: ...
    def image_for(self, image: Image) -> Image | None:
        """What runs in the image's place. With None, the call is neither checked nor run."""

    def launch(self, image: Image, grid: Dim3, args: Sequence[Any]) -> None: ...


EXECUTOR: contextvars.ContextVar[Executor | None] = contextvars.ContextVar("executor", default=None)
# While this holds a list, each call of a program on a GPU is added to it.
WATCHED: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("watched", default=None)
ON_THE_CPU = 'is on the CPU: move it to a GPU, or run it under `with memhammer.simulate("gfx942"):`'


@dataclass
class Idle:
    """An executor that launches nothing. Subclasses take note of what they are asked."""

    arch: str

    def image_for(self, image: Image) -> None:
        return None

    def launch(self, image: Image, grid: Dim3, args: Sequence[Any]) -> None:
        raise AssertionError("image_for gave nothing to launch")


# While PyTorch asks an operator for its results' shapes, which no architecture changes.
DRY_RUN = Idle("gfx942")


def current_arch(tensor: Any, name: str = "tensor") -> str:
    """The architecture that would run a kernel on this tensor: its GPU's, or the simulated one."""
    if executor := EXECUTOR.get():
        return executor.arch
    if getattr(tensor, "is_cuda", False):
        return gpu.arch_of(tensor.get_device())
    device = tensors.describe(tensors.adopt(tensor, name), name)[0].device
    if device == tensors.CPU:
        raise ValueError(f"'{name}' {ON_THE_CPU}")
    return gpu.arch_of(device)


class Program:
    """Call it with one argument for each parameter. Outputs are written in place."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._kernels: dict[int, gpu.Kernel] = {}
        self._shortcut: Shortcut = no_shortcut
        self._classes: set[type] = set()  # of the tensors that have passed the full check
        self._warned: set[str] = set()  # the architectures whose warnings have been issued

    @property
    def name(self) -> str:
        return self._image.name

    @property
    def arch(self) -> str:
        return self._image.arch

    @property
    def binary(self) -> bytes:
        """The .hsaco or cubin."""
        self._warn(self._image)
        return self._image.binary

    @property
    def assembly(self) -> str:
        self._warn(self._image)
        return self._image.assembly

    @property
    def report(self) -> Any:
        """What the compiler decided. For a program from the disk cache, it decides again."""
        return self._image.report  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<memhammer program '{self.name}' for {self.arch}>"

    def __call__(self, *args: Any) -> None:
        if tensors.is_compiling():
            tensors.outside_graph(self.__call__)(*args)
            return
        if executor := EXECUTOR.get():
            return self._simulate(executor, args)
        if (watched := WATCHED.get()) is not None:
            watched.append((self, args))
        if prepared := self._prepare(args):
            kernel, grid, values = prepared
            try:
                kernel.launch(grid, values)
            except (OverflowError, struct.error):  # a scalar does not fit
                pass
            else:
                return self._record_writes(args)
        self._check_and_launch(args)

    def _warn(self, image: Image) -> None:
        if image.arch not in self._warned:
            issue(image.warnings)
            self._warned.add(image.arch)

    @functools.cached_property
    def _record_writes(self) -> Callable[[Sequence[Any]], None]:
        return _write_recorder(self._image)

    def _prepare(self, args: Sequence[Any]) -> tuple[gpu.Kernel, Dim3, tuple[Any, ...]] | None:
        """The launch, if the shortcut accepts the arguments."""
        try:
            accepted = self._shortcut(*args)
            return accepted and (self._kernels[accepted[0]], accepted[1], accepted[2])
        except Exception:  # it tripped over an odd argument, which the full check will name
            return None

    def _check_and_launch(self, given: Sequence[Any]) -> None:
        signature = self._image.signature
        self._warn(self._image)
        args, _, values, geometry = _bind(signature, given)
        device = geometry.device
        if device is None or device == tensors.CPU:
            raise ValueError(f"'{self._first_tensor(signature)}' {ON_THE_CPU}")
        if 0 in geometry.grid:
            return
        if device not in self._kernels:
            self._kernels[device] = gpu.Kernel(self._image, device)
        kernel = self._kernels[device]
        kernel.check(geometry.grid)
        packable = [_packable(value) for value in (*values, *geometry.symbols)]
        if foreign := [arg for arg in args if isinstance(arg, tensors.DeviceMemory)]:
            return kernel.launch(geometry.grid, packable, foreign[0].stream)
        kernel.launch(geometry.grid, packable)
        self._record_writes(args)
        if self._shortcut is no_shortcut:
            self._shortcut = make_shortcut(signature, kernel.grid_limits, self._classes)
        self._classes.update(type(arg) for arg in args if hasattr(arg, "data_ptr"))

    def _simulate(self, executor: Executor, given: Sequence[Any]) -> None:
        image = executor.image_for(self._image)
        if image is None:
            return
        self._warn(image)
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
            if any(map(tensors.is_torch, args)):
                _write_recorder(image, args)(args)

    def _first_tensor(self, signature: Signature) -> str:
        return next((p.name for p in signature.params if p.shape is not None), None) or self.name


NO_PROGRAM = Program(cast(Image, None))  # for a dry run, whose sizes may be symbols


def _write_recorder(image: Image, example: Sequence[Any] = ()) -> Callable[[Sequence[Any]], None]:
    """Tells PyTorch of a launch. Every buffer is its tensor, unless `example` shows otherwise."""
    from memhammer.runtime.autograd import record_writes

    name, params = image.name, image.signature.params
    held = [i for i, param in enumerate(params) if param.shape is not None]
    held = [i for i in held if not example or tensors.is_torch(example[i])]
    given, written = picker(held), picker([i for i in held if params[i].written])
    return lambda args: record_writes(name, written(args), given(args))


def picker(positions: Sequence[int]) -> Picker:
    """`operator.itemgetter`, but it gives a tuple for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    if positions:
        (only,) = positions
        return lambda items: (items[only],)
    return lambda items: ()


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
    geometry = geometry_of(signature, tuple(kinds))
    geometry.check_addresses(values)
    return args, kinds, values, geometry
